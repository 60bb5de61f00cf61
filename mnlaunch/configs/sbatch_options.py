"""The job's `slurm` section: sbatch options laid over mnlaunch's own, set-up lines, and words for srun."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mnlaunch.compat.versions import missing_for_a_run
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.document import SWITCHES
from mnlaunch.job.procs import most
from mnlaunch.job.schema import Job

# sbatch options by their long names. True is a switch, and False turns off one of mnlaunch's own.
SbatchOptions = dict[str, str | bool]

WARNING_SECONDS = 300  # before the time limit, to finish a step and save a small checkpoint
STORAGE_BYTES_PER_S = 1e9  # assumed, for all nodes together
WHOLE_NODE: SbatchOptions = {"exclusive": True, "mem": "0"}  # `exclusive` alone gives every CPU, and the default memory
RESTARTABLE: SbatchOptions = {"open-mode": "append", "requeue": True, "signal": f"USR1@{WARNING_SECONDS}"}

SHORT_NAMES = {
    "A": "account",
    "C": "constraint",
    "D": "chdir",
    "G": "gpus",
    "J": "job-name",
    "M": "clusters",
    "N": "nodes",
    "c": "cpus-per-task",
    "d": "dependency",
    "e": "error",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}
_LONGEST_WARNING = 65535  # in seconds, that sbatch takes
_TAKE_NO_VALUE = {"exclusive", "requeue", "no-requeue", "hold", "contiguous", "oversubscribe", "overcommit", "no-kill"}
_MEMORY_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
# Options that a job cannot have: the reason, and the fix.
_REFUSED = {
    "gpus-per-task": ("Slurm would bind GPUs to tasks", "use gpus-per-node, or set cluster.procs_per_node."),
    "array": (
        "every task would train the same job into one output_dir",
        "submit once for each run, with `--set train.output_dir=...`. A job requeues itself at its time limit.",
    ),
    "wrap": ("the script would be replaced", "put shell lines under slurm.setup."),
    "wait": ("`mnlaunch submit` would not return", "use `mnlaunch submit --follow`."),
    "test-only": ("nothing would be submitted", "use `mnlaunch submit --dry-run`."),
    "quiet": ("sbatch would not print the job's id", "remove it."),
}


class RequestedSize(NamedTuple):
    """The nodes, and the GPUs on each, that the `slurm` section asks for. Each is None where it does not say."""

    nodes: int | None
    gpus: int | None


class _SlurmEntry(NamedTuple):
    """One entry of the `slurm` section, with its key as it was typed."""

    key: str
    value: object


def _long_name(key: str) -> str:
    """sbatch's name for an option that may be typed as `-p`, `--mail-type` or `mail_type`."""
    name = key.strip().lstrip("-")
    return SHORT_NAMES.get(name, name).lower().replace("_", "-")


def _entries(job: Job) -> dict[str, _SlurmEntry]:
    """The `slurm` section by long names, without its nulls."""
    entries: dict[str, _SlurmEntry] = {}
    for key, value in job.slurm.items():
        name = _long_name(key)
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise _invalid(job, key, "is not an sbatch option's long name", "write it like `partition: gpu`.")
        if name in entries:
            raise _invalid(job, key, "is set twice", "keep one.", "duplicate-key")
        if value is not None:
            entries[name] = _SlurmEntry(key, value)
    return entries


def _invalid(job: Job, key: str, problem: str, fix: str, code: str = "invalid-value") -> UsageError:
    return UsageError(job.finding(code, ("slurm", key), f"slurm.{key[:80]} {problem}.", fix))


def _texts(job: Job, key: str, value: object) -> list[str]:
    """A value, or each item of a list, as text."""
    items = value if isinstance(value, list) else [value]
    texts = []
    for item in items:
        if not isinstance(item, str | int | float):
            fix = "quote any value that holds `: ` or braces."
            raise _invalid(job, key, "should be text or a list of texts", fix)
        texts.append(str(item).lower() if isinstance(item, bool) else str(item))
    return texts


