"""Checks across a job's keys: those that contradict each other, and text that must not travel with a job."""

import re
from collections import defaultdict
from collections.abc import Iterator

from mnlaunch.findings import Finding, ok
from mnlaunch.job import overlay, train
from mnlaunch.job.document import KeyPath, dotted
from mnlaunch.job.engines import engine_findings
from mnlaunch.job.layout import Layout, arithmetic_findings, micro_findings
from mnlaunch.job.schema import LOWEST_STAGE, Job
from mnlaunch.job.secrets import holds_secret, is_secret, is_secret_name, secret_variables

# The keys that the layout's arithmetic reads.
_SIZE_KEYS = {"cluster", "parallel", "batch", "cluster.nodes", "cluster.procs_per_node", "parallel.tp", "batch.micro"}
# The keys that decide options under `train` and `deepspeed`.
_DECIDING_KEYS = {
    "precision",
    "batch",
    "batch.micro",
    "parallel",
    "parallel.tp",
    "parallel.zero_stage",
    "parallel.offload",
}
_SLURM_SETUP = ("slurm", "setup")
_UNPASSABLE = re.compile("[\0\ud800-\udfff]")  # no command line can carry these
_NAME_PATTERNS = {"env": r"[A-Za-z_]\w*", "train": r"[A-Za-z_][\w.-]*"}
# The variables that the launcher sets for each rank, each with its fix.
_LAUNCHER_VARIABLES = {
    "WORLD_SIZE": "remove it, and set cluster.nodes and cluster.procs_per_node.",
    "MASTER_ADDR": "remove it, and set cluster.master_addr.",
    "MASTER_PORT": "remove it, and set cluster.master_port.",
    "RANK": "remove it.",
    "LOCAL_RANK": "remove it.",
}


def conflicts(job: Job, rejected: set[str], divides: bool = True) -> list[Finding]:
    """Findings for keys that are valid alone and not together.

    Args:
        job: The job, with each invalid key at its default.
        rejected: The dotted names of those keys. A check that reads one is skipped, since a default proves nothing.
        divides: Whether the layout and the batch must divide the cluster.
    """
    findings = []
    layout = None
    nodes = job.cluster.nodes
    procs_per_node = job.cluster.procs_per_node
    sizes_are_valid = rejected.isdisjoint(_SIZE_KEYS)
    if nodes and procs_per_node and sizes_are_valid and divides:
        findings += arithmetic_findings(job, nodes, procs_per_node)
        if ok(findings) and "batch.global" not in rejected:
            layout = Layout.of(job, nodes, procs_per_node)
    else:
        findings += micro_findings(job)

    if rejected.isdisjoint(_DECIDING_KEYS):
        findings += train.contradictions(job, layout)
        if job.parallel.engine == "deepspeed":
            findings += overlay.contradictions(job, layout)
    if "parallel.engine" not in rejected:
        findings += engine_findings(job)
    if sizes_are_valid:
        findings += _spare_findings(job)
    findings += _offload_findings(job)
    if "parallel.tp" not in rejected:
        findings += _sequence_parallel_findings(job)
    if "script" not in rejected:
        findings += _script_key_findings(job)
    findings += _launcher_variable_findings(job)
    return findings


def _offload_findings(job: Job) -> Iterator[Finding]:
    parallel = job.parallel
    needed = LOWEST_STAGE[parallel.offload]
    if parallel.zero_stage < needed:
        stages = f"{needed} or more" if needed < 3 else "3"
        message = f"parallel.offload is {parallel.offload}, which ZeRO stage {parallel.zero_stage} cannot do."
        fix = f"set parallel.zero_stage to {stages}, or offload less."
        yield job.finding("contradiction", "parallel.offload", message, fix)


def _sequence_parallel_findings(job: Job) -> Iterator[Finding]:
    if job.parallel.sequence_parallel and job.parallel.tp == 1:
        message = "Sequence parallelism splits activations across a TP group, but parallel.tp is 1."
        fix = "set parallel.tp to 2 or more, or sequence_parallel to false."
        yield job.finding("contradiction", "parallel.sequence_parallel", message, fix)


def _script_key_findings(job: Job) -> Iterator[Finding]:
    if job.script:
        return
    if job.script_args:
        key = "script_args"
    elif not job.trainer_flags:
        key = "trainer_flags"
    else:
        return
    message = f"{key} is for a script of your own, and `script` is not set."
    yield job.finding("contradiction", key, message, "set `script`, or remove it.")


def _launcher_variable_findings(job: Job) -> Iterator[Finding]:
    for name, fix in _LAUNCHER_VARIABLES.items():
        if name in job.env:
            message = f"env.{name} would have no effect: the launcher sets it for each rank."
            yield job.finding("contradiction", ("env", name), message, fix)


