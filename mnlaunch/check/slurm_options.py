"""The options of #SBATCH lines and of srun, and the nodes, tasks and GPUs that they ask for."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mnlaunch.check.shell_values import UNKNOWN
from mnlaunch.check.sources import Setting, Settings
from mnlaunch.configs.sbatch_options import SHORT_NAMES
from mnlaunch.findings import Finding, Severity

_LONG_NAMES = SHORT_NAMES | {
    "a": "array",
    "b": "begin",
    "i": "input",
    "L": "licenses",
    "m": "distribution",
    "r": "relative",
    "T": "threads",
    "W": "wait",
}
_ABBREVIATIONS = {"out": "output", "err": "error", "tasks-per-node": "ntasks-per-node", "ntask": "ntasks"}
# Options that do not take the next word as their value.
_SWITCHES = re.compile(
    "exclusive|(no-)?requeue|label|unbuffered|overlap|exact|pty|verbose|kill-on-bad-exit|no-.*|quiet|overcommit"
    "|oversubscribe|contiguous|spread-job|use-min-nodes|preserve-env|multi-prog|disable-status|quit-on-interrupt"
    "|resv-ports|x11|whole|container-(writable|readonly|mount-home|remap-root|entrypoint(-log)?)"
)
_HARMLESS_AS_TEXT = ("job-name", "comment", "mail-user", "wckey")  # an unexpanded variable here does not stop the job
_LONGEST_DIRECTIVE = 4096
_TYPED_COUNT = r"(?:^|:)(\d{1,6})$"  # 8, or a100:8


@dataclass(frozen=True)
class SrunStep:
    """What one srun starts. A count is None where the script does not tell.

    Attributes:
        tasks_at: The option that decides `tasks_per_node`.
        whole_allocation: Whether srun is given no size of its own, and so uses all of the job's nodes.
        options: srun's own options, without those of #SBATCH lines.
    """

    nodes: int | None
    tasks_per_node: int | None
    tasks_at: Setting
    whole_allocation: bool
    options: Settings

    @property
    def spans_nodes(self) -> bool:
        """Whether it is known to run on more than one node."""
        return self.nodes is not None and self.nodes > 1


class SlurmArguments(NamedTuple):
    """The options at the start of a command line of srun or sbatch.

    Attributes:
        options: Each long name with its value, which is True for a switch. UNKNOWN names a word that may hold more.
        length: How many words they take up.
    """

    options: list[tuple[str, str | bool]]
    length: int


class TaskCount(NamedTuple):
    """The number of tasks on each node, and the option that decides it."""

    per_node: int | None
    at: Setting


def parse_slurm_arguments(words: Sequence[str]) -> SlurmArguments:
    """Read options up to the first word that is not one."""
    options: list[tuple[str, str | bool]] = []
    index = 0  # of the next word
    while index < len(words) and (words[index].startswith("-") or words[index] == UNKNOWN):
        word = words[index]
        index += 1
        has_next = index < len(words)
        if word == "--":  # the options end here
            break
        if word == UNKNOWN:
            if has_next:
                options.append((UNKNOWN, True))
            if "-m" in words[index : index + 2]:  # the word is probably Python, as in `$PYTHON -m MODULE`
                return SlurmArguments(options, index - 1)
            continue

        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            takes_next = not equals and not _SWITCHES.fullmatch(name)
        else:
            letter = word[1:2]
            name = _LONG_NAMES.get(letter, word)
            value = word[2:].removeprefix("=")
            takes_next = not value and letter in _LONG_NAMES
        if takes_next and has_next and not words[index].startswith("-"):
            value = words[index]
            index += 1

        name = _ABBREVIATIONS.get(name, name)
        if value or "=" in word:
            options.append((name, value))
        else:
            options.append((name, True))
    return SlurmArguments(options, index)


def read_directives(comments: dict[int, str], first_command: int, file: str) -> tuple[Settings, list[Finding]]:
    """Read a script's #SBATCH lines as sbatch does.

    Args:
        comments: The comments that begin a line, by line number.
        first_command: The line of the script's first command, where sbatch stops reading.
        file: The script's path.

    Returns:
        The options by their long names, and the faults in those lines.
    """
    directives = Settings()
    findings = []
    for line, comment in comments.items():
        if not re.match(r"#SBATCH\s", comment):
            continue
        if line > first_command:
            message = f"sbatch ignores #SBATCH lines after the first command, which is on line {first_command}."
            findings.append(Finding("setting-ignored", message, "move them up.", "warning", file=file, line=line))
            break
        text = comment[:_LONGEST_DIRECTIVE].removeprefix("#SBATCH")
        if "'" not in comment:
            text = re.sub(r"\s#.*", "", text)  # a trailing comment
        for name, value in parse_slurm_arguments(_split(text)).options:
            directives[name] = Setting(f"#SBATCH --{name}", value, file, line)
            findings += _unexpanded_variable(name, directives[name], text)
    return directives, findings


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:  # a quote is left open
        return text.split()


def _unexpanded_variable(name: str, at: Setting, line_text: str) -> Iterator[Finding]:
    variable = re.search(r"\$[\w{(]\S{0,40}|`.*`", str(at.value))
    is_meant_literally = f"'{at.value}'" in line_text
    if variable and not is_meant_literally:
        message = f"#SBATCH lines expand nothing: sbatch takes {variable[0]:.60} as it stands."
        fix = f"write the value out, or pass it when you submit: sbatch --{name}=... (%j and %x work in paths)."
        severity: Severity = "warning" if name in _HARMLESS_AS_TEXT else "error"
        yield at.finding("sbatch-variable", message, fix, severity)


def task_count(options: Settings, nodes: int | None) -> TaskCount:
    """The tasks on each node that --ntasks or --ntasks-per-node asks for. Slurm's default is one."""
    total = options["ntasks"]
    per_node = options["ntasks-per-node"]
    if total.count and nodes:
        return TaskCount(math.ceil(total.count / nodes), total)
    if per_node:
        return TaskCount(per_node.count, per_node)
    if total:
        return TaskCount(None, total)
    return TaskCount(1, Setting())


