"""A job's accelerate config, and the command that launches one node with it."""

import json
from pathlib import Path
from string import Template
from typing import Any

from mnlaunch.configs.rank import RANK_FILE, RANK_FLAG
from mnlaunch.job import train
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job
from mnlaunch.methods import DEFAULT_METHOD

DEFAULT_PORT = 29500
RANK_MODULE = "mnlaunch.training.rank"  # prepares a rank, then runs the built-in trainer or the user's script
_DEFAULT_IS_NOT_NULL = ("max_length", "pad_to_multiple_of", "dtype")  # of the options that take a null


def accelerate_config(job: Job, layout: Layout, ds_config_path: str) -> dict[str, Any]:
    """The content of accelerate.yaml, which is the same on every node."""
    master = {"main_process_ip": job.cluster.master_addr} if job.cluster.master_addr else {}
    engine = _fsdp2_keys(job, layout) if job.parallel.engine == "fsdp2" else _deepspeed_keys(job, ds_config_path)
    return {
        "compute_environment": "LOCAL_MACHINE",
        **engine,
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


def _deepspeed_keys(job: Job, ds_config_path: str) -> dict[str, Any]:
    """Precision and accumulation are absent: accelerate refuses them beside a DeepSpeed config file."""
    return {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {
            "deepspeed_config_file": ds_config_path,
            # The default, pdsh, lets each node train alone, and writes the environment to .deepspeed_env.
            "deepspeed_multinode_launcher": "standard",
            "zero3_init_flag": job.parallel.zero_stage == 3,
        },
    }


def _fsdp2_keys(job: Job, layout: Layout) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "distributed_type": "FSDP",
        "mixed_precision": "no" if job.precision == "fp32" else job.precision,
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_reshard_after_forward": job.parallel.zero_stage == 3,
            "fsdp_offload_params": job.parallel.offload == "all",
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
            # It would load the whole model on one rank of each node, and no weights on the others.
            "fsdp_cpu_ram_efficient_loading": False,
        },
    }
    if layout.tp > 1 or layout.replicas > 1:
        keys["parallelism_config"] = {
            "parallelism_config_dp_replicate_size": layout.replicas,
            "parallelism_config_dp_shard_size": layout.dp_shard,
            "parallelism_config_tp_size": layout.tp,
        }
    return keys


def script_flags(job: Job, layout: Layout) -> list[str]:
    """The trainer's command line: `script_args`, then `train` and what the rest of the job decides, as flags."""
    values = dict(job.train)
    if job.trainer_flags:
        values["output_dir"] = job.output_dir
        for name, (value, _deciding_key) in train.decided(job, layout).items():
            values[name] = value
    flags = list(job.script_args)
    if job.script:
        for name, value in values.items():
            flags += _stock_flag(name, value)
        return flags
    if job.method != DEFAULT_METHOD.name:
        values["method"] = job.method
    for name, value in values.items():
        if name not in train.TAKEN_OVER:  # the job's checks allow those only when they are off
            flags += built_in_flag(name, value)
    return flags


def _stock_flag(name: str, value: Any) -> list[str]:
    """One option, as HfArgumentParser reads it.

    It has no spelling for a null or an empty list, so those leave the script's default. TRL's parser does read a null
    for max_length.
    """
    if value == [] or (value is None and name != "max_length"):
        return []
    if isinstance(value, list):
        return [f"--{name}", *map(_flag_value, value)]
    return [f"--{name}={_flag_value(value)}"]


def built_in_flag(name: str, value: Any) -> list[str]:
    """One option, as the built-in trainers' parser reads it. There is no flag for a null that is the default."""
    if value is None and name not in _DEFAULT_IS_NOT_NULL:
        return []
    # That parser reads JSON, so text that looks like JSON, or that argparse would drop, is quoted.
    needs_quotes = isinstance(value, str) and (value.strip() in ("null", "--") or value.lstrip().startswith('"'))
    text = json.dumps(value) if needs_quotes else _flag_value(value)
    return [f"--{name}={text}"]


def _flag_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _for_torchrun(word: str) -> str:
    """torchrun takes each argument for a template, in which `$$` and `$local_rank` would be replaced."""
    if Template(word).safe_substitute(local_rank="") == word:
        return word
    return word.replace("$", "$$")


def launch_arguments(
    job: Job, layout: Layout, config_path: str, node_rank: int, master_addr: str, master_port: int
) -> list[str]:
    """What follows `accelerate launch` on one node. `config_path` is what `write_configs` returned."""
    rank_arguments = [f"{RANK_FLAG}{Path(config_path).with_name(RANK_FILE)}"]
    if job.script:
        rank_arguments.append(f"--script={job.script}")
    rank_arguments += script_flags(job, layout)
    own_size = []
    if layout.has_unequal_nodes:
        # accelerate uses the total only to divide it by the nodes. torchrun then adds up what each node started.
        own_size = [f"--num_processes={len(layout.ranks_of(node_rank)) * layout.nodes}"]
    return [
        f"--config_file={config_path}",
        f"--machine_rank={node_rank}",
        *own_size,
        f"--main_process_ip={master_addr}",
        f"--main_process_port={master_port}",
        "--module",
        RANK_MODULE,
        *map(_for_torchrun, rank_arguments),
    ]


def rank_environment(job: Job) -> dict[str, str]:
    """The variables that the job asks for, and those that keep the libraries off a GPU when it trains on CPUs."""
    env = dict(job.env)
    if job.cluster.device == "cpu":
        env |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    return env
