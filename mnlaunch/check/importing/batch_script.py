"""Carries over a script's #SBATCH options, exported variables and set-up commands."""

import re
from dataclasses import replace

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.launcher import RUN_TIME
from mnlaunch.check.launches import Launch, program
from mnlaunch.check.script import Script
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.shell_values import is_known
from mnlaunch.check.slurm_options import tasks_per_node
from mnlaunch.check.sources import Setting, Settings
from mnlaunch.job.secrets import holds_secret, is_secret, is_secret_name, secret_variables

_SET_UP = ("module", "ml", "source", ".", "conda", "mamba", "micromamba", "spack", "cd", "ulimit", "umask", "mkdir")
_SILENT = ("echo", "printf", "set", "date", "clear", "exit", "wait", "shift", "for", "test", ":", "true")
# mnlaunch works these out for each node.
_PLUMBING = re.compile(r"MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|WORLD_SIZE|N?NODES|(N_?)?GPUS_PER_NODE|HOSTNAMES")
_STEP_SIZE = ("nodes", "ntasks", "ntasks-per-node", "jobid", "kill-on-bad-exit", "wait")
_ADD_TO_SETUP = "add it under slurm.setup if the job needs it first."


def carry_script(draft: Draft, setup: LaunchSetup, script: Script) -> None:
    _carry_directives(draft, setup, script)
    lines = sorted([*_carry_exports(draft, setup, script), *_set_up_commands(draft, setup, script)])
    draft.set("slurm.setup", [text for _, text in lines] or None, Setting("The set-up lines", None, script.source.file))
    for other in script.launches:
        if other is not setup.launch:
            at = replace(other.at, name=f"The other {other.tool} command")
            draft.skip(at, "a job runs one script", _ADD_TO_SETUP)
    if setup.launch:
        _carry_step(draft, script, setup.launch)


def _carry_step(draft: Draft, script: Script, launch: Launch) -> None:
    """Whatever stands between srun and the launcher."""
    options = _srun_options(draft, launch.step.options) if launch.step else {}
    prefix = launch.prefix
    if prefix[:1] == ["env"] and all("=" in word for word in prefix[1:]):
        prefix = []  # its variables are under `env`
    fix = "put it under slurm.srun, as a list of words."
    around = replace(
        launch.at, name=f"The command around the launcher ({_shown(program(prefix[0]) if prefix else '')})"
    )
    if prefix and not (launch.step and is_known("".join(prefix))):
        draft.skip(around, RUN_TIME if launch.step else "it was not started by srun", fix)
    elif prefix and holds_secret(" ".join(prefix)):
        draft.skip(around, "it holds a secret", fix)
    elif prefix:
        flags = [f"--{name}" if at.value is True else f"--{name}={at.value}" for name, at in options.items()]
        draft.set("slurm.srun", [*flags, *prefix], around)
        options = {}
    for name, at in options.items():
        draft.set(("slurm", "srun", name), at.value, at)
    for at in script.inner:
        if at.name not in _SILENT:
            reason = "it runs beside the launcher, in a shell of its own"
            draft.skip(replace(at, name=f"The command {_shown(at.name)}"), reason, _ADD_TO_SETUP)
    if "/" in launch.command:
        at = replace(launch.at, name=f"The folder of {_shown(program(launch.command))}")
        draft.skip(at, "the job runs in mnlaunch's own environment", "activate that one under slurm.setup.")


def _srun_options(draft: Draft, given: Settings) -> dict[str, Setting]:
    options = {}
    for name, at in given.items():
        if name in _STEP_SIZE or (name, at.value) == ("export", "ALL"):
            continue
        if name == "cpus-per-task":
            if at.count and ("slurm", name) not in draft.values:
                draft.set(("slurm", name), at.count, at)
        elif not is_known(f"{name}{at.value}"):
            draft.skip(at if is_known(name) else replace(at, name="An option of srun"), RUN_TIME)
        elif name == "export":
            draft.skip(at, "mnlaunch exports every variable", "put what it sets under `env`.")
        elif re.fullmatch("[a-z][a-z-]+", name):
            options[name] = at
        elif name not in ("-K", "-l", "-u"):  # these change only how srun reports
            draft.skip(
                replace(at, name=f"srun {_shown(name)}"), "mnlaunch does not know it", "put it under slurm.srun."
            )
    return options


