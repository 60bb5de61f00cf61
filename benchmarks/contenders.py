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

from mnlaunch.configs.accelerate import script_flags
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from

HERE = Path(__file__).parent
MNLAUNCH = [sys.executable, "-m", "mnlaunch"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
TRL_MICRO_BATCH = 8  # its default


def _with_layout(data, micro=None, **parallel):
    return {**data, "parallel": parallel, "batch": {**data["batch"], "micro": micro}}


def _for_stock(data, tp, micro, train):
    """The job with these options, and with a micro-batch of at most a rank's share of the step."""
    dp = data["cluster"]["nodes"] * data["cluster"]["procs_per_node"] // tp
    micro = min(micro, data["batch"]["global"] // dp)
    return _job_and_layout(_with_layout({**data, "train": data["train"] | train}, micro, tp=tp))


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
    """`mnlaunch run`, with the layout given as `micro` and the keys of `parallel`."""
    return lambda node: [*MNLAUNCH, "run", _job_file(_with_layout(data, **layout)), f"--node-rank={node}"]


def recommended(data, link):
    """`mnlaunch run`, with the layout that `mnlaunch plan` recommends for the link."""
    plan = [*MNLAUNCH, "plan", _job_file(data), "--json"]
    if link:
        plan.append(f"--bandwidth={link}")
    best = json.loads(subprocess.run(plan, capture_output=True, check=True, timeout=120).stdout)["recommended"]
    keys = ("tp", "zero_stage", "offload", "sequence_parallel", "engine", "shard_nodes")
    layout = {key: best[key] for key in keys}
    print(f"  plan recommends {layout}", file=sys.stderr)
    return mnlaunch_run(data, link, **layout)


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


def stock_zero3(data, link, micro=TRL_MICRO_BATCH, **train):
    """Stock TRL under DeepSpeed's ZeRO-3. `train` has further options."""
    job, layout = _for_stock(data, 1, micro, train)
    master = [f"--main_process_ip={job.cluster.master_addr}", f"--main_process_port={job.cluster.master_port}"]
    script = [HERE / "stock_trainer.py", *script_flags(job, layout)]
    return lambda node: [*ACCELERATE, *stock_zero3_flags(job, layout), *master, f"--machine_rank={node}", *script]


def stock_fsdp2(data, link, tp=1, micro=TRL_MICRO_BATCH, **train):
    """Stock TRL under transformers' own TP and FSDP2. `train` has further options."""
    script = [HERE / "stock_trainer.py", f"--tp_size={tp}", *script_flags(*_for_stock(data, tp, micro, train))]
    return lambda node: [*_torchrun(data["cluster"], node), *script]


# With two micro-batches a rank or more, this sampler has groups enough to sort the rows into.
REBALANCED = {"micro": 2, "train_sampling_strategy": "batch_rebalance"}

CONTENDERS = {
    "mnlaunch": mnlaunch_run,
    "mnlaunch-fsdp2": partial(mnlaunch_run, engine="fsdp2"),
    "mnlaunch-tp2": partial(mnlaunch_run, tp=2),
    "mnlaunch-tp2-fsdp2": partial(mnlaunch_run, tp=2, engine="fsdp2"),
    "mnlaunch-planned": recommended,
    "stock-zero3": stock_zero3,
    "stock-zero3-micro2": partial(stock_zero3, micro=2),
    "stock-zero3-rebalance": partial(stock_zero3, **REBALANCED),
    "stock-fsdp2": stock_fsdp2,
    "stock-fsdp2-micro1": partial(stock_fsdp2, micro=1),
    "stock-fsdp2-rebalance": partial(stock_fsdp2, **REBALANCED),
    "stock-fsdp2-padding-free": partial(stock_fsdp2, padding_free=True),
    "stock-tp2": partial(stock_fsdp2, tp=2),
    "stock-tp2-padding-free": partial(stock_fsdp2, tp=2, padding_free=True),
}