def _spare_findings(job: Job) -> Iterator[Finding]:
    """What keeps the job from going on without one of its nodes, if it asks to."""
    supervise = job.supervise
    if not supervise.survives_a_node:
        return
    nodes = job.cluster.nodes or 0
    min_nodes = supervise.min_nodes or nodes
    key = "supervise.spare_nodes" if supervise.spare_nodes else "supervise.min_nodes"
    if job.for_kubernetes:
        message = f"{key} is not for Kubernetes, which replaces a lost pod itself."
        yield job.finding("contradiction", key, message, "remove it.")
    elif job.cluster.has_unequal_nodes:
        yield unequal_spares(job)
    elif nodes < 2:
        message = f"{key} needs cluster.nodes, the number that train."
        yield job.finding("contradiction", key, message, "set that to 2 or more.")
    elif min_nodes > nodes:
        message = f"supervise.min_nodes ({min_nodes}) is more than cluster.nodes ({nodes})."
        yield job.finding("contradiction", "supervise.min_nodes", message, "lower it.")
    elif min_nodes < nodes and not job.trainer_flags:
        message = (
            "supervise.min_nodes would shrink the global batch: "
            "with trainer_flags false, the script is not told to accumulate."
        )
        yield job.finding("contradiction", "supervise.min_nodes", message, "remove it. Spare nodes keep the batch.")


def unequal_spares(job: Job) -> Finding:
    """The error for unequal nodes in a job that has spare nodes or may shrink."""
    key = "supervise.spare_nodes" if job.supervise.spare_nodes else "supervise.min_nodes"
    message = f"{key} needs equal nodes, so that any can take another's place."
    fix = "remove it and use supervise.max_restarts, or set cluster.procs_per_node to one number."
    return job.finding("contradiction", key, message, fix)


def text_findings(job: Job) -> list[Finding]:
    """Findings for secrets, for variables that nothing will expand, and for text that no command line can carry."""
    leaves = dict(overlay.leaves(job.model_dump()))
    findings = []
    for path in _secret_paths(leaves):
        message = f"{dotted(path)} holds a secret, and the job is copied into generated files and reports."
        findings.append(job.finding("secret-in-job", path, message, _secret_fix(job, path)))

    for path, value in leaves.items():
        if _is_unexpanded_secret(job, path, value):
            message = f"{dotted(path)} would be the text {value:.80} itself: a job file expands no variables."
            fix = "remove it, and export the variable in your shell: the ranks inherit it."
            findings.append(job.finding("invalid-value", path, message, fix))
        elif _UNPASSABLE.search(f"{dotted(path)}{value}"):
            message = f"{dotted(path)} holds a character that no command line can carry."
            findings.append(job.finding("invalid-value", path, message, "remove the character."))

    for section, pattern in _NAME_PATTERNS.items():
        for name in getattr(job, section):
            if not re.fullmatch(pattern, name, re.ASCII):
                message = f"{name!r:.80} cannot be a name under `{section}`."
                findings.append(job.finding("invalid-value", (section, name), message, "use letters, digits and _."))
    return findings


def _secret_fix(job: Job, path: KeyPath) -> str:
    if path[:2] == _SLURM_SETUP:
        return 'write "$NAME" or "$(cat FILE)" in its place, and export NAME in the shell that submits the job.'
    if path[0] == "kubernetes" or (job.for_kubernetes and path[0] != "slurm"):
        return "put it in a Secret, and refer to that under kubernetes.secrets, as in `HF_TOKEN: SECRET/KEY`."
    return "remove it, and export the secret in your shell (HF_TOKEN, WANDB_API_KEY, ...): the ranks inherit it."


def _is_unexpanded_secret(job: Job, path: KeyPath, value: object) -> bool:
    """Whether a secret's key holds `$NAME` or `<placeholder>`, which the ranks would get as it stands."""
    is_literal = path[0] == "env" or (path[0] == "train" and not job.script)  # a script may expand it itself
    return is_literal and str(value).startswith(("$", "<")) and is_secret_name(str(path[-1]))


def _secret_paths(leaves: dict[KeyPath, object]) -> Iterator[KeyPath]:
    """The keys, and the lists, that hold a secret."""
    setup_lines = [str(value) for path, value in leaves.items() if path[:2] == _SLURM_SETUP]
    passed_as_secrets = secret_variables("\n".join(setup_lines))
    lists: dict[KeyPath, list[str]] = defaultdict(list)
    for path, value in leaves.items():
        keys = [key for key in path if isinstance(key, str)]
        name = ".".join(keys[-2:])
        if path[0] == "env" and path[-1] in passed_as_secrets:
            name = "secret"
        elif path[0] == "kubernetes":
            name = _kubernetes_variable(leaves, path)
        text = str(value) if type(value) in (str, int) else ""
        if is_secret(name, text) or holds_secret(text) or holds_secret(keys[-1]):
            yield path
        elif isinstance(path[-1], int):
            lists[path[:-1]].append(text)

    # A list may be the words of one command, or the lines of one script.
    for path, items in lists.items():
        separator = "\n" if path == _SLURM_SETUP else " "
        if holds_secret(separator.join(items)):
            yield path


def _kubernetes_variable(leaves: dict[KeyPath, object], path: KeyPath) -> str:
    """The name of the variable whose `value` this is. Empty for other fields, which only refer to secrets."""
    if path[-1] != "value":
        return ""
    return str(leaves.get((*path[:-1], "name"), ""))
