"""Carries over the training script and its arguments, spelt as they were."""

import json
import re
from dataclasses import replace

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.launcher import RUN_TIME
from mnlaunch.check.launches import Launch
from mnlaunch.check.setups import ACCUMULATION, LaunchSetup
from mnlaunch.check.shell_values import is_known
from mnlaunch.check.sources import Setting
from mnlaunch.job import train
from mnlaunch.job.document import scalar
from mnlaunch.job.secrets import holds_secret, is_secret

_MICRO = "per_device_train_batch_size"
_ABSORBED = (_MICRO, ACCUMULATION, "bf16", "fp16", "deepspeed", "deepspeed_config")
_TRAINER_PARSERS = r"\b(HfArgumentParser|TrlParser|H4ArgumentParser|parse_options)\b"
_OTHER_PARSERS = r"\bArgumentParser\(|\b(import|from) (fire|click|typer|hydra|tyro|jsonargparse|absl)\b|sys\.argv"


def carry_options(draft: Draft, setup: LaunchSetup) -> None:
    launch = setup.launch
    entry = launch.entry if launch else ""
    is_built_in = not launch or bool(re.search(r"^mnlaunch|(^|/)(trl.scripts.sft|sft/sft)(\.py)?$", entry))
    options = dict(setup.options)
    if launch and entry.startswith("mnlaunch") and (own := options.pop("script", None)):
        entry, is_built_in = own.value, False
    if setup.recipe:
        options.pop("config", None)
    if launch and not is_built_in:
        if is_known(entry) and entry.endswith(".py") and not entry.startswith("trl/scripts/"):
            draft.set("script", entry, launch.at)
        else:
            draft.assume("script", "train.py", "the path of the training script cannot be told from the files")
        if not _takes_trainer_flags(setup):
            _carry_words(draft, launch)
            return
        options = _carry_odd_words(draft, setup, launch, options)
    elif launch and _operands(setup, launch):
        at = replace(launch.at, name="An argument of the script")
        draft.skip(at, "it has no --name, or is known only at run time")
    for key, at in options.items():
        if not is_known("".join(map(str, at.value)) if isinstance(at.value, list) else str(at.value)):
            draft.skip(at, RUN_TIME, "set it in the job file.")
        elif key == "sequence_parallel" and is_built_in:
            draft.set("parallel.sequence_parallel", at.switch, at)
        elif key not in _ABSORBED:
            is_standard = is_built_in or key in train.options()  # HfArgumentParser takes either spelling
            draft.set(("train", key if is_standard else at.name.removeprefix("--")), _typed(at, is_standard), at)
    for key, example in (("model_name_or_path", "path/to/model"), ("dataset_name", "path/to/data.jsonl")):
        if is_built_in and ("train", key) not in draft.values:
            draft.assume(f"train.{key}", example, "the files do not name it")


def _takes_trainer_flags(setup: LaunchSetup) -> bool:
    """The script's source tells, or else its flags do."""
    code = setup.entry_text or ""
    if setup.runs_mnlaunch or (setup.launch and setup.launch.entry.startswith("trl")):
        return True
    if re.search(_TRAINER_PARSERS, code):
        return bool(re.search(r"(Training|Trainer)Arguments|(SFT|DPO)Config", code) or setup.options[_MICRO])
    if re.search(_OTHER_PARSERS, code):
        return False
    # A script that was given only a YAML file may take no flags at all.
    return bool(setup.launch and setup.launch.options[_MICRO] and not setup.launch.options["deepspeed_config"])


def _carry_words(draft: Draft, launch: Launch) -> None:
    """The script gets what it got, and nothing else."""
    draft.set("trainer_flags", False, comment="the script is not seen to take the Trainer's flags")
    words = []
    for group in _groups(launch.arguments):
        name, _, value = group[0].partition("=")
        if name == "--output_dir" and launch.options["output_dir"].text and len(group) == 1 + (not value):
            draft.set("train.output_dir", value or group[1], launch.options["output_dir"])
        elif _can_travel(draft, launch, group):
            words += group
    draft.set("script_args", words or None, launch.at)
    if launch.passes_local_rank:
        at = replace(launch.at, name="The --local_rank that this launcher adds")
        draft.skip(at, "mnlaunch sets LOCAL_RANK instead", 'read os.environ["LOCAL_RANK"] in the script.')
    message = "The script gets only its own arguments, so changing `batch` or `precision` will not change its flags."
    draft.note(message, "set `trainer_flags: true` if it reads TrainingArguments with HfArgumentParser.")


def _carry_odd_words(
    draft: Draft, setup: LaunchSetup, launch: Launch, options: dict[str, Setting]
) -> dict[str, Setting]:
    """What `--name=value` cannot say goes to script_args. Returns the other options."""
    words = [word for word in _operands(setup, launch) if _can_travel(draft, launch, [word])]
    groups = [group for group in _groups(launch.arguments) if group[0].startswith("--")]
    keys = [group[0][2:].partition("=")[0].replace("-", "_") for group in groups]
    odd = set()
    for key, group in zip(keys, groups, strict=True):
        is_switch = len(group) == 1 and "=" not in group[0]
        is_own = key not in train.options() and key not in _ABSORBED and key in options
        if is_own and (is_switch or keys.count(key) > 1):
            odd.add(key)
            words += group if _can_travel(draft, launch, group) else []
    draft.set("script_args", words or None, launch.at)
    return {key: at for key, at in options.items() if key not in odd}


def _operands(setup: LaunchSetup, launch: Launch) -> list[str]:
    return [word for word in launch.operands if not (setup.recipe and word.endswith((".yaml", ".yml")))]


def _groups(words: list[str]) -> list[list[str]]:
    """Each flag with its values; any other word stands alone."""
    groups: list[list[str]] = []
    for word in words:
        takes_values = groups and groups[-1][0].startswith("-") and "=" not in groups[-1][0]
        if takes_values and not re.match(r"--|-[A-Za-z]", word) and (is_known(word) or len(groups[-1]) == 1):
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def _can_travel(draft: Draft, launch: Launch, group: list[str]) -> bool:
    """Lists the words where they cannot."""
    name, _, value = group[0].partition("=")
    at = launch.options[name.lstrip("-").replace("-", "_")] or launch.at
    is_named = re.fullmatch(r"-[\w.-]+", name) or (value and re.fullmatch(r"[\w.+-]+", name))
    at = replace(at, name=name if is_named else "An argument of the script")
    if not is_known("".join(group)):
        draft.skip(at, RUN_TIME, "add it under script_args.")
    elif holds_secret(" ".join(group)) or is_secret(name.lstrip("-"), " ".join([value, *group[1:]]).strip()):
        draft.skip(at, "it is a secret", "let the script read it from the environment.")
    else:
        return True
    return False


def _typed(at: Setting, is_standard: bool) -> object:
    """A flag's text as a number or a switch, unless that would change it: a run may be named 1.10."""
    if not isinstance(at.value, str) or not at.name.startswith("--") or scalar(at.value) is None:
        return at.value
    value = scalar(at.value)
    keeps_meaning = is_standard and train.options().get(at.name[2:].replace("-", "_")) != "str"
    return value if keeps_meaning or json.dumps(value) == at.value else at.value
