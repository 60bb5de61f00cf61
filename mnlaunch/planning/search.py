"""Lists the valid layouts of a job on a cluster, fastest first."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from mnlaunch.findings import Finding
from mnlaunch.job.engines import OFFLOADS, STAGES
from mnlaunch.job.layout import Layout, divisors, valid_shard_nodes
from mnlaunch.job.schema import LOWEST_STAGE, Parallel
from mnlaunch.planning import memory, traffic
from mnlaunch.planning.batches import MicroBatches, micro_batches
from mnlaunch.planning.choice import Choice, with_choice
from mnlaunch.planning.hardware import USABLE, Hardware
from mnlaunch.planning.room import Room, room_for
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.planning.speed import Seconds, step_seconds
from mnlaunch.validation import context_parallel
from mnlaunch.validation.long_sequences import (
    tiling_refusal,
)
from mnlaunch.validation.trl_trainers import depends_on_micro_batch
from mnlaunch.validation.validate import parallel_findings

MAX_MICRO = 64
# Another engine than the job's must be this much faster to be recommended: checkpoints do not carry over.
ENGINE_MARGIN = 1.1
# Offload must be this much faster too: it needs a compiler, pinned memory and the host's cores.
OFFLOAD_MARGIN = 1.1
INTERVALS = (4, 3, 2)  # between checkpointed layers, the fastest first
TILES = (2, 4, 8, 16)
LONG_ROW = 8192  # tokens. For shorter rows, context parallelism is listed only if the job has it.


@dataclass(frozen=True)
class Estimate:
    """What one choice would cost.

    Attributes:
        choice: The settings.
        layout: The ranks and the batch that follow from them.
        room: How a rank spends its spare memory. The other figures include that.
        micro_batches: Those of an ordinary step.
        memory: The peak on one device.
        host_bytes: The peak on one node.
        network_bytes: What one node sends in a step.
        checkpoint_bytes: The size of one checkpoint.
        seconds: The time of a step, for comparison with other estimates.
        fits: Whether the device and the host hold it, with room to spare.
    """

    choice: Choice
    layout: Layout
    room: Room
    micro_batches: MicroBatches
    memory: memory.Memory
    host_bytes: float
    network_bytes: float
    checkpoint_bytes: float
    seconds: Seconds
    fits: bool

    def to_dict(self) -> dict[str, Any]:
        device = {**vars(self.memory), "total": self.memory.total}
        return {
            **vars(self.choice),
            "micro": self.layout.micro_batch,
            "dp": self.layout.dp,
            "accumulation": self.layout.accumulation,
            "micro_batches": self.micro_batches.number,
            "micro_batch_tokens": round(self.micro_batches.tokens),
            "token_budget": self.room.tokens or None,
            "keeps_gathered": self.room.keeps_gathered,
            "reduces_once": self.room.reduces_once,
            "fits": self.fits,
            "device_bytes": {name: round(size) for name, size in device.items()},
            "host_bytes": round(self.host_bytes),
            "network_bytes": round(self.network_bytes),
            "checkpoint_bytes": round(self.checkpoint_bytes),
        }


class _Parallelism(NamedTuple):
    """The part of a choice that validation can refuse."""

    tp: int
    zero_stage: int
    sequence_parallel: bool


def estimate(setup: TrainingSetup, hardware: Hardware) -> Estimate:
    """The cost of the settings that the setup's job has."""
    room = room_for(setup, hardware.device_bytes)
    setup = room.spent_in(setup)
    device = memory.device_memory(setup)
    host = memory.host_memory(setup)
    fits_host = not hardware.host_bytes or host <= USABLE * hardware.host_bytes
    return Estimate(
        choice=Choice.of(setup),
        layout=setup.layout,
        room=room,
        micro_batches=micro_batches(setup),
        memory=device,
        host_bytes=host,
        network_bytes=traffic.between_nodes(setup),
        checkpoint_bytes=memory.checkpoint_bytes(setup),
        seconds=step_seconds(setup, hardware),
        fits=device.total <= hardware.usable_bytes and fits_host,
    )


def estimates(
    setup: TrainingSetup, hardware: Hardware, among: Callable[[Choice], bool] | None = None
) -> list[Estimate]:
    """Every valid layout with the job's global batch. Those that fit come first, by speed; then the rest, by size.

    `among` narrows the search. It is asked before any recomputation is chosen.
    """
    own = Choice.of(setup)
    found = []
    for alternative in _alternatives(setup):
        if among is None or among(Choice.of(alternative)):
            found += _ways_to_recompute(alternative, own, hardware)

    def order(candidate: Estimate) -> tuple[float, float, float]:
        cost = _cost(candidate, own.engine, hardware) if candidate.fits else math.inf
        return cost, candidate.memory.total, candidate.host_bytes

    return sorted(found, key=order)