def setup_lines(job: Job) -> list[str]:
    """The lines of shell in `slurm.setup`."""
    entry = _entries(job).get("setup")
    if not entry:
        return []
    lines = []
    for text in _texts(job, entry.key, entry.value):
        lines += re.split(r"\r\n?|\n", text.strip())
    return lines


def srun_words(job: Job) -> list[str]:
    """What `slurm.srun` puts between srun's own options and `mnlaunch`: more options, or a command like `apptainer`."""
    entry = _entries(job).get("srun")
    if not entry:
        return []
    if isinstance(entry.value, dict):
        flags = []
        for name, value in entry.value.items():
            if value is True:
                flags.append(f"--{_long_name(name)}")
            elif value not in (None, False):
                flags.append(f"--{_long_name(name)}={','.join(_texts(job, entry.key, value))}")
        return flags
    if not isinstance(entry.value, str):
        return _texts(job, entry.key, entry.value)
    try:
        return shlex.split(entry.value)
    except ValueError:
        raise _invalid(job, entry.key, "has a quote that is not closed", "write it as a list of words.") from None


def given_options(job: Job) -> SbatchOptions:
    """The sbatch options that the job itself sets. Raises UsageError for one that it cannot have."""
    options: SbatchOptions = {}
    for name, (key, value) in _entries(job).items():
        if name in ("setup", "srun"):
            continue
        text = ",".join(_texts(job, key, value)).strip("\n")
        if re.search(r"[\x00-\x1f\x7f]", text):
            raise _invalid(job, key, "holds a line break or a control character", "write it on one line.")
        options[name] = text
        if isinstance(value, bool) or name in _TAKE_NO_VALUE:
            options[name] = SWITCHES.get(text.lower(), text)
        if name in _REFUSED and options[name]:
            reason, fix = _REFUSED[name]
            raise _invalid(job, key, f"cannot be used: {reason}", fix, "contradiction")
    return options


def _has_any(options: SbatchOptions, *names: str) -> bool:
    return any(name in options for name in names)


def requested_size(job: Job) -> RequestedSize:
    """The size that the `slurm` section asks for. A job on CPUs uses no GPUs, whatever it asks for."""
    given = given_options(job)
    nodes = _number_in(given, "nodes", r"\A([1-9][0-9]{0,3})\Z")
    if job.cluster.device == "cpu":
        return RequestedSize(nodes, None)
    per_node = _number_in(given, "gpus-per-node", r"\A(?:[^:,]+:)?([1-9][0-9]?)\Z")  # 8, or a100:8
    in_gres = _number_in(given, "gres", r"(?:^|,)gpu:(?:[^:,]+:)?([1-9][0-9]?)(?:,|$)")
    return RequestedSize(nodes, per_node or in_gres)


def _number_in(options: SbatchOptions, name: str, pattern: str) -> int | None:
    match = re.search(pattern, str(options.get(name, "")))
    return int(match[1]) if match else None


def requested_memory(job: Job) -> int | None:
    """The bytes on each node that `slurm.mem` asks for. None if it is unset, or is 0, which means all of them."""
    text = str(given_options(job).get("mem", "")).upper()
    size = re.fullmatch(r"(?P<number>[0-9]{1,12})(?P<unit>[KMGT]?)B?", text)
    if not size or int(size["number"]) == 0:
        return None
    return int(size["number"]) * _MEMORY_UNITS[size["unit"] or "M"]


