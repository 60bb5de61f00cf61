"""Whether a training script takes the Trainer's flags, and which of those that it is given no longer exist."""

import re
from collections.abc import Iterator, Mapping

from mnlaunch.check.launches import LaunchCommand
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import Setting
from mnlaunch.findings import Finding
from mnlaunch.job.retired import retired_for_script
from mnlaunch.methods import METHODS

_MICRO = "per_device_train_batch_size"
# What a training script's source shows about its flags.
_TRAINER_PARSERS = r"\b(HfArgumentParser|TrlParser|H4ArgumentParser|parse_options)\b"
_OTHER_PARSERS = r"\bArgumentParser\(|\b(import|from) (fire|click|typer|hydra|tyro|jsonargparse|absl)\b|sys\.argv"
_TRAINER_CONFIGS = (
    "TrainingArguments",
    "TrainerArguments",
    *(method.config_class.partition(":")[2] for method in METHODS.values()),
)


def takes_trainer_flags(setup: LaunchSetup, launch: LaunchCommand) -> bool:
    """Whether the script parses TrainingArguments. Its source tells, or else the flags that it was given."""
    code = setup.entry_text or ""
    if setup.runs_mnlaunch or launch.entry.startswith("trl"):
        return True
    if re.search(_TRAINER_PARSERS, code):
        return any(name in code for name in _TRAINER_CONFIGS) or bool(setup.options[_MICRO])
    if re.search(_OTHER_PARSERS, code):
        return False
    # Only the command line counts: a script that was given a YAML file may take no flags at all.
    return bool(launch.options[_MICRO]) and not launch.options["deepspeed_config"]


def retired_findings(options: Mapping[str, Setting], code: str | None) -> Iterator[Finding]:
    """A warning for each retired option that a Trainer's script is given. It may be run with an older release.

    Args:
        options: The script's options.
        code: Its source, if it is here.
    """
    for name, at in options.items():
        if retired := retired_for_script(name, code):
            message = f"The installed transformers and TRL no longer have {name}, so the script would refuse it."
            yield at.finding("option-retired", message, retired.fix, "warning")
