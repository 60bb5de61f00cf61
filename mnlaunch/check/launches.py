"""Recognises the command that starts training, and splits it into the launcher's flags and the script's options."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from mnlaunch.check.shell_values import UNKNOWN, BranchPath
from mnlaunch.check.slurm_options import SrunStep
from mnlaunch.check.sources import Setting, Settings
from mnlaunch.validation.known_keys import known

# The program that `python -m MODULE` amounts to.
_PROGRAM_OF_MODULE = {
    "accelerate.commands.launch": "accelerate-launch",
    "accelerate.commands.accelerate_cli": "accelerate",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torchrun",
    "mnlaunch": "mnlaunch",
    "axolotl.cli.main": "axolotl",
    "llamafactory.cli": "llamafactory-cli",
}
_LLAMA_FACTORY = "llamafactory.launcher"
# The variables that LLaMA-Factory turns into torchrun's flags. torchrun itself takes each flag from PET_NAME.
_LLAMA_FACTORY_VARIABLES = ("NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT")
# Other launchers' flags, and the names under which `LaunchCommand.flags` holds them: accelerate's, where it has one.
_FLAG_ALIASES = {
    "nnodes": "num_machines",
    "num_nodes": "num_machines",
    "node_rank": "machine_rank",
    "master_addr": "main_process_ip",
    "master_port": "main_process_port",
    "accelerate_config": "config_file",
    "num_gpus": "nproc_per_node",
    "hostfile": "deepspeed_hostfile",
    "H": "deepspeed_hostfile",
    "m": "module",
    "i": "include",
    "e": "exclude",
}
# torchrun's and deepspeed's flags that take no value.
_SWITCHES = {"standalone", "use_env", "run_path", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi"}
_TRL_UTILITIES = ("vllm-serve", "env", "chat", "skills")  # subcommands of `trl` that do not train

# Makes a Setting from a word and its value, at the line where the script has that word.
Locate = Callable[[str, object], Setting]


@dataclass(eq=False)
class LaunchCommand:
    """A command in a shell script that starts training, with its variables expanded.

    Attributes:
        tool: "accelerate", "torchrun", "deepspeed", "mnlaunch", or "python" for a script that is started directly.
        at: Where the tool is named.
        flags: The launcher's own flags, under accelerate's names.
        entry: The training script or module.
        options: The training script's `--name value` options.
        operands: The training script's arguments that belong to no option.
        opaque: Whether an unknown word among the launcher's flags may hold more of them.
        step: The srun that starts it.
        arguments: All of the training script's arguments, word for word.
        command: The word that starts it, with its folder.
        passes_local_rank: Whether the launcher adds --local_rank to the script's arguments.
        prefix: The words before it, such as `apptainer exec IMAGE`.
        environment: The variables that are exported to it.
        stdin: Its here-document, placed at the line before the document's first.
        branch: The branch of the script that it is in.
        conditional: The variables whose last assignment is in a branch that may not have run before it.
        in_background: Whether an & follows it, as where one script starts several launchers.
        shared_flags: Under srun, those of `flags` that all tasks certainly have alike.
    """

    tool: str
    at: Setting
    flags: Settings = field(default_factory=Settings)
    entry: str = UNKNOWN
    options: Settings = field(default_factory=Settings)
    operands: list[str] = field(default_factory=list)
    opaque: bool = False
    step: SrunStep | None = None
    arguments: list[str] = field(default_factory=list)
    command: str = ""
    passes_local_rank: bool = False
    prefix: list[str] = field(default_factory=list)
    environment: Settings = field(default_factory=Settings)
    stdin: Setting = field(default_factory=Setting)
    branch: BranchPath = ()
    conditional: set[str] = field(default_factory=set)
    in_background: bool = False
    shared_flags: set[str] = field(default_factory=set)


def basename(word: str) -> str:
    """A path without its folders."""
    return word.rsplit("/", 1)[-1]


def parse_launch(words: Sequence[str], locate: Locate) -> LaunchCommand | None:
    """The launch that these words begin with, or None if they start something else."""
    program = basename(words[0])
    arguments = list(words[1:])
    if re.fullmatch(r"python[\d.]*", program) or program == UNKNOWN:
        launch = _parse_python(program, arguments, locate)
    else:
        launch = _parse_program(program, arguments, locate)
    if not launch:
        return None

    launch.command = words[0]
    if launch.tool == "deepspeed" and not launch.flags["no_local_rank"]:
        launch.passes_local_rank = True
    if "torch.distributed.launch" in words[:4] and not launch.flags["use_env"]:
        launch.passes_local_rank = True
    return launch


def _parse_python(program: str, arguments: list[str], locate: Locate) -> LaunchCommand | None:
    """`python SCRIPT` or `python -m MODULE`. An unknown program is taken for Python only before `-m`."""
    while arguments and re.fullmatch("-[uBOsE]+", arguments[0]):
        arguments.pop(0)
    if len(arguments) >= 2 and arguments[0] == "-m":
        module = arguments[1]
        if module in _PROGRAM_OF_MODULE:
            return _parse_program(_PROGRAM_OF_MODULE[module], arguments[2:], locate)
        return _parse_program("python", arguments, locate)
    if program != UNKNOWN and arguments and arguments[0].endswith(".py"):
        return _parse_program("python", arguments, locate)
    return None


def _parse_program(program: str, arguments: list[str], locate: Locate) -> LaunchCommand | None:
    if not arguments:
        return None
    tool = program.removesuffix("-launch")
    at = locate(tool, program)
    subcommand = arguments[0]
    if program == "trl" and subcommand not in _TRL_UTILITIES:
        return _parse_trl(at, subcommand, arguments[1:], locate)
    if program == "axolotl" and subcommand == "train":
        return _parse_axolotl(at, arguments[1:], locate)
    if program in ("llamafactory-cli", "lmf") and subcommand == "train":
        return _parse_llama_factory(at, arguments[1:], locate)
    if program == "mnlaunch" and subcommand == "run":
        launch = LaunchCommand("mnlaunch", at, entry="mnlaunch")
        _read_options(launch, arguments[1:], locate)
        launch.flags["machine_rank"] = launch.options["node_rank"] or launch.options["machine_rank"]
        return launch
    if program == "accelerate" and subcommand == "launch":
        return _parse_launcher(tool, at, arguments[1:], locate)
    if program == "deepspeed" and not any(word.endswith(".py") or word.startswith("--num") for word in arguments):
        return None  # a folder or an environment of that name
    if program in ("accelerate-launch", "torchrun", "deepspeed", "python"):
        return _parse_launcher(tool, at, arguments, locate)
    return None


def _parse_trl(at: Setting, subcommand: str, arguments: list[str], locate: Locate) -> LaunchCommand:
    """`trl sft ...`, which takes accelerate's flags mixed with the script's options."""
    launch = LaunchCommand("accelerate", at, entry=f"trl/scripts/{subcommand}.py")
    _read_options(launch, arguments, locate)
    accelerate = known("accelerate")
    launcher_keys = {*accelerate["keys"], *accelerate["deepspeed_keys"], "accelerate_config", "config_file"}
    launcher_keys -= {"gradient_accumulation_steps", "use_cpu", "debug"}  # the Trainer has these too
    for key in list(launch.options):
        if key in launcher_keys:
            launch.flags[_FLAG_ALIASES.get(key, key)] = launch.options.pop(key)
    return launch


def _parse_axolotl(at: Setting, arguments: list[str], locate: Locate) -> LaunchCommand:
    """`axolotl train JOB OPTIONS... -- FLAGS...`, which hands the flags to accelerate or another `--launcher`."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    launch = _parse_launcher("accelerate", at, arguments[end + 1 :], locate)
    launch.entry = "axolotl.cli.train"
    _read_options(launch, arguments[:end], locate)
    launcher = launch.options.pop("launcher", Setting()).text
    if launcher in ("torchrun", "python"):
        launch.tool = launcher
    for name in ("num_processes", "main_process_port"):
        if name in launch.options:
            launch.flags[name] = launch.options.pop(name)
    return launch


