"""What the tasks of one srun have alike: the variables that they inherit, and so the flags that they get."""

import re
from collections.abc import Mapping

from mnlaunch.check.launches import LaunchCommand
from mnlaunch.check.script import Script
from mnlaunch.check.shell_values import SHARED, UNKNOWN, UNSET, is_shared
from mnlaunch.check.slurm_options import SrunStep
from mnlaunch.check.sources import Settings

# Slurm's variables that are the same on every node. SLURM_LOCALID counts the tasks of each node from 0.
_ALIKE_ON_ALL_NODES = re.compile(r"SLURM_(LOCALID|JOB_?ID|ARRAY_\w+|STEP_?ID|NNODES|JOB_NUM_NODES|NTASKS|NPROCS)")
# The variables that Slurm, its MPI plugins or the shell may set for a task.
_SET_FOR_A_TASK = re.compile(r"(SLURM|SRUN|PMI|OMPI|MPI|PALS|MV2|CUDA|ROCR|GPU|BASH|HOST|TMPDIR|PWD|UID).*")
# Commands that may set any variable, unless they only activate an environment.
_SETS_ANYTHING = re.compile(
    r"(?:^|[;&|({\'\"]|\bthen|\bdo)[ \t]*(?:eval|source|\.)[ \t](?![^\n;&]*(?:activate|conda|bashrc))", re.MULTILINE
)


def untouched_variables(text: str, known: Mapping[str, str], step: SrunStep, script: Script) -> dict[str, str]:
    """A marker for each variable that a task's shell reads, and that neither Slurm nor the script sets for the task.

    Args:
        text: The commands of that shell.
        known: The variables that it has been given.
        step: The srun that starts it.
        script: The batch script.
    """
    names = set(re.findall(r"\$\{?([A-Za-z_]\w*)", text)) - known.keys()
    variables = {name: SHARED for name in names if _ALIKE_ON_ALL_NODES.fullmatch(name)}
    options = [*step.options, *script.directives]
    has_hooks = any(name.startswith(("container", "task-prolog", "environment")) for name in options)
    if _SETS_ANYTHING.search(text):  # it may also replace what the batch shell has worked out
        return variables | {name: UNKNOWN for name, value in known.items() if value == SHARED}
    if has_hooks:
        return variables

    # A name that also stands by itself may be set in a way that is not followed, as by `printf -v NAME`.
    bare_words = set(re.findall(r"(?<![\w${])([A-Za-z_]\w*+)(?!=)", text))
    may_be_inherited = _SETS_ANYTHING.search(script.source.text) or "export" in options
    for name in names - bare_words:
        if not _SET_FOR_A_TASK.fullmatch(name):
            variables[name] = SHARED if may_be_inherited else UNSET
    return variables


def shared_flags(launch: LaunchCommand, words: list[str], from_variables: Settings) -> set[str]:
    """The names of the launcher's flags that all tasks certainly have alike.

    Args:
        launch: A launch under srun.
        words: Its words, with the markers SHARED and UNSET.
        from_variables: The flags that it takes from variables, with those markers too.
    """
    values: dict[str, str] = {}  # by the flag's spelling
    for word, following in zip(words, [*words[1:], ""], strict=True):
        spelling, equals, attached_value = word.partition("=")
        value = attached_value if equals else following
        values[spelling] = values.get(spelling, "") + value
    shared = {name for name, at in launch.flags.items() if at.name in values and is_shared(values[at.name])}
    return shared | {name for name, at in from_variables.items() if is_shared(at.value)}
