"""Rules for how the nodes are started: does each get one launcher, with a rank of its own?"""

from collections.abc import Iterator
from dataclasses import replace

from mnlaunch.check.environment_rules import variable_findings
from mnlaunch.check.script import Script
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.shell_values import BATCH_RANK, UNKNOWN
from mnlaunch.check.slurm_options import SrunStep
from mnlaunch.findings import Finding, Severity

_MPI_RUNNERS = ("openmpi", "mpich", "mvapich", "impi")


def cluster_findings(setup: LaunchSetup) -> Iterator[Finding]:
    """Faults in how one launch starts its nodes and numbers them."""
    yield from _multinode_launcher(setup)
    yield from _deepspeed_runner_flags(setup)
    yield from _node_rank_range(setup)
    yield from _node_rank_under_srun(setup)
    yield from _launchers_per_node(setup)


def multinode_severity(setup: LaunchSetup) -> Severity | None:
    """The severity of a fault that shows only on several machines.

    Returns:
        "error" if there are several, "warning" if their number is set but unknown, and None if there is one.
    """
    if setup.machines is not None:
        return "error" if setup.machines > 1 else None
    if not (setup.launch and setup.launch.flags["num_machines"]):
        return None
    if setup.step and setup.step.spans_nodes:
        return "error"
    return "warning"


def passed_at_launch(setup: LaunchSetup, flag: str) -> bool:
    """Whether an accelerate config that is checked alone says, in a comment, that `--flag` is given at launch."""
    if setup.launch or not setup.accelerate:
        return False
    return any("#" in line and f"--{flag}" in line for line in setup.accelerate.text.split("\n"))


def _multinode_launcher(setup: LaunchSetup) -> Iterator[Finding]:
    """In DeepSpeed mode, accelerate hands several machines to DeepSpeed's runner unless it is told `standard`."""
    flags = setup.flags
    launcher = flags["deepspeed_multinode_launcher"]
    severity = multinode_severity(setup)
    if not setup.uses_deepspeed or not severity or launcher.value in ("standard", UNKNOWN):
        return

    at = launcher or flags["deepspeed_config"] or flags["use_deepspeed"] or flags["distributed_type"]
    state = f"is {launcher.text}" if launcher else "is not set, so accelerate falls back to pdsh"
    leak = "appends your whole environment, tokens included, to ./.deepspeed_env."
    fix = "set `deepspeed_multinode_launcher: standard` under deepspeed_config, and start accelerate on every node."
    is_unknown = launcher and not launcher.text
    if launcher.value in _MPI_RUNNERS:
        message = f"DeepSpeed's {launcher.text} runner refuses the --num_gpus or --include that accelerate passes it."
        yield at.finding("multinode-launcher", message, fix, severity)
    elif flags["deepspeed_hostfile"]:
        yield at.finding("multinode-launcher", f"deepspeed_multinode_launcher {state}. It {leak}", fix, "warning")
    elif not is_unknown and not passed_at_launch(setup, "deepspeed_multinode_launcher"):
        message = (
            f"deepspeed_multinode_launcher {state}. With no hostfile, each node trains alone and exits 0; "
            f"accelerate also {leak}"
        )
        yield at.finding("multinode-launcher", message, fix, severity)


def _deepspeed_runner_flags(setup: LaunchSetup) -> Iterator[Finding]:
    """Flags that the `deepspeed` command refuses together."""
    if not setup.launch or setup.tool != "deepspeed":
        return
    flags = setup.launch.flags
    size_flag = flags["nproc_per_node"] or flags["num_machines"]
    filter_flag = flags["include"] or flags["exclude"]
    if size_flag.count and filter_flag.text:
        message = f"deepspeed refuses {size_flag.name} together with {filter_flag.name}."
        yield size_flag.finding("contradiction", message, f"remove {size_flag.name}.")
        return

    at = size_flag or filter_flag
    runner = (flags["launcher"].text or "").lower()
    if at and runner in _MPI_RUNNERS and flags["deepspeed_hostfile"] and setup.machines != 1:
        message = f"DeepSpeed's {runner} runner refuses {at.name}."
        fix = "remove it, and list the hosts and slots that you want in the hostfile."
        yield at.finding("multinode-launcher", message, fix, "error" if setup.machines else "warning")


def _node_rank_range(setup: LaunchSetup) -> Iterator[Finding]:
    at = setup.flags["machine_rank"]
    machines = setup.machines
    if at.count is not None and machines and at.count >= machines:
        message = f"{at.name} is {at.count}, but with {machines} machine(s) the ranks end at {machines - 1}."
        severity = multinode_severity(setup) or "warning"
        yield at.finding("world-size-mismatch", message, "number the nodes from 0.", severity)


