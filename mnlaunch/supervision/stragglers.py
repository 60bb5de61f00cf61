"""Finds a rank that is persistently slower than the others. It does no I/O.

Collectives make a step equally long on all ranks, so a straggler shows in two other ways:

- Its GPU takes longer for the same work. `rank/layer_timer.py` measures that.
- It seldom waits in a collective while the others do. This finds a slow host or data loader, and a slow rank on CPUs.

Longer rows make a rank take longer without making it slow, so both comparisons allow for its amount of work.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median, median_low

from mnlaunch.supervision.stalls import LayerTimes, RankState, States

_WINDOW_SAMPLES = 40  # of the heartbeat's, which takes ten a second
_WINDOW_STEPS = 2
_WINDOWS = 3  # in a row, before a rank is named
_WAITING_GAP = 0.35  # a share of the time
_GPU_SLOWDOWN = 1.3  # healthy GPUs of one model differ by a tenth or so


@dataclass(frozen=True)
class Straggler:
    """A slow rank, with one of the two kinds of evidence.

    Attributes:
        gpu_slowdown: How many times as long as the others its GPU takes for the same work, at least.
        others_wait: The share of their time that the other ranks spend in collectives.
    """

    rank: int
    gpu_slowdown: float | None = None
    others_wait: float | None = None


@dataclass(frozen=True)
class _Window:
    """What one rank did between two of its states."""

    waiting_share: float
    layers: LayerTimes

    @classmethod
    def between(cls, start: RankState, end: RankState) -> "_Window":
        waiting_share = (end.waiting_samples - start.waiting_samples) / (end.samples - start.samples)
        return cls(waiting_share, end.layers.since(start.layers))


class StragglerWatch:
    """Cuts a run into windows of a few seconds, and names each rank that is slow in several in a row."""

    def __init__(self) -> None:
        self._window_start: States = {}
        self._streaks: Counter[int] = Counter()
        self._named: set[int] = set()

    def observe(self, states: States) -> list[Straggler]:
        """Takes all ranks' latest states, and returns the ranks that have just proved slow. Each is named once."""
        if len(states) < 2 or self._window_start.keys() != states.keys():
            self._window_start = dict(states)
            return []
        if not all(_is_long_enough(self._window_start[rank], state) for rank, state in states.items()):
            return []
        windows = {rank: _Window.between(self._window_start[rank], state) for rank, state in states.items()}
        self._window_start = dict(states)

        # A slow GPU also makes the others wait, and is the more exact cause.
        suspects = {suspect.rank: suspect for suspect in [*_waited_for(windows), *_slow_gpus(windows)]}
        self._streaks = Counter({rank: self._streaks[rank] + 1 for rank in suspects})
        proved = [rank for rank in sorted(suspects) if self._streaks[rank] >= _WINDOWS and rank not in self._named]
        self._named.update(proved)
        return [suspects[rank] for rank in proved]


def _is_long_enough(start: RankState, end: RankState) -> bool:
    if end.samples - start.samples < _WINDOW_SAMPLES:
        return False
    if end.step is None:  # a script with no Trainer
        return end.collective_count - start.collective_count >= _WINDOW_STEPS
    return end.step - (start.step or 0) >= _WINDOW_STEPS


def _slow_gpus(windows: Mapping[int, _Window]) -> list[Straggler]:
    """The ranks whose timed layers take longer than the median's, both for each call and for each unit of work.

    Long rows raise only the first figure. Short rows, which leave a part of the GPU idle, raise only the second.
    """
    timed = {rank: window.layers for rank, window in windows.items() if window.layers.device_seconds > 0}
    timed = {rank: layers for rank, layers in timed.items() if layers.work}
    if len(timed) < 2:
        return []
    usual_per_call = median_low(layers.device_seconds / layers.calls for layers in timed.values())
    usual_per_work = median_low(layers.device_seconds / layers.work for layers in timed.values())
    slow = []
    for rank, layers in timed.items():
        # The GPU may have been idle for as long as the host took to launch the kernels.
        busy_seconds = layers.device_seconds - layers.launch_seconds
        slowdown = min(busy_seconds / layers.calls / usual_per_call, busy_seconds / layers.work / usual_per_work)
        if slowdown >= _GPU_SLOWDOWN:
            slow.append(Straggler(rank, gpu_slowdown=slowdown))
    return slow


def _waited_for(windows: Mapping[int, _Window]) -> list[Straggler]:
    """The ranks that spend much more of their time outside collectives than the others, beyond what rows explain."""
    shares = sorted(window.waiting_share for window in windows.values())
    others_wait = median(shares[1:])
    usual_work = median_low(window.layers.work_per_call for window in windows.values())
    slow = []
    for rank, window in windows.items():
        expected_share = 1 - others_wait
        if 0 < usual_work < window.layers.work_per_call:
            # At worst, as in attention, time grows with the square of a row's length.
            expected_share *= (window.layers.work_per_call / usual_work) ** 2
        own_share = 1 - window.waiting_share
        if own_share - expected_share >= _WAITING_GAP:
            slow.append(Straggler(rank, others_wait=others_wait))
    return slow