def sbatch_options(job: Job, nodes: int, folder: Path, checkpoint_bytes: float = 0) -> SbatchOptions:
    """The options for a job's #SBATCH lines: mnlaunch's own, with the job's laid over them.

    Args:
        job: The job.
        nodes: The nodes that train. The job's spare nodes are added.
        folder: Where the job is submitted from. The logs' paths are relative to it.
        checkpoint_bytes: The size of a checkpoint, or 0 if unknown. A larger one gets an earlier signal.

    Raises:
        UsageError: The `slurm` section is invalid, or contradicts the rest of the job.
    """
    if job.cluster.has_unequal_nodes:
        raise UsageError(_unequal_nodes(job))
    given = given_options(job)
    allocated = nodes + job.supervise.spare_nodes
    _require_agreement(job, given, allocated)

    options = _resource_options(job, given, allocated)
    options["output"] = default_log(job)
    options |= RESTARTABLE
    options["signal"] = f"USR1@{_warning_seconds(given, checkpoint_bytes)}"
    if job.supervise.survives_a_node:
        options["no-kill"] = True
    options |= given
    if given.get("requeue") is False or given.get("no-requeue"):  # some clusters requeue by default
        options |= {"requeue": False, "no-requeue": True}

    working_folder = folder / str(options.get("chdir", ""))
    for name in ("output", "error"):
        pattern = options.get(name)
        if isinstance(pattern, str):
            options[name] = _log_pattern(job, working_folder, pattern)
    return {name: value for name, value in options.items() if value is not False}


def job_name(job: Job) -> str:
    """Slurm's name for the job, unless the `slurm` section gives another."""
    return " ".join(job.name.split())


def default_log(job: Job) -> str:
    """The pattern of the job's log, unless the `slurm` section gives another."""
    return re.sub(r"[^\w.-]+", "-", job.name)[:100] + "-%j.log"


def _unequal_nodes(job: Job) -> Finding:
    key = "cluster.hosts" if job.cluster.hosts else "cluster.procs_per_node"
    message = "The job gives its nodes different numbers of ranks, but Slurm chooses the nodes and their order."
    fix = (
        "state no ranks or slots, and each node uses the GPUs that Slurm gives it. "
        "Or set cluster.procs_per_node to one number."
    )
    return job.finding("nodes-unequal", key, message, fix)


def _resource_options(job: Job, given: SbatchOptions, nodes: int) -> SbatchOptions:
    """The name and size of the allocation, and the GPUs, CPUs and memory that the job does not ask for itself."""
    options: SbatchOptions = {"job-name": job_name(job), "nodes": str(nodes), "ntasks-per-node": "1"}
    procs = job.cluster.procs_per_node
    if procs and job.cluster.device != "cpu" and not _asks_for_gpus(given):
        options["gpus-per-node"] = str(procs)
    if not _has_any(given, "cpus-per-task", "cpus-per-gpu", "oversubscribe"):
        options["exclusive"] = True  # Slurm's default is one CPU, for all of a node's ranks
    is_exclusive = (options | given).get("exclusive") is True
    if is_exclusive and not _has_any(given, "mem-per-cpu", "mem-per-gpu"):
        options |= WHOLE_NODE
    return options