def is_plain(choice: Choice, known: Estimate) -> bool:
    """For a narrow search: TP between nodes, and more offload than a `known` layout's, make nothing much faster."""
    return known.layout.most_procs % choice.tp == 0 and choice.offload in ("none", known.choice.offload)


def _cost(candidate: Estimate, own_engine: str, hardware: Hardware) -> float:
    """A step's time, with penalties for another engine than the job's, for offload, and for filling the device."""
    margin = 1 if candidate.choice.engine == own_engine else ENGINE_MARGIN
    if candidate.choice.offload != "none" or candidate.choice.offloads_activations:
        margin *= OFFLOAD_MARGIN
    # Near the limit, a layout must be a few percent faster to be worth the risk.
    crowding = max(0, candidate.memory.total / hardware.device_bytes - 0.8)
    return margin * candidate.seconds.total * (1 + 0.3 * crowding)


def any_that_fits(
    setup: TrainingSetup, hardware: Hardware, tp: int | None = None, among: Callable[[Choice], bool] | None = None
) -> Estimate | None:
    """One of the `estimates` that fits, or None if none does. It tries only those that need the least memory.

    `tp` and `among` narrow the search.
    """
    for alternative in _alternatives(setup, tp, leanest=True):
        if among and not among(Choice.of(alternative)):
            continue
        # Spare memory is spent only within the limit, so a layout that is over it without a room is over it.
        if memory.device_memory(alternative).total <= hardware.usable_bytes:
            plain = estimate(alternative, hardware)
            if plain.fits:
                return plain
        elif leaner := _leaner(alternative, hardware):
            return leaner
    return None


def _changed(setup: TrainingSetup, hardware: Hardware, **changes: Any) -> Estimate:
    """The estimate with some fields of the setup's choice replaced, on the same layout."""
    choice = replace(Choice.of(setup), **changes)
    return estimate(with_choice(setup, choice, setup.layout), hardware)


def _ways_to_recompute(setup: TrainingSetup, own: Choice, hardware: Hardware) -> list[Estimate]:
    """The variants of one layout, which `setup` has with every layer checkpointed.

    They are: no layer and every layer checkpointed; between or beyond those, the least recomputation that fits, with
    no less room; and `own`, the job's choice, if it has this layout.
    """
    no_layer = _changed(setup, hardware, activation_checkpointing=False)
    every_layer = estimate(setup, hardware)
    found = [no_layer, every_layer]
    if not every_layer.fits:
        if leaner := _leaner(setup, hardware):
            found.append(leaner)
    elif not no_layer.fits or no_layer.room != every_layer.room:
        for interval in INTERVALS:
            if interval >= setup.model.blocks:
                continue
            some_layers = _changed(setup, hardware, every_n_layers=interval)
            if some_layers.fits and (some_layers.room == every_layer.room or not no_layer.fits):
                found.append(some_layers)
                break

    is_own_layout = replace(own, activation_checkpointing=True, every_n_layers=1, mlp_tiles=1) == every_layer.choice
    if is_own_layout and all(variant.choice != own for variant in found):
        found.append(_changed(setup, hardware, **vars(own)))
    return found


def _leaner(setup: TrainingSetup, hardware: Hardware) -> Estimate | None:
    """For a layout that does not fit: the estimate with MLP tiles, or else with long rows' activations on the host."""
    if tiled := _tiled(setup, hardware):
        return tiled
    if not setup.cuda or setup.offloads_activations or setup.length < LONG_ROW:
        return None
    offloading = with_choice(setup, replace(Choice.of(setup), offloads_activations=True), setup.layout)
    if memory.device_memory(offloading).total > hardware.usable_bytes:
        return _tiled(offloading, hardware)
    offloaded = estimate(offloading, hardware)
    return offloaded if offloaded.fits else None


