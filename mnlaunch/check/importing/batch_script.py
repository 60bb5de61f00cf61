"""Carries over a script's #SBATCH options, exported variables, set-up commands and srun line."""

import re
from dataclasses import replace
from typing import NamedTuple

from mnlaunch.check.importing.draft import KNOWN_AT_RUN_TIME, Draft
from mnlaunch.check.launches import LaunchCommand, basename
from mnlaunch.check.script import Script
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.shell_values import always_precedes, is_known
from mnlaunch.check.slurm_options import task_count
from mnlaunch.check.sources import Setting, Settings
from mnlaunch.job.secrets import holds_secret, is_secret, is_secret_name, secret_variables

# Commands that are copied to slurm.setup.
_SET_UP = ("module", "ml", "source", ".", "conda", "mamba", "micromamba", "spack", "cd", "ulimit", "umask", "mkdir")
# Commands that are dropped without a note.
_HARMLESS = ("echo", "printf", "set", "date", "clear", "exit", "wait", "shift", "for", "test", ":", "true")
# Variables that mnlaunch works out for each node.
_TOPOLOGY = re.compile(
    r"MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|WORLD_SIZE|N?NODES|(N_?)?GPUS_PER_NODE|HOSTNAMES|NPROC_PER_NODE|FORCE_TORCHRUN"
)
_SRUN_OPTIONS_OF_MNLAUNCH = ("nodes", "ntasks", "ntasks-per-node", "jobid", "kill-on-bad-exit", "wait")
_SRUN_REPORTING_FLAGS = ("-K", "-l", "-u")
_ADD_TO_SETUP = "add it under slurm.setup if the job needs it first."


class _SetupLine(NamedTuple):
    """A line for slurm.setup, and its number in the old script."""

    number: int
    text: str


def carry_script(draft: Draft, setup: LaunchSetup, script: Script) -> None:
    """Set the job's `slurm`, `env` and `name` from a shell script, and list the commands that are left behind."""
    _carry_directives(draft, setup, script)
    lines = _carry_exports(draft, setup, script) + _set_up_commands(draft, setup, script)
    if lines:
        origin = Setting("The set-up lines", None, script.source.file)
        draft.set("slurm.setup", [line.text for line in sorted(lines)], origin)
    for other in script.launches:
        if other is not setup.launch:
            at = replace(other.at, name=f"The other {other.tool} command")
            draft.skip(at, "a job runs one script", _ADD_TO_SETUP)
    if setup.launch:
        _carry_srun(draft, setup.launch)
        _list_launchers_surroundings(draft, script, setup.launch)


def _carry_directives(draft: Draft, setup: LaunchSetup, script: Script) -> None:
    for name, at in script.directives.items():
        if "$" in str(at.value):
            draft.skip(at, "sbatch would not expand its variable", f"set slurm.{name} to the value itself.")
        elif name == "job-name":
            draft.set("name", str(at.value), at)
        elif name == "gpus-per-task":
            draft.set(("slurm", "gpus-per-node"), setup.gpus, at)
        elif name == "cpus-per-task" and at.count:  # one task on each node takes over from several
            tasks = task_count(script.directives, script.directives["nodes"].count).per_node
            draft.set(("slurm", name), at.count * (tasks or 1), at)
        elif name == "nodes" and not at.count:
            draft.skip(at, "a job has one size", "set cluster.nodes.")
        elif name not in ("nodes", "ntasks", "ntasks-per-node"):
            draft.set(("slurm", name), at.value, at)


def _carry_exports(draft: Draft, setup: LaunchSetup, script: Script) -> list[_SetupLine]:
    """Put each exported variable with a fixed value under `env`.

    Returns:
        The exports that the cluster's own variables decide, which stay lines of shell.
    """
    script_lines = script.source.text.split("\n")
    passed_as_secrets = secret_variables(script.source.text)
    exports = setup.launch.environment if setup.launch else script.last_exports
    setup_lines = []
    for at in exports.values():
        if _TOPOLOGY.fullmatch(at.name) or _is_part_of_command(at, script) or ("env", at.name) in draft.values:
            continue
        line = ""
        if at.line and at.file == script.source.file:
            line = script_lines[at.line - 1].strip()

        if _is_secret_export(at, line, is_passed_as_secret=at.name in passed_as_secrets):
            draft.skip(at, "it is a secret", "export it in your shell: the ranks inherit it.")
        elif at.name in (setup.launch or script).conditional:
            draft.skip(at, "it is set only on some condition", "add it under `env` if it applies.")
        elif is_known(at.value):
            draft.set(("env", at.name), at.value, at)
        elif re.fullmatch(rf"export {at.name}=[^;&|\\]*", line) and _is_self_contained(line, script, at.name):
            setup_lines.append(_SetupLine(at.line or 0, line))
        else:
            draft.skip(at, KNOWN_AT_RUN_TIME, "export it under slurm.setup.")
    return setup_lines


def _is_part_of_command(variable: Setting, script: Script) -> bool:
    """Whether a variable holds flags or a script's name, and the script expands it, as with `srun $LAUNCHER $ARGS`."""
    if not re.search(r"(^|\s)--\w|\.py\b", str(variable.value)):
        return False
    return bool(re.search(rf"\$\{{?{variable.name}\b", script.source.text))


