"""Carries over the cluster's size and addresses, the precision and the batch sizes."""

import re

from mnlaunch.check.hostfiles import included_gpus
from mnlaunch.check.importing.draft import KNOWN_AT_RUN_TIME, Draft
from mnlaunch.check.importing.fsdp import is_accounted_for
from mnlaunch.check.master_rules import is_loopback
from mnlaunch.check.setups import INLINE, TOTAL, LaunchSetup

# Launcher settings that need no note when they are not copied.
_ACCOUNTED_FOR = {
    # The job states these in its own way.
    *INLINE,
    "distributed_type",
    "deepspeed_config",
    "deepspeed_config_file",
    "config_file",
    "num_machines",
    "num_processes",
    "nproc_per_node",
    "main_process_ip",
    "main_process_port",
    "rdzv_endpoint",
    "mixed_precision",
    "use_cpu",
    "cpu",
    "use_deepspeed",
    "multi_gpu",
    "deepspeed_hostfile",
    "include",
    "gpu_ids",
    "max_restarts",
    # mnlaunch decides these itself.
    "compute_environment",
    "machine_rank",
    "rdzv_backend",
    "rdzv_id",
    "rdzv_conf",
    "same_network",
    "deepspeed_multinode_launcher",
    "zero3_init_flag",
    "module",
    "standalone",
    "use_env",
    "no_local_rank",
}
# Values with which a setting does nothing, as `accelerate config` writes many.
_IDLE_VALUES = ("no", "false", "none", "main", "[]", "{}", "{'dynamo_backend': 'no'}")


def carry_cluster(draft: Draft, setup: LaunchSetup) -> None:
    """Set the job's `cluster` section, and list the launcher's settings that a job has no key for."""
    flags = setup.flags
    _carry_nodes(draft, setup)
    _carry_processes(draft, setup)
    _carry_master(draft, setup)
    _carry_hosts(draft, setup)

    cpu = flags["cpu"] or flags["use_cpu"]
    if cpu.switch or flags["distributed_type"].text == "MULTI_CPU":
        draft.set("cluster.device", "cpu", cpu)
    if flags["gpu_ids"].text not in (None, "all"):
        draft.set("env.CUDA_VISIBLE_DEVICES", flags["gpu_ids"].text, flags["gpu_ids"])
    draft.set("supervise.max_restarts", flags["max_restarts"].count or None, flags["max_restarts"])

    for key, at in flags.items():
        if key in _ACCOUNTED_FOR or (setup.fsdp and is_accounted_for(setup.fsdp, key)):
            continue
        if at and str(at.value).lower() not in _IDLE_VALUES:
            draft.skip(at, "a job has no such setting")


def _carry_nodes(draft: Draft, setup: LaunchSetup) -> None:
    machines = setup.flags["num_machines"]
    allocated = setup.directives["nodes"]
    nodes = setup.machines or allocated.count
    if not nodes and setup.launch and machines:
        draft.skip(machines, KNOWN_AT_RUN_TIME, "set cluster.nodes.")
    draft.set("cluster.nodes", nodes, machines or allocated)
    if allocated.count not in (None, nodes):
        draft.skip(allocated, f"the launcher expects {nodes} machine(s)", "set cluster.nodes to what you meant.")


def _carry_processes(draft: Draft, setup: LaunchSetup) -> None:
    at = setup.flags["nproc_per_node"] or setup.flags["num_processes"]
    processes = _procs_per_node(setup)
    draft.set("cluster.procs_per_node", processes, at)
    if processes and not setup.per_node and (at or setup.tool == "python"):
        draft.assume("cluster.procs_per_node", processes, "one process for each GPU, as the files do not tell")
    elif at and not processes:
        draft.skip(at, "the processes on each node cannot be told from it", "set cluster.procs_per_node.")


def _procs_per_node(setup: LaunchSetup) -> int | None:
    """The launcher's processes on each node, or else one for each GPU that the script has."""
    if setup.per_node:
        return setup.per_node
    return setup.gpus if setup.script else None


