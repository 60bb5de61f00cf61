"""Lists the valid layouts of a job on a cluster, fastest first, and finds the smallest cluster that holds it."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from mnlaunch.findings import Finding
from mnlaunch.job.engines import ENGINE_NAMES, OFFLOADS, STAGES
from mnlaunch.job.layout import Layout, divisors
from mnlaunch.job.schema import LOWEST_STAGE, Job, Parallel
from mnlaunch.planning import memory, traffic
from mnlaunch.planning.hardware import USABLE, Hardware
from mnlaunch.planning.setup import TrainingSetup, checkpointing_key
from mnlaunch.planning.speed import Seconds, step_seconds
from mnlaunch.validation.long_sequences import (
    EVERY,
    checkpoint_interval,
    checkpointing_options,
    checkpointing_options_key,
    tiling_refusal,
)
from mnlaunch.validation.validate import parallel_findings

MAX_NODES = 1024
MAX_MICRO = 64
# Another engine than the job's must be this much faster to be recommended: checkpoints do not carry over.
ENGINE_MARGIN = 1.1
INTERVALS = (4, 3, 2)  # between checkpointed layers, the fastest first
TILES = (2, 4, 8, 16)

Values = dict[tuple[str, ...], Any]  # a number, a switch, a word or None, by its path in the job


@dataclass(frozen=True)
class Choice:
    tp: int
    zero_stage: int
    micro: int
    offload: str
    activation_checkpointing: bool
    sequence_parallel: bool
    engine: str = "deepspeed"
    shard_nodes: int | None = None
    every_n_layers: int = 1
    mlp_tiles: int = 1

    @classmethod
    def of(cls, setup: TrainingSetup) -> "Choice":
        tp, micro = setup.job.parallel.tp, setup.job.batch.micro
        parallel = setup.job.parallel
        engine = parallel.engine, None if parallel.shard_nodes == setup.layout.nodes else parallel.shard_nodes
        choice = cls(tp, setup.stage, micro, setup.offload, setup.checkpointing, setup.sequence_parallel, *engine)
        return replace(choice, every_n_layers=setup.checkpoint_interval, mlp_tiles=setup.mlp_tiles)

    def keys(self, job: Job) -> Values:
        """The job keys that say this. Those for long sequences are left out where they would not change."""
        parallel = ("tp", "zero_stage", "sequence_parallel", "offload")
        changed = [name for name in ("engine", "shard_nodes") if getattr(self, name) != getattr(job.parallel, name)]
        values: Values = {
            **{("parallel", name): getattr(self, name) for name in (*changed, *parallel)},
            ("batch", "micro"): self.micro,
            ("train", checkpointing_key(job)): self.activation_checkpointing,
        }
        if self.mlp_tiles != job.parallel.mlp_tiles:
            values["parallel", "mlp_tiles"] = self.mlp_tiles
        if self.activation_checkpointing and self.every_n_layers != checkpoint_interval(job):
            values["train", checkpointing_options_key(job), EVERY] = self.every_n_layers
        return values

    def __str__(self) -> str:
        words = [f"tp {self.tp}", f"ZeRO-{self.zero_stage}", f"micro batch {self.micro}"]
        words[:0] = [ENGINE_NAMES[self.engine]] * (self.engine != "deepspeed")
        words += [f"shard_nodes {self.shard_nodes}"] * bool(self.shard_nodes)
        words += [f"offload {self.offload}"] * (self.offload != "none")
        some = f" every {self.every_n_layers} layers" if self.every_n_layers > 1 else ""
        words += [f"activation checkpointing{some}"] * self.activation_checkpointing
        words += [f"{self.mlp_tiles} MLP tiles"] * (self.mlp_tiles > 1)
        return ", ".join(words + ["sequence parallelism"] * self.sequence_parallel)


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    layout: Layout
    memory: memory.Memory
    host_bytes: float
    network_bytes: float
    checkpoint_bytes: float
    seconds: Seconds
    fits: bool

    def to_dict(self) -> dict[str, Any]:
        sizes = ("host_bytes", "network_bytes", "checkpoint_bytes")
        parts = {**vars(self.memory), "total": self.memory.total}
        return {
            **vars(self.choice),
            "dp": self.layout.dp,
            "accumulation": self.layout.accumulation,
            "fits": self.fits,
            "device_bytes": {name: round(size) for name, size in parts.items()},
            **{name: round(getattr(self, name)) for name in sizes},
        }


def estimate(setup: TrainingSetup, hardware: Hardware) -> Estimate:
    device, host = memory.device_memory(setup), memory.host_memory(setup)
    fits = device.total <= hardware.usable_bytes and (not hardware.host_bytes or host <= USABLE * hardware.host_bytes)
    sizes = host, traffic.between_nodes(setup), memory.checkpoint_bytes(setup)
    return Estimate(Choice.of(setup), setup.layout, device, *sizes, step_seconds(setup, hardware), fits)


def estimates(setup: TrainingSetup, hardware: Hardware) -> list[Estimate]:
    """Every valid layout with the job's global batch. Those that fit come first, by speed; then the rest, by size."""
    found = [one for other in _alternatives(setup) for one in _ways_to_recompute(other, Choice.of(setup), hardware)]

    def cost(one: Estimate) -> float:
        """Near the limit, a layout must be a few percent faster to be worth the risk."""
        margin = 1 if one.choice.engine == setup.job.parallel.engine else ENGINE_MARGIN
        return margin * one.seconds.total * (1 + 0.3 * max(0, one.memory.total / hardware.device_bytes - 0.8))

    return sorted(found, key=lambda one: (not one.fits, cost(one) * one.fits, one.memory.total, one.host_bytes))


