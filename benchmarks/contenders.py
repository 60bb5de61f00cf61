"""The ways to run one job that the training benchmark compares.

A contender takes the job as a dict, and the link's rate or None. It returns a function from a node's rank to that
node's command.
"""

import json
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from mnlaunch.configs.accelerate import launch_arguments, script_flags
from mnlaunch.configs.files import write_configs
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from

HERE = Path(__file__).parent
MNLAUNCH = [sys.executable, "-m", "mnlaunch"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


def with_layout(data, tp, zero_stage=3, micro=None, **parallel):
    """The job with this layout. Unless it or the caller sets a micro-batch, a step is a single one."""
    dp = data["cluster"]["nodes"] * data["cluster"]["procs_per_node"] // tp
    micro = micro or data["batch"]["micro"] or data["batch"]["global"] // dp
    return {
        **data,
        "parallel": {"tp": tp, "zero_stage": zero_stage, **parallel},
        "batch": {**data["batch"], "micro": micro},
    }


def _job_file(data):
    path = Path(data["train"]["output_dir"] + ".json")
    path.write_text(json.dumps(data))
    return path


def _job_and_layout(data):
    job = job_from(data)
    return job, Layout.of(job, job.cluster.nodes, job.cluster.procs_per_node)


def _torchrun(cluster, node):
    return [
        *(sys.executable, "-m", "torch.distributed.run"),
        f"--nnodes={cluster['nodes']}",
        f"--nproc-per-node={cluster['procs_per_node']}",
        f"--master-addr={cluster['master_addr']}",
        f"--master-port={cluster['master_port']}",
        f"--node-rank={node}",
    ]


def mnlaunch_run(data, link, **layout):
    """`mnlaunch run`, with the layout given as for `with_layout`."""
    return lambda node: [*MNLAUNCH, "run", _job_file(with_layout(data, **layout)), f"--node-rank={node}"]


def recommended(data, link):
    """`mnlaunch run`, with the layout that `mnlaunch plan` recommends for the link."""
    plan = [*MNLAUNCH, "plan", _job_file(with_layout(data, tp=1)), "--json"]
    if link:
        plan.append(f"--bandwidth={link}")
    best = json.loads(subprocess.run(plan, capture_output=True, check=True, timeout=120).stdout)["recommended"]
    keys = ("tp", "zero_stage", "micro", "offload", "sequence_parallel", "engine", "shard_nodes")
    layout = {key: best[key] for key in keys}
    print(f"  plan recommends {layout}", file=sys.stderr)
    return mnlaunch_run(data, link, **layout)


def tp2_zero3_plain_launch(data, link):
    """The command that `mnlaunch generate` prints: the same training, without preflight and supervision."""
    job, layout = _job_and_layout(with_layout(data, tp=2))
    config = str(write_configs(job, layout, Path(job.output_dir)))
    master = job.cluster.master_addr, job.cluster.master_port
    return lambda node: [*ACCELERATE, *launch_arguments(job, layout, config, node, *master)]


def stock_zero3_flags(job, layout):
    """The flags of `accelerate launch` for the ZeRO-3 config that TRL ships, but for the master and the node's rank."""
    config = Path(find_spec("trl").origin).parent / "accelerate_configs/zero3.yaml"
    return [
        f"--config_file={config}",
        f"--mixed_precision={job.precision.replace('fp32', 'no')}",
        f"--num_machines={layout.nodes}",
        f"--num_processes={layout.world_size}",
        "--gradient_clipping=1.0",
        f"--gradient_accumulation_steps={layout.accumulation}",
    ]


def stock_zero3(data, link):
    """Stock TRL under DeepSpeed's ZeRO-3."""
    job, layout = _job_and_layout(with_layout(data, tp=1))
    master = [f"--main_process_ip={job.cluster.master_addr}", f"--main_process_port={job.cluster.master_port}"]
    script = [HERE / "stock_sft.py", *script_flags(job, layout)]
    return lambda node: [*ACCELERATE, *stock_zero3_flags(job, layout), *master, f"--machine_rank={node}", *script]


def stock_tp2_fsdp2(data, link):
    """Stock TRL under transformers' own TP, with FSDP2 across the TP groups."""
    job, layout = _job_and_layout(with_layout(data, tp=2))
    script = [HERE / "stock_sft.py", "--tp_size=2", *script_flags(job, layout)]
    return lambda node: [*_torchrun(data["cluster"], node), *script]


def fsdp2_loop(data, link):
    """A plain training loop under torch's FSDP2."""
    return lambda node: [*_torchrun(data["cluster"], node), HERE / "fsdp2_loop.py", _job_file(data)]


def one_process(data, link):
    """Stock TRL in one process of node 0."""
    alone = {**data, "cluster": {**data["cluster"], "nodes": 1, "procs_per_node": 1}}
    flags = script_flags(*_job_and_layout(with_layout(alone, tp=1)))
    # With several GPUs in sight, Trainer would use them all.
    command = ["env", "CUDA_VISIBLE_DEVICES=0", sys.executable, HERE / "stock_sft.py", *flags]
    return lambda node: command if node == 0 else ["true"]


CONTENDERS = {
    "recommended": recommended,
    "tp2-zero3": partial(mnlaunch_run, tp=2),
    "tp2-zero3-plain": tp2_zero3_plain_launch,
    "tp2-fsdp2": partial(mnlaunch_run, tp=2, zero_stage=2, engine="fsdp2"),
    "dp-zero2": partial(mnlaunch_run, tp=1, zero_stage=2),
    "dp-fsdp2": partial(mnlaunch_run, tp=1, zero_stage=2, engine="fsdp2"),  # the layout of the plain loop
    "hybrid-fsdp2": partial(mnlaunch_run, tp=1, zero_stage=2, engine="fsdp2", shard_nodes=1),
    "stock-zero3": stock_zero3,
    "stock-tp2-fsdp2": stock_tp2_fsdp2,
    "fsdp2": fsdp2_loop,
    "one-process": one_process,
}
NOT_OURS = ("stock-zero3", "stock-tp2-fsdp2", "fsdp2", "one-process")