def _node_rank_under_srun(setup: LaunchSetup) -> Iterator[Finding]:
    """srun gives every node the same words, so the rank must be a variable that each task expands."""
    launch = setup.launch
    if not (launch and launch.step) or launch.step.nodes == 1 or launch.tool == "python":
        return
    if setup.flags["standalone"] or setup.starts_nodes_itself:  # those have their own findings
        return
    if setup.flags["rdzv_backend"].value not in (None, "static"):  # c10d assigns ranks itself
        return
    severity = multinode_severity(setup)
    if not severity and launch.tool == "mnlaunch" and launch.step.nodes:
        severity = "error"
    if not severity:
        return

    at = setup.flags["machine_rank"]
    flag = "--machine_rank" if launch.tool == "accelerate" else "--node_rank"
    fix = (
        f"let each task expand it: srun bash -c '... {flag}=$SLURM_NODEID ...', in single quotes or with the $ escaped."
    )
    is_constant = at.count is not None or not at
    # A config file that was not read may hold the rank, and all nodes get the same one.
    source = "machine_rank" if launch.flags["machine_rank"] or launch.opaque else "config_file"
    is_shared = is_constant or source in launch.shared_flags
    takes_rank = launch.tool in ("accelerate", "torchrun") or launch.flags["no_ssh"]
    if BATCH_RANK in str(at.value):
        message = (
            f"The batch shell expands $SLURM_PROCID or $SLURM_NODEID for {at.name} once, before srun starts: "
            "every node gets 0, and the job hangs."
        )
        yield at.finding("rank-expanded-early", message, fix, severity)
    elif "$" in str(at.value):
        message = f"{at.name} gets the text {at.text or '$...'}: srun starts no shell that would expand it."
        yield at.finding("invalid-value", message, fix)
    elif is_shared and takes_rank and _starts_all_machines(setup, launch.step) and not has_one_branch_a_node(setup):
        rank = f"rank {at.count or 0}" if is_constant else "the same rank, which no task works out for itself"
        message = f"Every node that srun starts has {rank}, so the job hangs."
        in_script = launch.flags["machine_rank"] or launch.at
        yield in_script.finding("duplicate-node-rank", message, fix, severity)


def _starts_all_machines(setup: LaunchSetup, step: SrunStep) -> bool:
    return step.whole_allocation or (step.nodes is not None and step.nodes == setup.machines)


def has_one_branch_a_node(setup: LaunchSetup) -> bool:
    """Whether the tasks choose between launches with different ranks, as in `if [ $SLURM_NODEID = 0 ]`."""
    if not (setup.script and setup.step):
        return False
    launches = [launch for launch in setup.script.launches if launch.step is setup.step and launch.tool == setup.tool]
    has_branches = len({launch.branch for launch in launches}) > 1
    return has_branches and len({str(launch.flags["machine_rank"].value or 0) for launch in launches}) > 1


def _launchers_per_node(setup: LaunchSetup) -> Iterator[Finding]:
    launch = setup.launch
    if not (launch and launch.step) or launch.tool == "python":
        return
    step = launch.step
    tasks = step.tasks_per_node or 1
    # Treating each task as a machine of its own is unusual, and works.
    each_task_is_a_machine = setup.per_node == 1 or (step.nodes and setup.machines == step.nodes * tasks)
    if tasks > 1 and not each_task_is_a_machine:
        message = (
            f"{step.tasks_at.name} makes srun start {launch.tool} {tasks} times on each node, "
            "and each of them starts a process for every GPU."
        )
        yield step.tasks_at.finding("several-launchers", message, "use --ntasks-per-node=1.")
    elif setup.starts_nodes_itself and step.spans_nodes and setup.flags["deepspeed_hostfile"]:
        message = "srun starts the launcher on every node, and each then starts all the hostfile's nodes again."
        yield launch.at.finding("several-launchers", message, "drop srun, or drop the hostfile.")


def script_findings(script: Script, setups: list[LaunchSetup]) -> Iterator[Finding]:
    """Faults of a script as a whole. `setups` are those of its own launches."""
    yield from _exported_variables(script, setups)
    yield from _missing_srun(script, setups)


def _exported_variables(script: Script, setups: list[LaunchSetup]) -> Iterator[Finding]:
    counts = [script.directives["nodes"].count]
    for setup in setups:
        counts.append(1 if setup.shares_one_host else setup.machines)
    machines = max(filter(None, counts), default=None)
    uses_gloo = any(setup.fsdp and setup.fsdp.uses_gloo for setup in setups)

    for export in script.last_exports.values():
        for finding in variable_findings(export, machines, uses_gloo):
            if export.name in script.conditional:
                finding = replace(finding, severity="warning")
            yield finding


def _missing_srun(script: Script, setups: list[LaunchSetup]) -> Iterator[Finding]:
    nodes = script.directives["nodes"]
    if not nodes.count or nodes.count == 1:
        return
    if script.reaches_other_nodes or any(setup.starts_nodes_itself for setup in setups):
        return
    message = (
        f"The job asks for {nodes.count} nodes, but a batch script runs on the first alone, "
        "and nothing here starts the others."
    )
    fix = "start the launcher with srun, as one task on each node."
    launchers = [launch for launch in script.launches if launch.tool != "python"]
    if launchers:
        yield launchers[0].at.finding("srun-missing", message, fix)
    else:
        yield nodes.finding("srun-missing", message, fix, "warning")
