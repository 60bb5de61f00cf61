"""A job's accelerate config, and the command that launches one node with it."""

import json
from typing import Any

from mnlaunch.job import train
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job

DEFAULT_PORT = 29500
RANK_MODULE = "mnlaunch.training.rank"  # prepares a rank, then runs the built-in SFT or the user's script


def accelerate_config(job: Job, layout: Layout, ds_config_path: str) -> dict[str, Any]:
    """Precision and accumulation are absent: accelerate refuses them beside a DeepSpeed config file."""
    master = {"main_process_ip": job.cluster.master_addr} if job.cluster.master_addr else {}
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {
            "deepspeed_config_file": ds_config_path,
            # The default, pdsh, lets each node train alone, and writes the environment to .deepspeed_env.
            "deepspeed_multinode_launcher": "standard",
            "zero3_init_flag": job.parallel.zero_stage == 3,
        },
        "num_machines": layout.nodes,
        "num_processes": layout.world_size,
        "machine_rank": 0,
        **master,
        "main_process_port": job.cluster.master_port or DEFAULT_PORT,
        # c10d would ignore machine_rank, and hand the workers node 0's host name instead of the address.
        "rdzv_backend": "static",
        "same_network": True,
        "use_cpu": False,  # even without GPUs: true makes accelerate skip DeepSpeed
    }


def script_flags(job: Job, layout: Layout) -> list[str]:
    """`train`, and what the rest of the job decides, as the flags of a script that uses HfArgumentParser."""
    values = {**job.train, "output_dir": job.output_dir}
    values |= {name: value for name, (value, _) in train.decided(job, layout).items()}
    if job.parallel.sequence_parallel and not job.script:
        values["sequence_parallel"] = True
    flags = []
    for name, value in values.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(_flag_value, value)] if value else []
        elif value is not None or name == "max_length":  # the one option whose default is not its null
            flags.append(f"--{name}={_flag_value(value)}")
    return flags


def _flag_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def launch_arguments(
    job: Job, layout: Layout, config_path: str, node_rank: int | str, master_addr: str, master_port: int
) -> list[str]:
    """What follows `accelerate launch` on one node."""
    return [
        f"--config_file={config_path}",
        f"--machine_rank={node_rank}",
        f"--main_process_ip={master_addr}",
        f"--main_process_port={master_port}",
        "--module",
        RANK_MODULE,
        *([f"--script={job.script}"] if job.script else []),
        *script_flags(job, layout),
    ]


def rank_environment(job: Job, layout: Layout) -> dict[str, str]:
    """The variables that the job asks for, and those that tell a rank what the flags cannot."""
    env = {**job.env, "MNLAUNCH_WORLD_SIZE": str(layout.world_size)}
    if job.cluster.device == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    if job.parallel.sequence_parallel and job.script:
        env["MNLAUNCH_SEQUENCE_PARALLEL"] = "1"
    return env
