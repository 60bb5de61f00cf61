"""What a node and its collective worker say to each other, on a Unix socket that the worker's ranks inherit."""

from mnlaunch.runtime.messages import Message


class WorkerReady(Message):
    """The worker has imported torch."""


class ForkRanks(Message):
    """The one order that a worker gets: start this node's ranks, and run the collectives."""

    first_rank: int
    procs: int
    world_size: int
    device: str
    store_address: str
    store_port: int
    groups: dict[str, list[list[int]]]  # by parallel axis
    gloo_beside_nccl: bool
    env: dict[str, str]


class CollectiveNews(Message):
    """Something about one rank. By itself it says only that the rank is making progress."""

    rank: int


class RankForked(CollectiveNews):
    """The rank has a process."""

    pid: int


class PhaseBegun(CollectiveNews):
    """The rank has entered one of `collective.PHASES`."""

    phase: str


class ProductTimed(CollectiveNews):
    """The speed of the rank's matrix product."""

    flops: float


class BusTimed(CollectiveNews):
    """The bus bandwidth, in bytes a second, of each kind of group that the rank is in."""

    speeds: dict[str, float]


class CollectiveError(CollectiveNews):
    """The rank raised an error, or its process ended."""

    error: str
