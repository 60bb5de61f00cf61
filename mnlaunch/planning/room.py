"""`Room`: how a rank spends the memory that its layout leaves spare.

`plan` and the ranks both decide it here. It follows from estimates and the device's total memory, never from what is
free at the moment, so a resumed run decides as the first one did.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace

from mnlaunch.planning.batches import micro_batches
from mnlaunch.planning.memory import device_memory
from mnlaunch.planning.setup import TrainingSetup

# Spare memory is spent until the estimate reaches this share of the device. The rest is for the estimate's error, the
# CUDA context, NCCL and the allocator's fragments. A CPU rank shares its memory with everything else on its host.
GPU_SHARE = 0.75
CPU_SHARE = 0.5

# Beyond this many tokens on a rank, a micro-batch's fixed costs no longer count.
MOST_GPU_TOKENS = 32768
MOST_CPU_TOKENS = 4096
# A micro-batch gets up to this many before any memory goes to weights or gradients.
FIRST_TOKENS = 8192
# The steps are coarse, so that devices of nearly the same size decide alike.
_TOKEN_STEPS = (256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768)


@dataclass(frozen=True)
class Room:
    """What there is memory for. `Room()` spends nothing.

    Attributes:
        tokens: The most tokens of one micro-batch, with any padding and both halves of a DPO pair. It is 0 where
            `batch.micro` bounds a micro-batch, or nothing is known. A longer row has a micro-batch to itself.
        keeps_gathered: Whether stage 3 gathers the weights once a step, and keeps them. DPO's reference is counted too.
        reduces_once: Whether stages 2 and 3 add up a step's full gradients on the rank, and reduce them once.
    """

    tokens: int = 0
    keeps_gathered: bool = False
    reduces_once: bool = False

    @classmethod
    def of(cls, setup: TrainingSetup) -> "Room":
        """The room that a setup has spent."""
        return cls(setup.token_budget, setup.keeps_gathered, setup.reduces_once)

    def spent_in(self, setup: TrainingSetup) -> TrainingSetup:
        """The setup as it runs with this room."""
        return replace(
            setup, token_budget=self.tokens, keeps_gathered=self.keeps_gathered, reduces_once=self.reduces_once
        )


def room_for(setup: TrainingSetup, device_bytes: float) -> Room:
    """Spends a device's spare memory: on a micro-batch of a useful size, on weights, on gradients, then on more tokens.

    Args:
        setup: How the job runs.
        device_bytes: The total memory of the smallest device. On CPUs, a rank's share of its host's.
    """
    if not setup.has_known_memory:
        return Room()
    limit = device_bytes * (GPU_SHARE if setup.cuda else CPU_SHARE)
    if setup.job.script:  # it may hold a teacher, or generate, or have longer rows than it says
        limit /= 2

    room = _with_most_tokens(Room(), setup, limit, FIRST_TOKENS)
    if setup.offload == "none" and setup.stage == 3 and not setup.decides_gathering:
        gathering = replace(room, keeps_gathered=True)
        if _fits(gathering, setup, limit):
            room = gathering

    largest = _with_most_tokens(room, setup, limit, MOST_GPU_TOKENS)
    reduces_each_micro_batch = setup.stage >= 2 and setup.layout.dp_shard > 1
    if setup.offload == "none" and reduces_each_micro_batch and _may_have_several_micro_batches(largest, setup):
        reducing = replace(room, reduces_once=True)
        if _fits(reducing, setup, limit):
            return _with_most_tokens(reducing, setup, limit, MOST_GPU_TOKENS)
    return largest


def _with_most_tokens(room: Room, setup: TrainingSetup, limit: float, most: int) -> Room:
    """The room with the largest micro-batch that fits, if the job leaves its size open."""
    if not setup.fills_memory:
        return room
    cp = setup.layout.cp
    most = cp * min(most, MOST_GPU_TOKENS if setup.cuda else MOST_CPU_TOKENS)
    most = min(most, setup.most_step_tokens)
    largest = replace(room, tokens=most)
    if _fits(largest, setup, limit):
        return largest
    smaller = [replace(room, tokens=cp * tokens) for tokens in _TOKEN_STEPS if cp * tokens < most]
    fitting = bisect_left(smaller, True, key=lambda candidate: not _fits(candidate, setup, limit))
    return smaller[fitting - 1] if fitting else room


def _fits(room: Room, setup: TrainingSetup, limit: float) -> bool:
    if room == Room(room.tokens) and room.tokens < setup.length:  # a longer row runs alone, as it would with no room
        setup = setup.with_length(room.tokens)
    return device_memory(room.spent_in(setup)).total <= limit


def _may_have_several_micro_batches(room: Room, setup: TrainingSetup) -> bool:
    with_longest_rows = setup.with_length(setup.length)
    return micro_batches(room.spent_in(with_longest_rows)).number > 1