def step_of(directives: Settings, srun_options: Settings) -> SrunStep:
    """What an srun with these options starts, inside the allocation that the #SBATCH lines ask for."""
    if UNKNOWN in srun_options:
        return SrunStep(
            nodes=None, tasks_per_node=None, tasks_at=Setting(), whole_allocation=False, options=srun_options
        )

    own_nodes = srun_options["nodes"]
    own_tasks = srun_options["ntasks"]
    nodes = (own_nodes or directives["nodes"]).count
    if own_tasks and not own_nodes:  # it uses no more nodes than it has tasks
        nodes = min(nodes, own_tasks.count) if nodes and own_tasks.count else None

    sets_own_tasks = own_tasks or srun_options["ntasks-per-node"]
    tasks = task_count(srun_options if sets_own_tasks else directives, nodes)
    whole_allocation = not (own_nodes or own_tasks or srun_options["nodelist"])
    return SrunStep(nodes, tasks.per_node, tasks.at, whole_allocation, srun_options)


def gpus_per_node(directives: Settings) -> int | None:
    """The GPUs on each node that the #SBATCH lines ask for, in any of Slurm's four ways."""
    per_node = _count_in(directives["gpus-per-node"], _TYPED_COUNT)
    if per_node:
        return per_node
    in_gres = _count_in(directives["gres"], r"gpu(?::[\w.-]+)??:(\d{1,6})(?:,|$)")
    if in_gres:
        return in_gres

    nodes = directives["nodes"].count
    total = _count_in(directives["gpus"], _TYPED_COUNT)
    if total and nodes and total >= nodes:
        return total // nodes
    per_task = _count_in(directives["gpus-per-task"], _TYPED_COUNT)
    tasks = task_count(directives, nodes).per_node
    if per_task and tasks:
        return per_task * tasks
    return None


def _count_in(option: Setting, pattern: str) -> int | None:
    match = re.search(pattern, option.text or "")
    return int(match[1]) if match else None