def smallest_cluster(setup: TrainingSetup, hardware: Hardware, offloads: tuple[str, ...]) -> Estimate | None:
    """The fewest nodes, more than the job has, that hold it with TP inside a node. The batch grows only if it must."""
    layout = setup.layout
    procs, batch = layout.procs_per_node, layout.global_batch
    # For each tp, the last is the leanest: with sequence parallelism where that is valid.
    engine = setup.job.parallel.engine
    leanest = {tp: split for tp, stage, split in _valid_parallelism(setup, procs, engine) if stage == 3}
    offloads = tuple(offload for offload in offloads if offload in OFFLOADS[engine])

    def fitting(nodes: int, exact: bool = False) -> Estimate | None:
        for tp, offload in product(leanest, offloads):
            dp = nodes * procs // tp
            if not exact or batch % dp == 0:
                choice = Choice(tp, 3, 1, offload, True, leanest[tp], engine)
                other = with_choice(setup, choice, Layout(nodes, procs, tp, 1, -(-batch // dp)))
                found = estimate(other, hardware)
                found = found if found.fits else _tiled(other, hardware) or found
                if found.fits:
                    return found
        return None

    sizes = range(layout.nodes + 1, MAX_NODES + 1)
    enough = sizes[bisect_left(sizes, True, key=lambda nodes: bool(fitting(nodes))) :]
    same_batch = next(filter(None, (fitting(nodes, exact=True) for nodes in enough)), None)
    return same_batch or (fitting(enough[0]) if enough else None)


def _ways_to_recompute(setup: TrainingSetup, own: Choice, hardware: Hardware) -> list[Estimate]:
    """No layer and every layer; between or beyond those, the least that fits; and the job's own way."""
    choice = Choice.of(setup)

    def changed(**changes: Any) -> Estimate:
        return estimate(with_choice(setup, replace(choice, **changes), setup.layout), hardware)

    none, every = changed(activation_checkpointing=False), estimate(setup, hardware)
    found = [none, every]
    if every.fits and not none.fits:
        partly = (changed(every_n_layers=interval) for interval in INTERVALS if interval < setup.model.blocks)
        found += islice((one for one in partly if one.fits), 1)
    if not every.fits and (tiled := _tiled(setup, hardware)):
        found.append(tiled)
    is_own_layout = replace(own, activation_checkpointing=True, every_n_layers=1, mlp_tiles=1) == choice
    if is_own_layout and all(one.choice != own for one in found):
        found.append(changed(**vars(own)))
    return found


def _tiled(setup: TrainingSetup, hardware: Hardware) -> Estimate | None:
    """With the fewest tiles that make it fit. A script's model may not be the one that was planned for."""
    config = setup.model.config
    if setup.job.script or tiling_refusal(config.model_type, config.text_type):
        return None

    def tiled(tiles: int) -> Estimate:
        return estimate(with_choice(setup, replace(Choice.of(setup), mlp_tiles=tiles), setup.layout), hardware)

    return next(one for one in map(tiled, TILES) if one.fits) if tiled(TILES[-1]).fits else None


def _alternatives(setup: TrainingSetup) -> Iterator[TrainingSetup]:
    """Each with every layer checkpointed."""
    yield from _with_engine(setup, "deepspeed", None)
    if setup.job.deepspeed:  # FSDP2 would refuse that section
        return
    for shard_nodes in divisors(setup.layout.nodes):
        yield from _with_engine(setup, "fsdp2", None if shard_nodes == setup.layout.nodes else shard_nodes)


def _with_engine(setup: TrainingSetup, engine: str, shard_nodes: int | None) -> Iterator[TrainingSetup]:
    layout = setup.layout
    replicas = layout.nodes // (shard_nodes or layout.nodes)
    offloads = [offload for offload in OFFLOADS[engine] if setup.cuda or offload in ("none", setup.offload)]
    for tp, stage, split in _valid_parallelism(setup, layout.world_size // replicas, engine):
        per_replica, left = divmod(layout.global_batch, layout.world_size // tp)
        micros = [size for size in divisors(per_replica) if size <= MAX_MICRO or size == layout.micro_batch]
        for micro, offload in product([] if left else micros, offloads):
            if stage >= LOWEST_STAGE[offload]:
                other = Layout(layout.nodes, layout.procs_per_node, tp, micro, per_replica // micro, replicas)
                yield with_choice(setup, Choice(tp, stage, micro, offload, True, split, engine, shard_nodes), other)


def _valid_parallelism(setup: TrainingSetup, ranks: int, engine: str) -> Iterator[tuple[int, int, bool]]:
    """Each tp that divides `ranks`, ZeRO stage and sequence parallelism that validation has no doubt about."""
    tps = [tp for tp in divisors(ranks) if tp <= setup.model.max_tp]
    for tp, stage, split in product(tps, STAGES[engine], (False, True)):
        if (tp > 1 or not split) and not objections(setup, tp, stage, split, engine):
            yield tp, stage, split


def objections(
    setup: TrainingSetup, tp: int, zero_stage: int = 0, sequence_parallel: bool = False, engine: str = "deepspeed"
) -> list[Finding]:
    """What validation would say of the job with this `parallel` section."""
    parallel = Parallel(tp=tp, zero_stage=zero_stage, sequence_parallel=sequence_parallel)
    parallel = parallel.model_copy(update={"engine": engine})
    return parallel_findings(setup.job.model_copy(update={"parallel": parallel}), setup.model.config)


def put(values: Values, sections: dict[str, Any], job: Job) -> None:
    """Into the job's sections as plain data. The interval joins the job's other checkpointing options."""
    for (section, key, *inner), value in values.items():
        sections[section][key] = {**checkpointing_options(job), inner[0]: value} if inner else value


def with_choice(setup: TrainingSetup, choice: Choice, layout: Layout) -> TrainingSetup:
    job = setup.job
    sections: dict[str, dict[str, Any]] = {"parallel": {}, "batch": {}, "train": dict(job.train)}
    put(choice.keys(job), sections, job)
    update = {name: getattr(job, name).model_copy(update=sections[name]) for name in ("parallel", "batch")}
    return replace(setup, job=job.model_copy(update={**update, "train": sections["train"]}), layout=layout)
