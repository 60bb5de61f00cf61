"""Carries over the launcher's settings and the training script's options."""

import re

from mnlaunch.check.hostfiles import included
from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.fsdp import is_absorbed
from mnlaunch.check.master_rules import is_loopback
from mnlaunch.check.setups import INLINE, TOTAL, LaunchSetup

RUN_TIME = "its value is known only when the script runs"

# Launcher settings that the job states in its own way, or that mnlaunch decides for each node.
_ABSORBED = {
    *("compute_environment", "distributed_type", "deepspeed_config", "deepspeed_config_file", "config_file"),
    *("num_machines", "num_processes", "nproc_per_node", "machine_rank", "main_process_ip", "main_process_port"),
    *("rdzv_backend", "rdzv_endpoint", "rdzv_id", "rdzv_conf", "same_network", "deepspeed_multinode_launcher"),
    *("mixed_precision", "use_cpu", "cpu", "use_deepspeed", "multi_gpu", "zero3_init_flag", "deepspeed_hostfile"),
    *("gpu_ids", "max_restarts", "module", "standalone", "include", "use_env", "no_local_rank", *INLINE),
}
_IDLE_VALUES = ("no", "false", "none", "main", "[]", "{}", "{'dynamo_backend': 'no'}")


def carry_cluster(draft: Draft, setup: LaunchSetup) -> None:
    flags = setup.flags
    allocated = setup.script.directives["nodes"] if setup.script else flags["nodes"]
    nodes = setup.machines or allocated.count
    if not nodes and setup.launch and flags["num_machines"]:
        draft.skip(flags["num_machines"], RUN_TIME, "set cluster.nodes.")
    draft.set("cluster.nodes", nodes, flags["num_machines"] or allocated)
    if allocated.count not in (None, nodes):
        draft.skip(allocated, f"the launcher expects {nodes} machine(s)", "set cluster.nodes to what you meant.")
    processes = flags["nproc_per_node"] or flags["num_processes"]
    draft.set("cluster.procs_per_node", procs_per_node(setup), processes)
    if procs_per_node(setup) and not setup.per_node and (processes or setup.tool == "python"):
        draft.assume("cluster.procs_per_node", setup.gpus, "one process for each GPU, as the files do not tell")
    elif processes and not procs_per_node(setup):
        draft.skip(processes, "the processes on each node cannot be told from it", "set cluster.procs_per_node.")

    address, port = flags["main_process_ip"], flags["main_process_port"]
    host, port_number = address.text, port.count
    if endpoint := re.fullmatch(r"(.+):(\d{1,5})", flags["rdzv_endpoint"].text or ""):
        address = port = flags["rdzv_endpoint"]
        host, port_number = endpoint[1], int(endpoint[2])
    if host and (nodes or 1) > 1 and is_loopback(host):
        draft.skip(address, "other nodes cannot reach a loopback address", "set cluster.master_addr.")
    elif host:
        draft.set("cluster.master_addr", host, address)
    draft.set("cluster.master_port", port_number or None, port)
    _carry_hosts(draft, setup)
    if (cpu := flags["cpu"] or flags["use_cpu"]).switch or flags["distributed_type"].text == "MULTI_CPU":
        draft.set("cluster.device", "cpu", cpu)
    if flags["gpu_ids"].text not in (None, "all"):
        draft.set("env.CUDA_VISIBLE_DEVICES", flags["gpu_ids"].text, flags["gpu_ids"])
    draft.set("supervise.max_restarts", flags["max_restarts"].count or None, flags["max_restarts"])
    for key, at in flags.items():
        if setup.fsdp and is_absorbed(setup.fsdp, key):
            continue
        if at and key not in _ABSORBED and str(at.value).lower() not in _IDLE_VALUES:
            draft.skip(at, "a job has no such setting")


def _carry_hosts(draft: Draft, setup: LaunchSetup) -> None:
    hostfile, at = setup.flags["deepspeed_hostfile"], setup.flags["include"]
    hosts = included(at.text or "")
    if not hosts:
        draft.set("cluster.hosts", hostfile.text, hostfile)
        for unknown in (item for item in (hostfile, at) if item and not item.text):
            draft.skip(unknown, RUN_TIME, "set cluster.hosts.")
        return
    if list(hosts) != ["localhost"]:
        draft.set("cluster.hosts", list(hosts), at)
    lists = {",".join(ids) for ids in hosts.values()}
    if len(lists) > 1:
        draft.skip(at, "a job takes the same GPUs on every node", "set env.CUDA_VISIBLE_DEVICES.")
    else:
        draft.set("env.CUDA_VISIBLE_DEVICES", lists.pop() or None, at)


def procs_per_node(setup: LaunchSetup) -> int | None:
    return setup.per_node or (setup.gpus if setup.script else None)


def carry_precision(draft: Draft, setup: LaunchSetup) -> None:
    mixed = setup.flags["mixed_precision"]
    switches = [setup.ds["bf16.enabled"], setup.ds["fp16.enabled"]]
    if mixed.text == "fp8":
        draft.skip(mixed, "a job has no fp8")
    if setup.precisions:
        (name, at), *others = setup.precisions
        draft.set("precision", name, at)
        for other in (at for other_name, at in others if other_name != name):
            draft.skip(other, f"{at.name} turns on {name}")
    elif (own := setup.options["mixed_precision"]).text in ("bf16", "fp16"):
        draft.set("precision", own.text, own)
    elif mixed.switch is False or setup.options["bf16"].switch is False:
        draft.set("precision", "fp32", mixed or setup.options["bf16"])
    elif setup.deepspeed and all(at.value != "auto" for at in switches):
        draft.set(
            "precision", "fp32", switches[0] or switches[1], "" if any(switches) else "neither bf16 nor fp16 was on"
        )
    else:
        draft.assume("precision", "bf16", "the files leave it to the training script")


def carry_batch(draft: Draft, setup: LaunchSetup) -> None:
    micro, accumulation, total = setup.micro.count, setup.accumulation.count, setup.ds[TOTAL]
    nodes, procs = draft.values.get(("cluster", "nodes")), procs_per_node(setup)
    world = nodes * procs if nodes and procs else setup.world
    if total.count and world and not micro:
        micro = total.count // (world * (accumulation or 1)) or None
    if micro:
        draft.set("batch.micro", micro, setup.micro or total)
    else:
        draft.assume("batch.micro", 1, "the files leave it to the training script")
    if world and (accumulation or not total.count):
        product = (micro or 1) * (accumulation or 1) * max(world // setup.tp, 1)
        arithmetic = f"micro {micro or 1} x accumulation {accumulation or 1} x dp {max(world // setup.tp, 1)}"
        draft.set("batch.global", product, setup.accumulation, arithmetic)
        if total.count not in (None, product * setup.tp):
            draft.skip(total, f"it disagrees with {arithmetic}")
    elif total.count:
        draft.set("batch.global", max(total.count // setup.tp, 1), total)  # DeepSpeed counts each rank of a TP group
    elif (accumulation or 1) > 1:
        fix = f"set batch.global to {(micro or 1) * (accumulation or 1)} x the number of processes / tp."
        draft.skip(setup.accumulation, "the number of processes is not known", fix)
