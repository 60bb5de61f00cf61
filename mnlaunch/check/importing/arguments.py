"""Carries over the training script and its arguments, spelt as they were."""

import json
import re
from collections import Counter
from dataclasses import replace

from mnlaunch.check.importing.draft import KNOWN_AT_RUN_TIME, Draft
from mnlaunch.check.importing.retired import with_present_names
from mnlaunch.check.launches import LaunchCommand
from mnlaunch.check.setups import ACCUMULATION, LaunchSetup
from mnlaunch.check.shell_values import is_known
from mnlaunch.check.sources import YAML_SUFFIXES, Setting, SourceFile
from mnlaunch.check.trainer_flags import takes_trainer_flags
from mnlaunch.findings import listed
from mnlaunch.job import train
from mnlaunch.job.document import scalar
from mnlaunch.job.script import is_module
from mnlaunch.job.secrets import holds_secret, is_secret

# Options that other sections of the job state.
_STATED_ELSEWHERE = ("per_device_train_batch_size", ACCUMULATION, "bf16", "fp16", "deepspeed", "deepspeed_config")
# What the built-in trainer cannot run without, each with a placeholder.
_REQUIRED = {"model_name_or_path": "path/to/model", "dataset_name": "path/to/data.jsonl"}
# Settings of rank.json, each with the job's key and its default.
_RANK_SETTINGS = {
    "sequence_parallel": ("parallel.sequence_parallel", False),
    "mlp_tiles": ("parallel.mlp_tiles", 1),
    "kernels": ("kernels", "auto"),
}
_BUILT_IN_ENTRY = r"^mnlaunch|(^|/)(trl.scripts.sft|sft/sft)(\.py)?$"
_UNNAMED = "An argument of the script"


def carry_options(draft: Draft, setup: LaunchSetup) -> None:
    """Set the job's `script`, `script_args` and `train` from what follows the launcher's flags."""
    options = dict(setup.options)
    if setup.recipe:
        options.pop("config", None)
    script = setup.entry
    is_built_in = not setup.launch or bool(re.search(_BUILT_IN_ENTRY, script))
    if setup.entry.startswith("mnlaunch"):  # -m mnlaunch.training.rank has two arguments of its own
        if "rank_config" in options:
            _carry_rank_config(draft, options.pop("rank_config"), setup.rank_config)
        if "script" in options:
            script = options.pop("script").value
            is_built_in = False

    if setup.launch and not is_built_in:
        _carry_user_script(draft, setup, setup.launch, script, options)
    else:
        _carry_built_in(draft, setup, options)


def _carry_rank_config(draft: Draft, flag: Setting, source: SourceFile | None) -> None:
    """Copy the settings that no generated file but rank.json holds."""
    if not source:
        job_keys = [key for key, _default in _RANK_SETTINGS.values()]
        draft.skip(flag, "its file could not be read", f"set {listed(job_keys)} if the old job did.")
        return
    for name, (key, default) in _RANK_SETTINGS.items():
        value = source.data.get(name, default)
        if value != default:
            draft.set(key, value, source.setting((name,), value))


def _carry_built_in(draft: Draft, setup: LaunchSetup, options: dict[str, Setting]) -> None:
    if setup.launch and _operands(setup, setup.launch):
        draft.skip(replace(setup.launch.at, name=_UNNAMED), "it has no --name, or is known only at run time")
    _carry_train(draft, with_present_names(draft, options, None, is_built_in=True), is_built_in=True)
    assume_required(draft)


def assume_required(draft: Draft) -> None:
    """Give the built-in trainer a placeholder for its model and its data, where it has none."""
    for key, placeholder in _REQUIRED.items():
        is_in_mixture = key == "dataset_name" and draft.has("train.datasets")
        if ("train", key) not in draft.values and not is_in_mixture:
            draft.assume(f"train.{key}", placeholder, "the files do not name it")


def _carry_user_script(
    draft: Draft, setup: LaunchSetup, launch: LaunchCommand, script: str, options: dict[str, Setting]
) -> None:
    if script.startswith("trl/scripts/"):  # `trl grpo`, or a path in TRL's repository
        script = script.removesuffix(".py").replace("/", ".")
    if is_known(script) and (script.endswith(".py") or ("." in script and is_module(script))):
        draft.set("script", script, launch.at)
    else:
        draft.assume("script", "train.py", "the path of the training script cannot be told from the files")
    if takes_trainer_flags(setup, launch):
        is_trls = script.startswith("trl.scripts.")
        options = with_present_names(draft, options, setup.entry_text, is_built_in=is_trls)
        remaining = _carry_irregular_arguments(draft, setup, launch, options)
        _carry_train(draft, remaining, is_built_in=False)
    else:
        _carry_verbatim(draft, launch)