def _shown(word: str) -> str:
    return word if re.fullmatch(r"[\w./-]+", word) else "on this line"


def _carry_directives(draft: Draft, setup: LaunchSetup, script: Script) -> None:
    for name, at in script.directives.items():
        if "$" in str(at.value):
            draft.skip(at, "sbatch would not expand its variable", f"set slurm.{name} to the value itself.")
        elif name == "job-name":
            draft.set("name", str(at.value), at)
        elif name == "gpus-per-task":
            draft.set(("slurm", "gpus-per-node"), setup.gpus, at)
        elif name == "cpus-per-task" and at.count:  # one task on each node takes over from several
            tasks, _ = tasks_per_node(script.directives, script.directives["nodes"].count)
            draft.set(("slurm", name), at.count * (tasks or 1), at)
        elif name == "nodes" and not at.count:
            draft.skip(at, "a job has one size", "set cluster.nodes.")
        elif name not in ("nodes", "ntasks", "ntasks-per-node"):
            draft.set(("slurm", name), at.value, at)


def _carry_exports(draft: Draft, setup: LaunchSetup, script: Script) -> list[tuple[int, str]]:
    """A fixed value goes under `env`. One that the cluster's own variables decide stays a line of shell."""
    lines = []
    source = script.source.text.split("\n")
    passed_as_secrets = secret_variables(script.source.text)
    exports = setup.launch.environment if setup.launch else {export.name: export for export in script.exports}
    for at in exports.values():
        text = source[at.line - 1].strip() if at.line and at.file == script.source.file else ""
        holds_command = re.search(r"(^|\s)--\w|\.py\b", str(at.value)) and _is_read(at.name, script)
        if _PLUMBING.fullmatch(at.name) or holds_command or ("env", at.name) in draft.values:
            continue
        name = "secret" if at.name in passed_as_secrets else at.name
        is_placeholder = is_secret_name(name) and "/" not in at.value  # under `env`, it would replace the real one
        if (is_known(at.value) and (is_placeholder or is_secret(name, at.value))) or holds_secret(
            f"{at.value}\n{text}"
        ):
            draft.skip(at, "it is a secret", "export it in your shell: the ranks inherit it.")
        elif at.name in script.conditional:
            draft.skip(at, "it is set only on some condition", "add it under `env` if it applies.")
        elif is_known(at.value):
            draft.set(("env", at.name), at.value, at)
        elif re.fullmatch(rf"export {at.name}=[^;&|\\]*", text) and _stands_alone(text, script, at.name):
            lines.append((at.line or 0, text))
        else:
            draft.skip(at, RUN_TIME, "export it under slurm.setup.")
    return lines


def _set_up_commands(draft: Draft, setup: LaunchSetup, script: Script) -> list[tuple[int, str]]:
    lines = []
    launched = setup.launch.at.line if setup.launch else None
    for command, is_sure in script.others:
        name, text = command.words[0], " ".join(command.words)
        comes_first = command.line <= (launched or command.line)
        if name in _SET_UP and is_sure and comes_first and _stands_alone(text, script) and not holds_secret(text):
            lines.append((command.line, text))
        elif name not in _SILENT and not command.piped:
            at = Setting(f"The command {_shown(name)}", None, script.source.file, command.line)
            draft.skip(at, "it is not plain set-up", _ADD_TO_SETUP)
    return lines


def _is_read(name: str, script: Script) -> bool:
    return bool(re.search(rf"\$\{{?{name}\b", script.source.text))


def _stands_alone(text: str, script: Script, own: str = "") -> bool:
    """Whether a line reads no variable of the script's own, nor its arguments."""
    names = set(re.findall(r"\$\{?(\w+|[@*])", text)) - {own}
    return not any(name in script.assigned or not name.isidentifier() for name in names)