def _warning_seconds(given: SbatchOptions, checkpoint_bytes: float) -> int:
    """How long before the time limit Slurm is to signal: time for a step and a save, but at most half of the limit."""
    limit = _seconds(str(given.get("time", ""))) or 2 * _LONGEST_WARNING
    for_a_step = min(WARNING_SECONDS, limit // 4)
    save_minutes = int(checkpoint_bytes / STORAGE_BYTES_PER_S / 60)
    return min(for_a_step + 60 * save_minutes, limit // 2, _LONGEST_WARNING)


def _log_pattern(job: Job, folder: Path, pattern: str) -> str:
    """A log's file name pattern as an absolute one. Slurm would otherwise expand a % in the folder's name."""
    path = str(Path(str(folder).replace("%", "%%"), pattern))
    if re.search("[\\\\\x00-\x1f\ud800-\udfff]", path):
        problem = f"would be {path!r:.200}, and Slurm cannot name a log with a backslash or a control character"
        raise _invalid(job, "output", problem, "set slurm.output to a plainer absolute path.")
    return path


def _asks_for_gpus(given: SbatchOptions) -> bool:
    return _has_any(given, "gpus", "gpus-per-node", "gpus-per-socket") or "gpu" in str(given.get("gres", ""))


def _require_agreement(job: Job, given: SbatchOptions, nodes: int) -> None:
    """Refuse tasks, nodes or GPUs in the `slurm` section that contradict the `cluster` section."""
    entries = _entries(job)
    task_counts = {"ntasks-per-node": 1, "tasks-per-node": 1, "ntasks": nodes}
    for name, count in task_counts.items():
        if name in given and given[name] != str(count):
            problem = f"is {given[name]!r:.40}, but mnlaunch runs one task on each node, which starts the ranks"
            fix = "remove it, and set cluster.procs_per_node."
            raise _invalid(job, entries[name].key, problem, fix, "contradiction")
    if job.cluster.nodes and "nodes" in given and given["nodes"] != str(nodes):
        problem = f"is {given['nodes']!r:.40}, but {job.nodes_text}"
        raise _invalid(job, entries["nodes"].key, problem, "keep one.", "contradiction")
    gpus = requested_size(job).gpus
    procs = job.cluster.procs_per_node
    if gpus and procs and gpus < most(procs):
        entry = entries.get("gpus-per-node") or entries["gres"]
        problem = f"asks for {gpus} of each node's GPUs, but cluster.procs_per_node is {procs}"
        raise _invalid(job, entry.key, problem, f"ask for {procs}.", "contradiction")


def _seconds(limit: str) -> int | None:
    """A Slurm time limit in seconds: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. None for any other text."""
    if not re.fullmatch(r"([0-9]{1,6}-)?[0-9]{1,9}(:[0-9]{1,9}){0,2}", limit):
        return None
    days, _, clock = limit.rpartition("-")
    parts = clock.split(":")
    starts_with_hours = days or len(parts) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    seconds = int(days or 0) * 86400
    for part, unit in zip(parts, units, strict=False):
        seconds += int(part) * unit
    return seconds


def request_findings(job: Job, checkpoint_bytes: float = 0) -> list[Finding]:
    """Warnings about requests that Slurm accepts, and that are better questioned before the wait in the queue."""
    findings = list(_allocation_warnings(job, checkpoint_bytes))
    if not setup_lines(job) and not srun_words(job):  # the nodes then use the Python that submits
        fix = "activate the environment that trains under slurm.setup, or submit from it."
        for missing in missing_for_a_run(built_in=not job.script):
            findings.append(job.finding(missing.code, "slurm", missing.message, fix, "warning"))
    return findings


def _allocation_warnings(job: Job, checkpoint_bytes: float) -> Iterator[Finding]:
    given = given_options(job)
    cluster = job.cluster
    if cluster.device != "cpu" and not cluster.procs_per_node and not _asks_for_gpus(given):
        message = "The job asks Slurm for no GPUs. Some clusters give a whole node's GPUs anyway; others give none."
        fix = "set cluster.procs_per_node, or cluster.device to cpu."
        yield job.finding("allocation-mismatch", "cluster", message, fix, "warning")
    if cluster.master_addr and "nodelist" not in given:
        message = f"cluster.master_addr is {cluster.master_addr}, but Slurm chooses which machine is node 0."
        yield job.finding("allocation-mismatch", "cluster.master_addr", message, "remove it.", "warning")

    save_seconds = checkpoint_bytes / STORAGE_BYTES_PER_S
    warning_seconds = _warning_seconds(given, checkpoint_bytes)
    if save_seconds > warning_seconds and "signal" not in given:
        message = (
            f"A checkpoint of {checkpoint_bytes / 1e9:.0f} GB takes {save_seconds:.0f} s at 1 GB/s, "
            f"and the time limit leaves {warning_seconds} s for it."
        )
        fix = f"raise slurm.time. If your storage is faster, set slurm.signal to USR1@{warning_seconds} or less."
        yield job.finding("allocation-mismatch", "slurm", message, fix, "warning")
    if "container-image" in given:
        message = "slurm.container-image runs the batch script itself in the container, which rarely has srun."
        fix = "move the container options under slurm.srun."
        yield job.finding("allocation-mismatch", "slurm", message, fix, "warning")