def _is_secret_export(variable: Setting, line: str, is_passed_as_secret: bool) -> bool:
    if holds_secret(f"{variable.value}\n{line}"):
        return True
    if not is_known(variable.value):
        return False
    name = "secret" if is_passed_as_secret else variable.name
    # Even a placeholder is left out: under `env`, it would replace the real value.
    may_be_placeholder = is_secret_name(name) and "/" not in variable.value
    return may_be_placeholder or is_secret(name, variable.value)


def _set_up_commands(draft: Draft, setup: LaunchSetup, script: Script) -> list[_SetupLine]:
    """The commands that can be copied to slurm.setup. The draft lists the others as not carried over."""
    launch_line = setup.launch.at.line if setup.launch else None
    setup_lines = []
    for command, branch in script.others:
        always_runs = always_precedes(branch, setup.launch.branch if setup.launch else ())
        program = command.words[0]
        text = " ".join(command.words)
        precedes_launch = not launch_line or command.line <= launch_line
        is_set_up = program in _SET_UP and always_runs and precedes_launch
        if is_set_up and _is_self_contained(text, script) and not holds_secret(text):
            setup_lines.append(_SetupLine(command.line, text))
        elif program not in _HARMLESS and not command.piped:
            at = Setting(f"The command {_shown(program)}", None, script.source.file, command.line)
            draft.skip(at, "it is not plain set-up", _ADD_TO_SETUP)
    return setup_lines


def _is_self_contained(line: str, script: Script, own_variable: str = "") -> bool:
    """Whether a line reads none of the script's arguments, and none of its variables but `own_variable`."""
    names = set(re.findall(r"\$\{?(\w+|[@*])", line)) - {own_variable}
    return all(name.isidentifier() and name not in script.assigned for name in names)


def _carry_srun(draft: Draft, launch: LaunchCommand) -> None:
    """Set slurm.srun: a list of words if a wrapper stands between srun and the launcher, or else srun's options."""
    options = _srun_options(draft, launch.step.options) if launch.step else {}
    wrapper = launch.prefix
    only_sets_variables = wrapper[:1] == ["env"] and all("=" in word for word in wrapper[1:])  # they are under `env`
    if wrapper and not only_sets_variables:
        at = replace(launch.at, name=f"The command around the launcher ({_shown(basename(wrapper[0]))})")
        obstacle = _why_wrapper_is_left(launch)
        if not obstacle:
            flags = [_as_flag(name, option.value) for name, option in options.items()]
            draft.set("slurm.srun", [*flags, *wrapper], at)
            return
        draft.skip(at, obstacle, "put it under slurm.srun, as a list of words.")
    for name, option in options.items():
        draft.set(("slurm", "srun", name), option.value, option)


def _why_wrapper_is_left(launch: LaunchCommand) -> str | None:
    if not launch.step:
        return "it was not started by srun"
    if not is_known("".join(launch.prefix)):
        return KNOWN_AT_RUN_TIME
    if holds_secret(" ".join(launch.prefix)):
        return "it holds a secret"
    return None


def _as_flag(name: str, value: object) -> str:
    return f"--{name}" if value is True else f"--{name}={value}"


def _srun_options(draft: Draft, given: Settings) -> dict[str, Setting]:
    """Those of srun's options that belong under slurm.srun. The others go elsewhere in the draft, or are listed."""
    options = {}
    for name, at in given.items():
        if name in _SRUN_OPTIONS_OF_MNLAUNCH or (name == "export" and at.value == "ALL"):
            continue
        if name == "cpus-per-task":
            if at.count and ("slurm", name) not in draft.values:
                draft.set(("slurm", name), at.count, at)
        elif not is_known(name):
            draft.skip(replace(at, name="An option of srun"), KNOWN_AT_RUN_TIME)
        elif not is_known(str(at.value)):
            draft.skip(at, KNOWN_AT_RUN_TIME)
        elif name == "export":
            draft.skip(at, "mnlaunch exports every variable", "put what it sets under `env`.")
        elif re.fullmatch("[a-z][a-z-]+", name):
            options[name] = at
        elif name not in _SRUN_REPORTING_FLAGS:
            flag = replace(at, name=f"srun {_shown(name)}")
            draft.skip(flag, "mnlaunch does not know it", "put it under slurm.srun.")
    return options


def _list_launchers_surroundings(draft: Draft, script: Script, launch: LaunchCommand) -> None:
    """List as not carried over the commands that share the launcher's shell, and the launcher's own folder."""
    for command in script.beside_launch:
        if command.name not in _HARMLESS:
            at = replace(command, name=f"The command {_shown(command.name)}")
            draft.skip(at, "it runs beside the launcher, in a shell of its own", _ADD_TO_SETUP)
    if "/" in launch.command:
        at = replace(launch.at, name=f"The folder of {_shown(basename(launch.command))}")
        draft.skip(at, "the job runs in mnlaunch's own environment", "activate that one under slurm.setup.")


def _shown(word: str) -> str:
    """A word for a message, if it is plain enough to hold no secret or marker."""
    return word if re.fullmatch(r"[\w./-]+", word) else "on this line"
