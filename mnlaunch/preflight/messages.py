"""What the nodes and preflight's coordinator say to each other. A request is followed by its reply."""

from mnlaunch.preflight.collective import WorkerState
from mnlaunch.preflight.facts import Facts
from mnlaunch.preflight.probes import ProbeTarget
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.preflight.storage import Output
from mnlaunch.runtime.messages import Message


class Hello(Message):
    """A node's first message after the handshake."""

    facts: Facts
    seconds: float  # how much longer the node will wait
    collective: bool  # whether it has a worker for the test collective


class Status(Message):
    """What the coordinator is doing. It comes every second, and so also shows that the coordinator is alive."""

    text: str


class Outcome(Message):
    """The last message of a preflight."""

    report: PreflightReport


class Reach(Message):
    """Dial these addresses, and send a small and a large message to each."""

    targets: list[ProbeTarget]


class Reached(Message):
    """The reply to `Reach`."""

    failures: list[str]  # one for each target, empty where all went well


class FindRoutes(Message):
    """Ask the routing table for the way to these addresses."""

    peers: list[str]


class RoutesFound(Message):
    """The reply to `FindRoutes`."""

    sources: list[str]  # for each peer, the address that this node would send from


class Download(Message):
    """Time a stream from this node."""

    target: ProbeTarget


class Downloaded(Message):
    """The reply to `Download`."""

    bytes_per_s: float


class WriteMark(Message):
    """Write a marker file in output_dir, and with `keep` leave it there."""

    name: str
    keep: bool


class MarkWritten(Message):
    """The reply to `WriteMark`."""

    output: Output


class FindMark(Message):
    """Look for another node's marker file."""

    name: str


class MarkFound(Message):
    """The reply to `FindMark`."""

    found: bool


class RemoveMark(Message):
    """Remove the marker file, and the folders that were made for it."""


class StartWorker(Message):
    """Start the ranks of the test collective, on this interface."""

    interface: str
    address: str  # of node 0's store
    port: int
    world: int
    first_rank: int  # of the node that gets this
    groups: dict[str, list[list[int]]]  # by parallel axis


class PollWorker(Message):
    """Report on the test collective, after waiting up to `seconds` for its end."""

    seconds: float


class WorkerStatus(Message):
    """The reply to `PollWorker`."""

    state: WorkerState


class Acknowledged(Message):
    """The reply to a request that has no result."""