def _carry_master(draft: Draft, setup: LaunchSetup) -> None:
    endpoint = re.fullmatch(r"(.+):(\d{1,5})", setup.flags["rdzv_endpoint"].text or "")
    host: str | None
    port: int | None
    if endpoint:
        host_at = port_at = setup.flags["rdzv_endpoint"]
        host = endpoint[1]
        port = int(endpoint[2])
    else:
        host_at = setup.flags["main_process_ip"]
        port_at = setup.flags["main_process_port"]
        host = host_at.text
        port = port_at.count

    has_several_nodes = draft.values.get(("cluster", "nodes"), 1) > 1
    if host and has_several_nodes and is_loopback(host):
        draft.skip(host_at, "other nodes cannot reach a loopback address", "set cluster.master_addr.")
    elif host:
        draft.set("cluster.master_addr", host, host_at)
    draft.set("cluster.master_port", port or None, port_at)


def _carry_hosts(draft: Draft, setup: LaunchSetup) -> None:
    """The hosts and GPUs of DeepSpeed's --include, or else the path of its hostfile."""
    hostfile = setup.flags["deepspeed_hostfile"]
    include = setup.flags["include"]
    gpus_by_host = included_gpus(include.text or "")
    if not gpus_by_host:
        draft.set("cluster.hosts", hostfile.text, hostfile)
        for at in (hostfile, include):
            if at and not at.text:
                draft.skip(at, KNOWN_AT_RUN_TIME, "set cluster.hosts.")
        return

    hosts = list(gpus_by_host)
    if hosts != ["localhost"]:
        draft.set("cluster.hosts", hosts, include)
    gpu_lists = {",".join(ids) for ids in gpus_by_host.values()}
    if len(gpu_lists) > 1:
        draft.skip(include, "a job takes the same GPUs on every node", "set env.CUDA_VISIBLE_DEVICES.")
    else:
        draft.set("env.CUDA_VISIBLE_DEVICES", gpu_lists.pop() or None, include)


def carry_precision(draft: Draft, setup: LaunchSetup) -> None:
    """Set the job's `precision`."""
    launcher_flag = setup.flags["mixed_precision"]
    script_flag = setup.options["mixed_precision"]
    bf16 = setup.ds["bf16.enabled"]
    fp16 = setup.ds["fp16.enabled"]
    if launcher_flag.text == "fp8":
        draft.skip(launcher_flag, "a job has no fp8")

    if setup.precisions:
        deciding, *others = setup.precisions
        draft.set("precision", deciding.name, deciding.at)
        for other in others:
            if other.name != deciding.name:
                draft.skip(other.at, f"{deciding.at.name} turns on {deciding.name}")
    elif script_flag.text in ("bf16", "fp16"):
        draft.set("precision", script_flag.text, script_flag)
    elif launcher_flag.switch is False or setup.options["bf16"].switch is False:
        draft.set("precision", "fp32", launcher_flag or setup.options["bf16"])
    elif not setup.deepspeed or "auto" in (bf16.value, fp16.value):
        draft.assume("precision", "bf16", "the files leave it to the training script")
    elif bf16 or fp16:
        draft.set("precision", "fp32", bf16 or fp16)
    else:
        draft.set("precision", "fp32", comment="neither bf16 nor fp16 was on")


def world_size(draft: Draft, setup: LaunchSetup) -> int | None:
    """The number of processes that the old files start, once the draft has its `cluster` section."""
    nodes = draft.get("cluster.nodes")
    procs = _procs_per_node(setup)
    return nodes * procs if nodes and procs else setup.world


def carry_batch(draft: Draft, setup: LaunchSetup) -> None:
    """Set the job's `batch` section, from whichever of DeepSpeed's three batch settings are known."""
    total = setup.ds[TOTAL]
    accumulation = setup.accumulation.count or 1
    world = world_size(draft, setup)

    micro = setup.micro.count
    if not micro and total.count and world:
        micro = total.count // (world * accumulation)
    if micro:
        draft.set("batch.micro", micro, setup.micro or total)
    else:
        micro = 1
        draft.assume("batch.micro", micro, "the files leave it to the training script")

    # DeepSpeed's total counts each rank of a TP group, and batch.global counts the group once.
    if world and (setup.accumulation or not total.count):
        dp = max(world // setup.tp, 1)
        global_batch = micro * accumulation * dp
        arithmetic = f"micro {micro} x accumulation {accumulation} x dp {dp}"
        draft.set("batch.global", global_batch, setup.accumulation, arithmetic)
        if total.count not in (None, global_batch * setup.tp):
            draft.skip(total, f"it disagrees with {arithmetic}")
    elif total.count:
        draft.set("batch.global", max(total.count // setup.tp, 1), total)
    elif accumulation > 1:
        fix = f"set batch.global to {micro * accumulation} x the number of processes / tp."
        draft.skip(setup.accumulation, "the number of processes is not known", fix)
