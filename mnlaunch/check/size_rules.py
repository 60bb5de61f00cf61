"""Rules for the numbers of machines, processes and GPUs: will the nodes form the world that was meant?"""

from mnlaunch.check.setups import LaunchSetup
from mnlaunch.findings import Finding


def size_finding(setup: LaunchSetup) -> Finding | None:
    """The first fault in the numbers of machines and processes. The others usually follow from it."""
    for rule in (_step_size, _node_count, _process_total, _repeated_gpu, _too_few_gpus, _hostfile_size):
        finding = rule(setup)
        if finding:
            return finding
    return None


def _step_size(setup: LaunchSetup) -> Finding | None:
    """srun against the job's allocation."""
    step = setup.step
    allocated = setup.directives["nodes"].count
    if not (setup.launch and step and step.nodes and allocated) or step.nodes <= allocated:
        return None
    message = f"srun asks for {step.nodes} nodes, but the job has {allocated}, so Slurm refuses the step."
    return setup.launch.at.finding("world-size-mismatch", message, "remove srun's --nodes, or ask for more nodes.")


def _node_count(setup: LaunchSetup) -> Finding | None:
    """The launcher's number of machines against srun's."""
    step = setup.step
    machines = setup.machines
    if not (setup.launch and step and step.nodes and machines) or setup.tool not in ("accelerate", "torchrun"):
        return None
    tasks = step.nodes * (step.tasks_per_node or 1)
    if machines in (step.nodes, tasks):
        return None
    if step.nodes == 1 and not step.whole_allocation:  # the script may run one srun for each node
        return None
    at = setup.flags["num_machines"] or setup.launch.at
    effect = "they never form one job" if machines == 1 else "they wait for each other until the time-out"
    message = f"srun starts {setup.tool} on {step.nodes} node(s), but the launcher expects {machines}: {effect}."
    flag = "--num_machines" if setup.tool == "accelerate" else "--nnodes"
    return at.finding("world-size-mismatch", message, f"pass {flag}=$SLURM_NNODES.")


def _process_total(setup: LaunchSetup) -> Finding | None:
    """accelerate's num_processes, which is often mistaken for a count per machine."""
    at = setup.flags["num_processes"]
    processes = at.count
    machines = setup.machines
    if setup.tool != "accelerate" or not processes or not machines or machines == 1:
        return None
    gpus = setup.gpus
    meaning = f"num_processes ({processes}) is the total over all {machines} machines"
    if processes % machines:
        rounded_down = processes // machines * machines
        message = f"{meaning}, and they do not divide it: accelerate rounds down to {rounded_down}."
        if gpus:
            return at.finding("world-size-mismatch", message, f"use {machines * gpus}.")
        lower = max(rounded_down, machines)
        return at.finding("world-size-mismatch", message, f"use {lower} or {lower + machines}.")
    if processes == gpus:
        message = f"{meaning}, so each starts {processes // machines} and leaves the rest of its {gpus} GPUs idle."
        return at.finding("world-size-mismatch", message, f"use {machines} x {gpus} = {machines * gpus}.")
    return None


def _repeated_gpu(setup: LaunchSetup) -> Finding | None:
    at = setup.visible_gpus
    ids = (at.text or "").replace(" ", "").split(",")
    if len(set(ids)) == len(ids):
        return None
    return at.finding("gpu-unavailable", f"{at.name} names a GPU twice.", "name each once.")


def _too_few_gpus(setup: LaunchSetup) -> Finding | None:
    gpus = setup.gpus
    processes = setup.per_node
    if not gpus or not processes or processes <= gpus or setup.tool == "python":
        return None
    if setup.directives["exclusive"] and not setup.visible_gpus:  # the job may get more GPUs than it asked for
        return None
    if _machine_count_is_in_doubt(setup):
        return None
    at = setup.flags["num_processes"] or setup.flags["nproc_per_node"]
    message = f"Each node would start {processes} processes, and has {gpus} GPUs."
    return at.finding("gpu-unavailable", message, "start one process for each GPU, or ask for more GPUs.")


def _machine_count_is_in_doubt(setup: LaunchSetup) -> bool:
    """Whether a launcher that expects one machine may have been meant for several."""
    if setup.machines != 1 or not setup.script:
        return False
    nodes = setup.directives["nodes"]
    if nodes:
        return nodes.count != 1
    return not setup.visible_gpus


def _hostfile_size(setup: LaunchSetup) -> Finding | None:
    at = setup.flags["num_machines"]
    listed = len(setup.hostfile)
    if not listed or not at.count or at.count <= listed:
        return None
    message = f"{at.name} is {at.count}, but the hostfile lists {listed}, and only those are started."
    return at.finding("world-size-mismatch", message, "list every machine in the hostfile.")