def _parse_llama_factory(at: Setting, arguments: list[str], locate: Locate) -> LaunchCommand:
    """`llamafactory-cli train JOB KEY=VALUE...`, which starts torchrun with a process for each GPU."""
    launch = LaunchCommand("torchrun", at, entry=_LLAMA_FACTORY)
    _read_options(launch, arguments, locate)
    for operand in list(launch.operands):
        name, equals, value = operand.partition("=")
        if equals:
            launch.options[name] = locate(name, value)
            launch.operands.remove(operand)
    launch.flags["nproc_per_node"] = replace(at, name="NPROC_PER_NODE", value="gpu")
    return launch


def flags_in_variables(launch: LaunchCommand, environment: Settings) -> Settings:
    """The flags that torchrun or LLaMA-Factory takes from the environment, under accelerate's names."""
    variables = Settings()
    if launch.entry == _LLAMA_FACTORY:
        variables = Settings({name: environment[name] for name in _LLAMA_FACTORY_VARIABLES if name in environment})
        if rendezvous := environment["RDZV_ID"]:
            variables["rdzv_backend"] = replace(rendezvous, value="c10d")
    flags = Settings()
    for name, at in variables.items():
        flags[_FLAG_ALIASES.get(name.lower(), name.lower())] = at
    for name, at in environment.items():
        flag = name.removeprefix("PET_").lower()
        flag = _FLAG_ALIASES.get(flag, flag)
        if launch.tool == "torchrun" and name.startswith("PET_") and flag not in launch.flags:
            flags[flag] = at
    return flags


