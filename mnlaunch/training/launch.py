"""Reads what the launcher has told this rank: the engine's settings from accelerate, and the world from torchrun.

This module imports no training library.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mnlaunch.compat.accelerate.environment import is_fsdp2_launch
from mnlaunch.configs.rank import RankConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.procs import Procs, on_node

if TYPE_CHECKING:
    from transformers import TrainingArguments


@dataclass(frozen=True)
class EngineSettings:
    """What mnlaunch reads from an engine's own config, which users may write or edit themselves.

    Attributes:
        name: None for one process or plain DDP.
        shard_size: Under FSDP2's hybrid sharding, the ranks that hold one copy of the model between them.
        offloads: Whether FSDP2 keeps its shards in host memory. DeepSpeed reads its own setting.
        micro_batch: The rows of a micro-batch, where the config states them.
        accumulation: The micro-batches of a step, where the config states them.
    """

    name: Literal["deepspeed", "fsdp2"] | None = None
    tp: int = 1
    zero_stage: int = 0
    shard_size: int | None = None
    offloads: bool = False
    micro_batch: int | None = None
    accumulation: int | None = None

    @classmethod
    def of_arguments(cls, args: "TrainingArguments") -> "EngineSettings":
        """What a Trainer with these arguments gets. They can replace the launch's config, or turn it off."""
        if args.use_cpu:
            return cls()
        if args.deepspeed_plugin:
            return cls._of_deepspeed(args.deepspeed_plugin.deepspeed_config)
        if is_fsdp2_launch() and not args.fsdp:
            return cls._of_fsdp2()
        return cls()

    @classmethod
    def of_launch(cls) -> "EngineSettings":
        """What the config of `accelerate launch` asks for."""
        if is_fsdp2_launch():
            return cls._of_fsdp2()
        if os.environ.get("ACCELERATE_USE_DEEPSPEED") != "true":
            return cls()
        path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
        return cls._of_deepspeed({} if path == "none" else json.loads(Path(path).read_bytes()))

    @classmethod
    def _of_deepspeed(cls, config: Mapping[str, Any]) -> "EngineSettings":
        return cls(
            name="deepspeed",
            tp=int(config.get("tensor_parallel", {}).get("autotp_size") or 1),
            zero_stage=int(config.get("zero_optimization", {}).get("stage", 0)),
            micro_batch=_number_or_none(config.get("train_micro_batch_size_per_gpu")),
            accumulation=_number_or_none(config.get("gradient_accumulation_steps")),
        )

    @classmethod
    def _of_fsdp2(cls) -> "EngineSettings":
        """accelerate hands an FSDP config to its ranks as environment variables."""
        if _axis_size("CP") > 1 or _axis_size("SP") > 1:
            message = "The config asks for accelerate's context or Ulysses parallelism, which mnlaunch does not run."
            fix = "remove cp_size and sp_size. To share a sequence between ranks, set parallel.cp in a job file."
            raise Failure(Finding("tp-unsupported", message, fix))
        keeps_gathered = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "").lower() == "false"
        is_hybrid = _axis_size("DP_REPLICATE") > 1
        return cls(
            name="fsdp2",
            tp=_axis_size("TP"),
            zero_stage=2 if keeps_gathered else 3,
            shard_size=_axis_size("DP_SHARD") if is_hybrid else None,
            offloads=os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true",
        )


def _axis_size(axis: str) -> int:
    return int(os.environ.get(f"PARALLELISM_CONFIG_{axis}_SIZE", 1))


def _number_or_none(size: object) -> int | None:
    """A DeepSpeed config has "auto" for a size that the Trainer's arguments decide."""
    return size if isinstance(size, int) else None


def _procs_per_node(config: RankConfig, nodes: int, world: int) -> Procs:
    """The ranks on each node. Nodes that disagree on --num_processes form another world, and stock launchers go on."""
    fix = "give every node the same --num_machines and --num_processes; the latter is the total."
    if config.procs_by_node:
        fix = "give each node the --num_processes that `mnlaunch generate` prints for it."
    started_here = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    wanted = config.world_size or nodes * started_here
    if world != wanted:
        raise Failure(
            Finding("world-size-mismatch", f"This node asked for {wanted} processes, but {world} joined.", fix)
        )

    procs = config.procs_by_node or world // nodes
    if "GROUP_RANK" in os.environ:
        node = int(os.environ["GROUP_RANK"])
        if started_here != on_node(procs, node):
            message = f"Node {node} started {started_here} processes, but the job gives it {on_node(procs, node)}."
            raise Failure(Finding("world-size-mismatch", message, fix))
    return procs


def launched_layout(args: "TrainingArguments", engine: EngineSettings, config: RankConfig) -> Layout:
    """The layout of the processes that have joined.

    The DP axis takes all the processes that TP and CP leave, so that one engine config serves a cluster of any size.

    Args:
        args: They have joined the process group, and hold the batch sizes.
        engine: It decides tp and hybrid sharding.
        config: It decides cp, and has the job's numbers of ranks, if there is a job.
    """
    world = args.distributed_state.num_processes if args.distributed_state else 1  # `world_size` counts workers
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", 1))
    procs_per_node = _procs_per_node(config, nodes, world)
    if world % engine.tp:
        message = f"The config asks for tp {engine.tp}, which does not divide the {world} processes."
        raise Failure(Finding("tp-indivisible", message, "change --num_processes, or its autotp_size or tp_size."))

    if world // engine.tp % config.cp:
        message = f"The config asks for tp {engine.tp} x cp {config.cp}, which does not divide the {world} processes."
        raise Failure(Finding("cp-indivisible", message, "change --num_processes, or the job's parallel.cp."))

    dp = world // engine.tp  # as an engine counts it
    shard_size = engine.shard_size or dp
    if dp % shard_size:
        message = f"The accelerate config shards over {shard_size} ranks, which does not divide dp ({dp})."
        raise Failure(Finding("shard-indivisible", message, "change --num_processes, or dp_shard_size."))
    return Layout(
        nodes=nodes,
        procs_per_node=procs_per_node,
        tp=engine.tp,
        micro_batch=args.per_device_train_batch_size,
        accumulation=args.gradient_accumulation_steps,
        replicas=dp // shard_size,
        cp=config.cp,
    )