def _tiled(setup: TrainingSetup, hardware: Hardware) -> Estimate | None:
    """The estimate with the fewest MLP tiles that make it fit, or None."""
    config = setup.model.config
    # A script's model may not be the one that was planned for.
    if setup.job.script or tiling_refusal(config.model_type, config.text_type):
        return None
    with_most = with_choice(setup, replace(Choice.of(setup), mlp_tiles=TILES[-1]), setup.layout)
    if memory.device_memory(with_most).total > hardware.usable_bytes:
        return None
    for tiles in TILES:
        tiled = _changed(setup, hardware, mlp_tiles=tiles)
        if tiled.fits:
            return tiled
    return None


def _alternatives(setup: TrainingSetup, tp: int | None = None, leanest: bool = False) -> Iterator[TrainingSetup]:
    """The job with each valid layout of each engine, with every layer checkpointed.

    Args:
        setup: The job on its cluster.
        tp: The only tp to list, if any.
        leanest: Whether to leave out what only adds memory: hybrid sharding, and micro-batches beyond the smallest.
    """
    yield from _with_engine(setup, "deepspeed", None, tp, leanest)
    if setup.job.deepspeed:  # FSDP2 would refuse that section
        return
    if not leanest:
        for shard_nodes in valid_shard_nodes(setup.layout)[:-1]:
            yield from _with_engine(setup, "fsdp2", shard_nodes, tp, leanest)
    yield from _with_engine(setup, "fsdp2", None, tp, leanest)


def _with_engine(
    setup: TrainingSetup, engine: str, shard_nodes: int | None, only_tp: int | None, leanest: bool
) -> Iterator[TrainingSetup]:
    own = setup.layout
    replicas = own.nodes // (shard_nodes or own.nodes)
    # On CPUs, offload saves nothing.
    offloads = [offload for offload in OFFLOADS[engine] if setup.cuda or offload in ("none", setup.offload)]
    keeps_micro = depends_on_micro_batch(setup.job) or setup.fills_memory
    tps = [tp for tp in divisors(replace(own, replicas=replicas).ranks_to_split) if only_tp in (None, tp)]
    cps = divisors(own.world_size) if may_share_tokens(setup) else [1]
    for (tp, stage, sequence_parallel), cp in product(_valid_parallelism(setup, tps, engine), cps):
        dp, rest = divmod(own.world_size, tp * cp)
        if rest or own.global_batch % dp:
            continue
        rows_per_group = own.global_batch // dp
        micros = [size for size in divisors(rows_per_group) if size <= MAX_MICRO or size == own.micro_batch]
        if keeps_micro:
            micros = [size for size in divisors(rows_per_group) if size == setup.job.batch.micro]
        if leanest:
            micros = micros[:1]
        for micro, offload in product(micros, offloads):
            if stage < LOWEST_STAGE[offload]:
                continue
            choice = Choice(
                tp,
                stage,
                None if setup.fills_memory else micro,
                offload,
                activation_checkpointing=True,
                sequence_parallel=sequence_parallel,
                engine=engine,
                shard_nodes=shard_nodes,
                cp=cp,
                offloads_activations=setup.offloads_activations,
            )
            accumulation = rows_per_group // micro
            layout = replace(own, tp=tp, cp=cp, micro_batch=micro, accumulation=accumulation, replicas=replicas)
            yield with_choice(setup, choice, layout)


def may_share_tokens(setup: TrainingSetup) -> bool:
    """Whether the search tries context parallelism."""
    is_wanted = setup.length >= LONG_ROW or setup.job.parallel.cp > 1
    return is_wanted and not setup.has_images and not context_parallel.findings(setup.job, setup.model.config)


def _valid_parallelism(setup: TrainingSetup, tps: list[int], engine: str) -> Iterator[_Parallelism]:
    """Each of `tps`, ZeRO stage and sequence parallelism that validation has no doubt about."""
    tps = [tp for tp in tps if tp <= setup.model.max_tp]
    for tp, stage, sequence_parallel in product(tps, STAGES[engine], (False, True)):
        if sequence_parallel and tp == 1:
            continue
        if not objections(setup, tp, stage, sequence_parallel, engine):
            yield _Parallelism(tp, stage, sequence_parallel)


def objections(
    setup: TrainingSetup, tp: int, zero_stage: int = 0, sequence_parallel: bool = False, engine: str = "deepspeed"
) -> list[Finding]:
    """What validation would say of the job with this `parallel` section."""
    parallel = Parallel(tp=tp, zero_stage=zero_stage, sequence_parallel=sequence_parallel)
    parallel = parallel.model_copy(update={"engine": engine})
    return parallel_findings(setup.job.model_copy(update={"parallel": parallel}), setup.model.config)
