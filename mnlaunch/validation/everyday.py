"""The values of `special_tokens`, `freeze`, `sample_prompts` and early stopping that are wrong for any model."""

from mnlaunch.findings import Finding
from mnlaunch.job.option_types import as_list
from mnlaunch.job.schema import Job

_MOST_ENTRIES = {"special_tokens": 10_000, "freeze": 10_000, "sample_prompts": 64}
_MOST_CHARACTERS = 100_000  # of one list, which travels as one argument of a command line
_LEAST_VALUES = {"sample_max_new_tokens": 1, "early_stopping_patience": 1, "early_stopping_threshold": 0}


def findings(job: Job) -> list[Finding]:
    """For the built-in trainers, whose options have their types by now."""
    problems = {}
    for name, most in _MOST_ENTRIES.items():
        entries = as_list(job.train.get(name) or [])
        if len(entries) > most or len(ascii(entries)) > _MOST_CHARACTERS:
            problems[name] = ("is too long", f"give at most {most:,} entries, of {_MOST_CHARACTERS:,} bytes in all.")
        elif not all(entries):
            problems[name] = ("has an empty entry", "remove it.")
    freeze = as_list(job.train.get("freeze") or [])
    if freeze and freeze[0].startswith("!"):
        problems["freeze"] = (
            "begins with a !, and nothing is frozen yet",
            "to train only those layers, put '*' first.",
        )
    for name, least in _LEAST_VALUES.items():
        value = job.train.get(name)
        if value is not None and value < least:
            problems[name] = (f"is {value}", f"give {least} or more.")
    return [
        job.finding("invalid-value", ("train", name), f"train.{name} {problem}.", fix)
        for name, (problem, fix) in problems.items()
    ]
