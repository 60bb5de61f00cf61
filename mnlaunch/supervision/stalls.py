"""A rank's state, and what all ranks' states tell: whether the run has stalled, and which rank is to blame."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# Busy ranks that move no data may be tokenising or flushing a file, or may never end: they get this many time-outs.
BUSY_PATIENCE = 10
# Ranks that move data may be loading or saving a large model, or may poll a file for ever.
IO_PATIENCE = 30
_SHORTEST_TIMEOUT = 2  # states come twice a second
_BUSY_CPU = 0.05  # of one core
_BUSY_BYTES = 100_000  # a second


@dataclass(frozen=True)
class LayerTimes:
    """Totals over the forward calls of the few linear layers that a rank times.

    Attributes:
        work: Multiply-adds, which grow with the tokens in the rank's micro-batches.
        device_seconds: From each call's start to its end on the GPU. Zero on a CPU.
        launch_seconds: What the host took to enqueue the calls. Zero on a CPU.
    """

    calls: int = 0
    work: int = 0
    device_seconds: float = 0
    launch_seconds: float = 0

    @property
    def work_per_call(self) -> float:
        return self.work / max(self.calls, 1)

    def since(self, earlier: "LayerTimes") -> "LayerTimes":
        """The totals over the calls that came after `earlier`."""
        return LayerTimes(
            self.calls - earlier.calls,
            self.work - earlier.work,
            self.device_seconds - earlier.device_seconds,
            self.launch_seconds - earlier.launch_seconds,
        )


@dataclass
class RankState:
    """What is known of one rank at one moment. Counters only grow, so a state that is lost or late does no harm."""

    # From the rank itself:
    phase: str = "starting"  # starting | training | evaluating | saving | finishing
    step: int | None = None  # the last one completed, where a Trainer tells
    events: int = 0  # Trainer callbacks so far
    collectives: dict[str, int] = field(default_factory=dict)  # entered so far, by process group
    waiting: bool = False  # in a collective
    place: str = ""  # the innermost Python frame
    moves: int = 0  # how often the stack was seen to change
    samples: int = 0  # how often the main thread was sampled during training
    waiting_samples: int = 0  # those of them that found it in a collective
    layers: LayerTimes = LayerTimes()
    # From its agent, over the rank and its children:
    process: str = "running"  # running | stopped | silent | exited
    cpu_seconds: float = 0
    bytes_moved: int = 0
    log_bytes: int = 0
    in_disk_sleep: bool = False  # the kernel's state D

    @property
    def collective_count(self) -> int:
        """The collectives that the rank has entered, in all its process groups."""
        return sum(self.collectives.values())

    @property
    def progress(self) -> tuple[int, int, bool]:
        """A value that changes whenever the rank advances: by a callback, a collective or its exit."""
        return self.events, self.collective_count, self.process == "exited"

    @property
    def waits_for_storage(self) -> bool:
        """Whether the rank seems blocked on a file.

        A network file system sends a file in close() or fsync(), while no counter of the process moves.
        """
        if self.waiting or self.process in ("stopped", "exited"):
            return False
        return self.phase == "saving" or (self.in_disk_sleep and self.phase != "training")

    def with_measurements_of(self, other: "RankState") -> "RankState":
        """This state, with the fields that the agent measures taken from `other`."""
        measured = ("process", "cpu_seconds", "bytes_moved", "log_bytes", "in_disk_sleep")
        return replace(self, **{name: getattr(other, name) for name in measured})


States = Mapping[int, RankState]  # by rank


class _Observation(NamedTuple):
    time: float
    state: RankState


class StallWatch:
    """Decides when a run has stalled, from the last time at which any rank showed each of three signs of life.

    A rank *advances* by a step, a collective or its exit. It *progresses* if it advances or moves data. It is *busy*
    if it progresses, computes, prints or waits for storage.
    """

    def __init__(self, timeout: float, now: float) -> None:
        self.timeout = max(timeout, _SHORTEST_TIMEOUT)
        self._window = timeout / 5
        self._observations: dict[int, _Observation] = {}
        self._advanced = now
        self._progressed = now
        self._busy = now

    def observe(self, rank: int, state: RankState, now: float, *, ahead: bool = False) -> None:
        """Takes a rank's latest state. `ahead` says that it has entered more collectives than a peer."""
        last = self._observations.get(rank)
        if last is None or state.progress != last.state.progress:
            self._observations[rank] = _Observation(now, state)
            self._advanced = self._progressed = self._busy = now
            return
        elapsed = now - last.time
        if elapsed < self._window:  # averaged, so that a monitoring thread's bursts do not pass for work
            return
        self._observations[rank] = _Observation(now, state)

        # NCCL spins while it waits, and so does a loop that a step never leaves: neither is work.
        may_spin = state.waiting or ahead or state.phase == "training"
        if may_spin and state.moves == last.state.moves:
            return
        moved_data = state.bytes_moved - last.state.bytes_moved > _BUSY_BYTES * elapsed
        if moved_data and state.phase != "training":
            self._progressed = max(self._progressed, last.time)
            self._busy = max(self._busy, last.time)
            return
        computed = state.cpu_seconds - last.state.cpu_seconds > _BUSY_CPU * elapsed
        printed = state.log_bytes > last.state.log_bytes
        if computed or printed or (state.waits_for_storage and not self._is_any_stopped()):
            self._busy = max(self._busy, last.time)

    def _is_any_stopped(self) -> bool:
        return any(observation.state.process == "stopped" for observation in self._observations.values())

    def waited(self, now: float) -> float:
        """Seconds since any rank advanced."""
        return now - self._advanced

    def quiet_for(self, now: float) -> float:
        """Seconds since any rank progressed."""
        return now - self._progressed

    def stalled(self, now: float) -> bool:
        """Whether the ranks have been without one of the three signs of life for longer than it is waited for."""
        if self.waited(now) > IO_PATIENCE * self.timeout:
            return True
        return now - self._busy > self.timeout or self.quiet_for(now) > BUSY_PATIENCE * self.timeout


class Standings(NamedTuple):
    """The ranks that have entered fewer collectives than a peer in some group, and those that have entered more."""

    behind: set[int]
    ahead: set[int]


def behind_and_ahead(states: States) -> Standings:
    """Compares the ranks' counts of collectives within each process group."""
    groups: dict[str, dict[int, int]] = {}
    for rank, state in states.items():
        for group, count in state.collectives.items():
            groups.setdefault(group, {})[rank] = count
    behind: set[int] = set()
    ahead: set[int] = set()
    for counts in groups.values():
        least = min(counts.values())
        most = max(counts.values())
        behind |= {rank for rank, count in counts.items() if count < most}
        ahead |= {rank for rank, count in counts.items() if count > least}
    return Standings(behind, ahead)


def culprits(states: States) -> list[int]:
    """The ranks that the others wait for. Empty if nothing sets one apart."""

    def whose_process_is(process: str) -> set[int]:
        return {rank for rank, state in states.items() if state.process == process}

    if stopped := whose_process_is("stopped"):
        return sorted(stopped)
    behind, ahead = behind_and_ahead(states)
    last = behind - ahead  # a rank that is behind in one group and ahead in another is itself waiting
    not_waiting = {rank for rank, state in states.items() if not state.waiting}
    most_likely_first = (
        last & not_waiting,
        whose_process_is("silent"),
        not_waiting - whose_process_is("exited"),
        last,
        behind,
        not_waiting,
    )
    for suspects in most_likely_first:
        sets_apart = len(suspects) < len(states) or len(states) == 1
        if suspects and sets_apart:
            return sorted(suspects)
    return []
