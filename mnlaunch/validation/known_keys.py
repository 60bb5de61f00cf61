"""The keys that DeepSpeed and accelerate know, and a DeepSpeed config's keys and value types checked against them."""

import json
import re
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import islice
from typing import Any, NamedTuple

from mnlaunch.findings import Finding, Severity, nearest
from mnlaunch.job.document import SWITCHES, KeyPath, dotted, scalar
from mnlaunch.job.overlay import leaves
from mnlaunch.job.schema import Job

MAX_PROBLEMS = 100

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_KINDS = dict.fromkeys(BATCH_KEYS, "int") | {"gradient_clipping": "float", "gradient_predivide_factor": "float"}
# DeepSpeed would convert these from text, but accelerate and transformers read them first, and do not.
_READ_RAW = {"zero_optimization.stage", "tensor_parallel.autotp_size", "fp16.enabled", "bf16.enabled"}
_EXPECTED = {"int": "a whole number", "float": "a number", "bool": "true or false", "section": "a {...} section"}


class Problem(NamedTuple):
    """Something wrong in a DeepSpeed config. The caller, who knows the file, makes a finding of it."""

    path: KeyPath
    code: str
    message: str
    fix: str
    severity: Severity = "error"


@cache
def known(library: str) -> dict[str, Any]:
    """The keys that `make generated` has recorded for "deepspeed" or "accelerate".

    A DeepSpeed section has its `keys`, and is `strict` if DeepSpeed validates it. Each key has a `kind`, and may have
    `choices` and a `default`.
    """
    return dict(json.loads(files("mnlaunch.validation").joinpath("known_keys.json").read_text())[library])


def key_problems(config: dict[str, Any]) -> list[Problem]:
    """A DeepSpeed config's unknown, misspelt and removed keys, and its values of the wrong type."""
    return list(islice(_section(config, known("deepspeed"), ()), MAX_PROBLEMS))


def section_findings(job: Job) -> list[Finding]:
    """The `key_problems` of a job's `deepspeed` section, as findings."""
    return [
        job.finding(item.code, ("deepspeed", *item.path), item.message, item.fix, item.severity)
        for item in key_problems(job.deepspeed)
    ]


def _section(data: dict[str, Any], section: dict[str, Any], path: KeyPath) -> Iterator[Problem]:
    """Checks one section of a config, at `path`, against its record."""
    is_strict = bool(section.get("strict"))
    for key, value in data.items():
        here = (*path, key)
        entry = section["keys"].get(key)
        if dotted(here) in known("deepspeed")["removed"]:
            message = f"{dotted(here)} belongs to a feature that DeepSpeed has removed, and DeepSpeed rejects it."
            yield Problem(here, "unknown-key", message, "remove it.")
        elif entry is None:
            is_comment = key.startswith(("_", "/", "#", "$")) or "comment" in key
            if is_strict or not is_comment:
                yield _unknown(here, section)
        elif "keys" in entry and isinstance(value, dict):
            yield from _section(value, entry, here)
        elif key == "params":  # an optimizer's or a scheduler's own arguments
            for inner, item in leaves(value, here):
                if _is_quoted(item):
                    yield _quoted(inner, item, "error")
        elif value != "auto":
            yield from _value(here, value, entry, is_strict)


def _unknown(path: KeyPath, section: dict[str, Any]) -> Problem:
    """An error if DeepSpeed rejects the key, or if it surely is a misspelling. Else a warning."""
    name = str(path[-1])
    is_misspelt = nearest(name, section["keys"], surely=True) is not None
    guess = nearest(name, section["keys"])
    homes = _homes(name)
    if len(homes) == 1 and not is_misspelt:
        fix = f"move it {homes[0]}."
    elif guess:
        fix = f"did you mean {guess}?"
    else:
        fix = "remove it."
    is_strict = section.get("strict")
    effect = "rejects the config" if is_strict else "silently ignores it"
    message = f"{dotted(path):.200} is not a DeepSpeed key: DeepSpeed {effect}."
    return Problem(path, "unknown-key", message, fix, "error" if is_strict or is_misspelt else "warning")


def _homes(name: str) -> list[str]:
    """The places where DeepSpeed has a key of this name, each as it continues "move it"."""
    top_level = known("deepspeed")["keys"]
    if name in top_level:
        return ["to the top level"]
    return [f"under {section}" for section, entry in top_level.items() if name in entry.get("keys", ())]


def _value(path: KeyPath, value: Any, entry: dict[str, Any], validated: bool) -> Iterator[Problem]:
    """Checks one key's value. `validated` says that DeepSpeed validates and converts the values of its section."""
    key = dotted(path)
    kind = _KINDS.get(key, entry["kind"])
    takes_null = "default" not in entry if validated else kind != "section"
    if value is None and takes_null:
        return
    if key == "zero_optimization" and isinstance(value, bool):  # DeepSpeed's old switch
        return
    if kind in ("int", "float", "bool") and _is_quoted(value):
        yield _quoted(path, value, "warning" if _works_quoted(key, kind, value, validated) else "error")
    elif not _fits(kind, value):
        yield Problem(path, "invalid-value", f"{key} is {value!r:.80}.", f"give {_EXPECTED[kind]}.")
    elif "choices" in entry and value not in entry["choices"]:
        choices = ", ".join(map(str, entry["choices"]))
        yield Problem(path, "invalid-value", f"{key} is {value!r:.80}.", f"give one of {choices}.")
    elif key in BATCH_KEYS and value < 1:
        yield Problem(path, "invalid-value", f"{key} is {value}.", "give 1 or more.")


def _works_quoted(key: str, kind: str, text: str, validated: bool) -> bool:
    """Whether a quoted number or switch has the effect that was meant."""
    if not validated:
        return text.lower() == "true"  # a quoted "false" counts as true too
    if key in _READ_RAW:
        return False
    return kind != "int" or bool(re.fullmatch(r"\d+(\.0*)?", text))


def _fits(kind: str, value: Any) -> bool:
    if kind == "bool":
        return str(value).lower() in (*SWITCHES, "0", "1")
    if kind == "int":
        return isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    if kind == "float":
        return isinstance(value, int | float)
    return kind != "section"


def _is_quoted(value: Any) -> bool:
    """Whether it is text that spells a number, true or false."""
    return isinstance(value, str) and isinstance(scalar(value.strip()), int | float)


def _quoted(path: KeyPath, value: str, severity: Severity) -> Problem:
    effect = "it is read as text" if severity == "error" else "DeepSpeed happens to accept that here"
    message = f'{dotted(path)} is "{value}", in quotes: {effect}.'
    return Problem(path, "quoted-number", message, f"write {value.strip().lower()}, without quotes.", severity)
