"""Will the nodes find each other, and form the world that was meant?"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from mnlaunch.check.environment_rules import variable_findings
from mnlaunch.check.script import Script
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.shell_values import BATCH_RANK, UNKNOWN
from mnlaunch.findings import Finding, Severity

_MPI_RUNNERS = ("openmpi", "mpich", "mvapich", "impi")
_IN_TASK = "srun bash -c '... {}=$SLURM_NODEID ...', in single quotes or with the $ escaped."


def cluster_findings(setup: LaunchSetup) -> Iterator[Finding]:
    for rule in (_multinode_launcher, _runner_flags, _node_rank, _launchers_per_node):
        yield from rule(setup)


def size_finding(setup: LaunchSetup) -> Finding | None:
    """The first fault in the numbers of machines and processes. The others usually follow from it."""
    return next(chain(_step_size(setup), _node_count(setup), _processes(setup), _hostfile_size(setup)), None)


def if_several(setup: LaunchSetup) -> Severity | None:
    """How bad a fault is that shows only on several machines: it is a warning where their number is unknown."""
    if setup.machines is not None:
        return "error" if setup.machines > 1 else None
    if not (setup.launch and setup.launch.flags["num_machines"]):
        return None
    step = setup.launch.step
    return "error" if step and (step.nodes or 0) > 1 else "warning"


def passed_at_launch(setup: LaunchSetup, flag: str) -> bool:
    """A config that is checked alone can say so in a comment."""
    text = setup.accelerate.text if setup.accelerate and not setup.launch else ""
    return any(f"--{flag}" in line for line in text.split("\n") if "#" in line)


def _multinode_launcher(setup: LaunchSetup) -> Iterator[Finding]:
    launcher, hostfile = setup.flags["deepspeed_multinode_launcher"], setup.flags["deepspeed_hostfile"]
    severity = if_several(setup)
    if not (setup.uses_deepspeed and severity) or launcher.value in ("standard", UNKNOWN):
        return
    at = launcher or setup.flags["deepspeed_config"] or setup.flags["use_deepspeed"] or setup.flags["distributed_type"]
    state = f"is {launcher.text}" if launcher else "is not set, so accelerate falls back to pdsh"
    fix = "set `deepspeed_multinode_launcher: standard` under deepspeed_config, and start accelerate on every node."
    leak = "appends your whole environment, tokens included, to ./.deepspeed_env."
    if launcher.value in _MPI_RUNNERS:
        message = f"DeepSpeed's {launcher.text} runner refuses the --num_gpus or --include that accelerate passes it."
        yield at.finding("multinode-launcher", message, fix, severity)
    elif hostfile:
        yield at.finding("multinode-launcher", f"deepspeed_multinode_launcher {state}. It {leak}", fix, "warning")
    elif not passed_at_launch(setup, "deepspeed_multinode_launcher") and (launcher.text or not launcher):
        message = f"deepspeed_multinode_launcher {state}. With no hostfile, each node trains alone and exits 0; "
        yield at.finding("multinode-launcher", f"{message}accelerate also {leak}", fix, severity)


def _runner_flags(setup: LaunchSetup) -> Iterator[Finding]:
    if not setup.launch or setup.tool != "deepspeed":
        return
    flags = setup.launch.flags
    counts, filters = flags["nproc_per_node"] or flags["num_machines"], flags["include"] or flags["exclude"]
    limit, runner = counts or filters, (flags["launcher"].text or "").lower()
    if counts.count and filters.text:
        message = f"deepspeed refuses {counts.name} together with {filters.name}."
        yield counts.finding("contradiction", message, f"remove {counts.name}.")
    elif runner in _MPI_RUNNERS and limit and flags["deepspeed_hostfile"] and setup.machines != 1:
        message = f"DeepSpeed's {runner} runner refuses {limit.name}."
        fix = "remove it, and list the hosts and slots that you want in the hostfile."
        yield limit.finding("multinode-launcher", message, fix, "error" if setup.machines else "warning")


def _hostfile_size(setup: LaunchSetup) -> Iterator[Finding]:
    at, listed = setup.flags["num_machines"], len(setup.hostfile)
    if listed and at.count and at.count > listed:
        message = f"{at.name} is {at.count}, but the hostfile lists {listed}, and only those are started."
        yield at.finding("world-size-mismatch", message, "list every machine in the hostfile.")


def _processes(setup: LaunchSetup) -> Iterator[Finding]:
    at, machines, gpus = setup.flags["num_processes"], setup.machines, setup.gpus
    processes = at.count
    if setup.tool == "accelerate" and processes and machines and machines > 1:
        start = f"num_processes ({processes}) is the total over all {machines} machines"
        if processes % machines:
            lower = processes // machines * machines
            total = machines * gpus if gpus else f"{lower or machines} or {(lower or machines) + machines}"
            message = f"{start}, and they do not divide it: accelerate rounds down to {lower}."
            yield at.finding("world-size-mismatch", message, f"use {total}.")
            return
        if processes == gpus:
            message = f"{start}, so each starts {processes // machines} and leaves the rest of its {gpus} GPUs idle."
            yield at.finding("world-size-mismatch", message, f"use {machines} x {gpus} = {machines * gpus}.")
    visible = setup.visible_gpus
    ids = (visible.text or "").replace(" ", "").split(",")
    if len(set(ids)) < len(ids):
        yield visible.finding("gpu-unavailable", f"{visible.name} names a GPU twice.", "name each once.")
    exclusive = not visible and setup.script and setup.script.directives["exclusive"]
    if gpus and setup.per_node and setup.per_node > gpus and setup.tool != "python" and not exclusive:
        nodes = setup.script.directives["nodes"] if setup.script else None
        if setup.machines == 1 and nodes is not None and nodes.count != 1 and (nodes or not visible):
            return  # the number of machines is what is wrong, or unknown
        message = f"Each node would start {setup.per_node} processes, and has {gpus} GPUs."
        at = at or setup.flags["nproc_per_node"]
        yield at.finding("gpu-unavailable", message, "start one process for each GPU, or ask for more GPUs.")


def _step_size(setup: LaunchSetup) -> Iterator[Finding]:
    step = setup.launch.step if setup.launch else None
    allocated = setup.script.directives["nodes"].count if setup.script else None
    if setup.launch and step and step.nodes and allocated and step.nodes > allocated:
        message = f"srun asks for {step.nodes} nodes, but the job has {allocated}, so Slurm refuses the step."
        yield setup.launch.at.finding("world-size-mismatch", message, "remove srun's --nodes, or ask for more nodes.")


def _node_count(setup: LaunchSetup) -> Iterator[Finding]:
    step, machines = setup.launch.step if setup.launch else None, setup.machines
    if not (setup.launch and step and step.nodes and machines) or setup.tool not in ("accelerate", "torchrun"):
        return
    tasks = step.nodes * (step.tasks_per_node or 1)
    if machines not in (step.nodes, tasks) and (step.nodes > 1 or step.whole_allocation):
        at = setup.flags["num_machines"] or setup.launch.at
        effect = "they never form one job" if machines == 1 else "they wait for each other until the time-out"
        message = f"srun starts {setup.tool} on {step.nodes} node(s), but the launcher expects {machines}: {effect}."
        flag = "--num_machines" if setup.tool == "accelerate" else "--nnodes"
        yield at.finding("world-size-mismatch", message, f"pass {flag}=$SLURM_NNODES.")


def _node_rank(setup: LaunchSetup) -> Iterator[Finding]:
    at, launch = setup.flags["machine_rank"], setup.launch
    if at.count is not None and setup.machines and at.count >= setup.machines:
        message = (
            f"{at.name} is {at.count}, but with {setup.machines} machine(s) the ranks end at {setup.machines - 1}."
        )
        yield at.finding("world-size-mismatch", message, "number the nodes from 0.", if_several(setup) or "warning")
    if not (launch and launch.step) or launch.step.nodes == 1 or launch.tool == "python":
        return
    if setup.flags["standalone"]:
        return  # it has its own finding
    severity = if_several(setup) or ("error" if launch.tool == "mnlaunch" and launch.step.nodes else None)
    if not severity or setup.flags["rdzv_backend"].value not in (None, "static"):
        return  # c10d assigns ranks itself
    flag = "--machine_rank" if launch.tool == "accelerate" else "--node_rank"
    fix = f"let each task expand it: {_IN_TASK.format(flag)}"
    if BATCH_RANK in str(at.value):
        message = f"The batch shell expands $SLURM_PROCID or $SLURM_NODEID for {at.name} once, before srun starts: "
        yield at.finding("rank-expanded-early", f"{message}every node gets 0, and the job hangs.", fix, severity)
    elif "$" in str(at.value):
        message = f"{at.name} gets the text {at.text or '$...'}: srun starts no shell that would expand it."
        yield at.finding("invalid-value", message, fix)
    elif (
        (at.count is not None or not at) and launch.tool in ("accelerate", "torchrun") and launch.step.whole_allocation
    ):
        message = f"Every node that srun starts has rank {at.count or 0}, so the job hangs."
        yield (launch.flags["machine_rank"] or launch.at).finding("duplicate-node-rank", message, fix, severity)


def _launchers_per_node(setup: LaunchSetup) -> Iterator[Finding]:
    launch = setup.launch
    if not (launch and launch.step) or launch.tool == "python":
        return
    step = launch.step
    tasks = step.tasks_per_node or 1
    # Treating each task as a machine of its own is unusual, and works.
    each_is_a_machine = setup.per_node == 1 or (step.nodes and setup.machines == step.nodes * tasks)
    if tasks > 1 and not each_is_a_machine:
        message = f"{step.tasks_at.name} makes srun start {launch.tool} {tasks} times on each node, "
        message += "and each of them starts a process for every GPU."
        yield step.tasks_at.finding("several-launchers", message, "use --ntasks-per-node=1.")
    elif setup.starts_nodes_itself and (step.nodes or 0) > 1 and setup.flags["deepspeed_hostfile"]:
        message = "srun starts the launcher on every node, and each then starts all the hostfile's nodes again."
        yield launch.at.finding("several-launchers", message, "drop srun, or drop the hostfile.")


def script_findings(script: Script, setups: list[LaunchSetup]) -> Iterator[Finding]:
    nodes = script.directives["nodes"]
    several = (nodes.count or 0) > 1
    counts = [nodes.count, *(1 if setup.shares_one_host else setup.machines for setup in setups)]
    machines = max((count for count in counts if count), default=None)
    for export in {export.name: export for export in script.exports}.values():
        for finding in variable_findings(export, machines):
            yield replace(finding, severity="warning") if export.name in script.conditional else finding
    if several and not script.reaches_other_nodes and not any(setup.starts_nodes_itself for setup in setups):
        launchers = [launch for launch in script.launches if launch.tool != "python"]
        message = f"The job asks for {nodes.count} nodes, but a batch script runs on the first alone, "
        message += "and nothing here starts the others."
        fix = "start the launcher with srun, as one task on each node."
        yield (launchers[0].at if launchers else nodes).finding(
            "srun-missing", message, fix, "error" if launchers else "warning"
        )