def _parse_launcher(tool: str, at: Setting, words: list[str], locate: Locate) -> LaunchCommand:
    """The words `FLAGS... SCRIPT ARGUMENTS...` that follow a launcher."""
    launch = LaunchCommand(tool, at)
    switches = _SWITCHES.union(known("accelerate")["switches"])
    first_python_file = next((index for index, word in enumerate(words) if word.endswith(".py")), 0)
    index = 0  # of the next word
    while index < len(words):
        word = words[index]
        index += 1
        if word == "--":  # the flags end here
            continue
        if word.startswith("-"):
            spelling, equals, attached_value = word.partition("=")
            name = spelling.lstrip("-").replace("-", "_")
            name = _FLAG_ALIASES.get(name, name)
            value: str | bool = True
            if equals:
                value = attached_value
            elif name not in switches and index < len(words) and not words[index].startswith("--"):
                value = words[index]
                index += 1
            launch.flags[name] = locate(spelling, value)
            continue
        if word == UNKNOWN:
            launch.opaque = True
            if index <= first_python_file:  # the script is still to come
                continue
        launch.entry = word
        break
    _read_options(launch, words[index:], locate)
    return launch


def _read_options(launch: LaunchCommand, words: list[str], locate: Locate) -> None:
    """Sort the training script's arguments into `launch.options` and `launch.operands`."""
    launch.arguments = words
    groups: list[list[str]] = []  # each is an option and the values after it
    for word in words:
        if word == "--" and not groups:  # the launcher's parser drops it
            continue
        if word.startswith("--"):
            groups.append([word])
        elif groups and _takes_value(groups[-1], word):
            groups[-1].append(word)
        else:
            launch.operands.append(word)
    for group in groups:
        spelling = group[0].partition("=")[0]
        name = spelling.removeprefix("--").replace("-", "_")
        launch.options[name] = locate(spelling, _option_value(group))


def _takes_value(group: list[str], word: str) -> bool:
    """Whether a word is one more value of an option. An unknown word can only be its first: it may be more options."""
    if "=" in group[0]:
        return False
    return word != UNKNOWN or len(group) == 1


def _option_value(group: list[str]) -> str | list[str] | bool:
    """One value, a list of several, or True for a switch."""
    option, *values = group
    if "=" in option:
        return option.partition("=")[2]
    if len(values) == 1:
        return values[0]
    return values or True