def _carry_train(draft: Draft, options: dict[str, Setting], is_built_in: bool) -> None:
    """Put `--name value` options under `train`."""
    for key, at in options.items():
        values = at.value if isinstance(at.value, list) else [at.value]
        if not all(is_known(str(value)) for value in values):
            draft.skip(at, KNOWN_AT_RUN_TIME, "set it in the job file.")
        elif key == "sequence_parallel" and is_built_in:
            draft.set("parallel.sequence_parallel", at.switch, at)
        elif key not in _STATED_ELSEWHERE:
            # HfArgumentParser takes dashes or underscores. A script's own flag must keep its spelling.
            is_standard = is_built_in or key in train.options()
            name = key if is_standard else at.name.removeprefix("--")
            draft.set(("train", name), _typed(at, is_standard), at)


def _carry_verbatim(draft: Draft, launch: LaunchCommand) -> None:
    """Give a script that is no Trainer's the arguments that it got, and nothing else."""
    draft.set("trainer_flags", False, comment="the script is not seen to take the Trainer's flags")
    output_dir = launch.options["output_dir"]
    words = []
    for group in _groups(launch.arguments):
        name, _, attached_value = group[0].partition("=")
        values = [attached_value] if attached_value else group[1:]
        if name == "--output_dir" and output_dir.text and len(values) == 1:
            draft.set("train.output_dir", values[0], output_dir)
        else:
            words += _copy_or_skip(draft, launch, group)
    draft.set("script_args", words or None, launch.at)

    if launch.passes_local_rank:
        at = replace(launch.at, name="The --local_rank that this launcher adds")
        draft.skip(at, "mnlaunch sets LOCAL_RANK instead", 'read os.environ["LOCAL_RANK"] in the script.')
    message = "The script gets only its own arguments, so changing `batch` or `precision` will not change its flags."
    draft.note(message, "set `trainer_flags: true` if it reads TrainingArguments with HfArgumentParser.")


def _carry_irregular_arguments(
    draft: Draft, setup: LaunchSetup, launch: LaunchCommand, options: dict[str, Setting]
) -> dict[str, Setting]:
    """Put under `script_args` what `--name=value` cannot say: operands, and the script's own switches and repeats.

    Returns:
        The other options.
    """
    words = []
    for operand in _operands(setup, launch):
        words += _copy_or_skip(draft, launch, [operand])

    groups = [group for group in _groups(launch.arguments) if group[0].startswith("--")]
    occurrences = Counter(_option_key(group[0]) for group in groups)
    remaining = dict(options)
    for group in groups:
        key = _option_key(group[0])
        is_switch = len(group) == 1 and "=" not in group[0]
        is_scripts_own = key in options and key not in train.options() and key not in _STATED_ELSEWHERE
        if is_scripts_own and (is_switch or occurrences[key] > 1):
            remaining.pop(key, None)
            words += _copy_or_skip(draft, launch, group)
    draft.set("script_args", words or None, launch.at)
    return remaining


def _option_key(word: str) -> str:
    """`a_b` for `--a-b=1`."""
    return word.removeprefix("--").partition("=")[0].replace("-", "_")


def _operands(setup: LaunchSetup, launch: LaunchCommand) -> list[str]:
    """The script's positional arguments, without a YAML file of options that has been read."""
    if not setup.recipe:
        return launch.operands
    return [word for word in launch.operands if not word.endswith(YAML_SUFFIXES)]


def _groups(words: list[str]) -> list[list[str]]:
    """Each flag, long or short, with its values. Any other word stands alone."""
    groups: list[list[str]] = []
    for word in words:
        if groups and _is_value_of(groups[-1], word):
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def _is_value_of(group: list[str], word: str) -> bool:
    takes_values = group[0].startswith("-") and "=" not in group[0]
    is_flag = re.match(r"--|-[A-Za-z]", word)  # and not a negative number
    if not takes_values or is_flag:
        return False
    return is_known(word) or len(group) == 1


def _copy_or_skip(draft: Draft, launch: LaunchCommand, group: list[str]) -> list[str]:
    """The words, if a job can hold them. Otherwise none, and the draft lists them as not carried over."""
    name, _, attached_value = group[0].partition("=")
    key = name.lstrip("-")
    # A bare word may itself be the secret, so only a flag or the KEY of KEY=VALUE is shown.
    is_named = re.fullmatch(r"-[\w.-]+", name) or (attached_value and re.fullmatch(r"[\w.+-]+", name))
    place = launch.options[key.replace("-", "_")] or launch.at
    at = replace(place, name=name if is_named else _UNNAMED)

    if not is_known("".join(group)):
        draft.skip(at, KNOWN_AT_RUN_TIME, "add it under script_args.")
        return []
    value = " ".join([attached_value, *group[1:]]).strip()
    if holds_secret(" ".join(group)) or is_secret(key, value):
        draft.skip(at, "it is a secret", "let the script read it from the environment.")
        return []
    return group


def _typed(at: Setting, is_standard: bool) -> object:
    """A flag's text as a number or a boolean, unless that would change it: a run may be named 1.10."""
    is_flag_text = at.name.startswith("--") and isinstance(at.value, str)
    value = scalar(at.value) if is_flag_text else None
    if value is None:
        return at.value
    is_parsed_alike = is_standard and train.options().get(_option_key(at.name)) != "str"
    if is_parsed_alike or json.dumps(value) == at.value:
        return value
    return at.value
