"""What the nodes and preflight's coordinator say to each other. A request is followed by its reply."""

from mnlaunch.preflight.collective import WorkerState
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.probes import Target
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.preflight.storage import Output
from mnlaunch.runtime.messages import Message


class Hello(Message):
    facts: Facts
    seconds: float  # how much longer the node will wait
    collective: bool


class Status(Message):
    text: str


class Outcome(Message):
    report: PreflightReport


class Reach(Message):
    targets: list[Target]


class Reached(Message):
    failures: list[str]  # one for each target, empty where all went well


class FindRoutes(Message):
    peers: list[str]


class RoutesFound(Message):
    sources: list[str]  # for each peer, the address that this node would send from


class Download(Message):
    target: Target


class Downloaded(Message):
    bytes_per_s: float


class WriteMark(Message):
    name: str
    keep: bool


class MarkWritten(Message):
    output: Output


class FindMark(Message):
    name: str


class MarkFound(Message):
    found: bool


class RemoveMark(Message):
    pass


class StartWorker(Message):
    interface: str
    address: str  # of node 0's store
    port: int
    world: int
    groups: dict[str, list[list[int]]]  # by parallel axis


class PollWorker(Message):
    seconds: float


class WorkerStatus(Message):
    state: WorkerState


class Acknowledged(Message):
    """The reply to a request that has no result."""
