"""Orders the errors of a scan, so that the likeliest first cause comes before what followed from it."""

from typing import get_args

from mnlaunch.explain.catalogue import Kind
from mnlaunch.explain.events import LogEvent
from mnlaunch.explain.scan import Scan

# A lower tier says more about the cause. Some errors fall between two kinds.
_TIERS: dict[str, float] = {kind: tier for tier, kind in enumerate(get_args(Kind))}
_WARNING_TIER = _TIERS["place"] + 0.5  # a warning may have had no effect
_BARE_NCCL_ERROR_TIER = _TIERS["symptom"] + 0.25  # it only says that NCCL failed; any other symptom says more
_LOGGED_ERROR_TIER = _TIERS["symptom"] + 0.5  # healthy runs log errors too

# The most telling first.
_CONSEQUENCES = ("peer-lost", "nccl-error", "stopped", "rank-failed", "traceback-cut-off", "unknown-error")

# A process often crashes while it shuts down after one of these, or after an exception.
_BEFORE_A_CRASH = ("cuda-error", "nccl-failed", "collective-timeout")


def ranked(scan: Scan) -> list[LogEvent]:
    """Each distinct error of all the logs once. Earlier attempts come first only if the last one raised nothing."""
    last = _rank_attempt([event for event in scan.events if not event.superseded])
    earlier = _rank_attempt([event for event in scan.events if event.superseded])
    if any(event.raised for event in last):
        return last + earlier
    return earlier + last


def _rank_attempt(attempt: list[LogEvent]) -> list[LogEvent]:
    events = sorted(_merged(_in_time_order(attempt)), key=_sort_key)
    if len(events) < 2:
        return events
    first, second, *rest = events
    if first.signature.code == "rank-crashed" and any(_led_to(event, first) for event in events[1:]):
        events = [second, first, *rest]
    if earlier := _earlier_error_that_explains(events) or _earlier_error_of_other_ranks(events):
        events.remove(earlier)
        events.insert(0, earlier)
    return events


def _earlier_error_that_explains(events: list[LogEvent]) -> LogEvent | None:
    """An error that a job may survive, but from which the one at the head of `events` follows."""
    head = events[0]
    timeline = _timeline(events)
    for event in timeline[: timeline.index(head)]:
        if head.signature.code in event.signature.explains and not event.survived:
            return event
    return None


def _timeline(events: list[LogEvent]) -> list[LogEvent]:
    return _in_time_order(sorted(events, key=lambda event: event.position))


def _earlier_error_of_other_ranks(events: list[LogEvent]) -> LogEvent | None:
    """An unknown exception that came before the known cause at the head of `events`, on other ranks.

    A rank that went on to report the known cause survived its earlier error. Another rank may not have.
    """
    cause = events[0]
    if cause.signature.kind != "cause" or not cause.raised:
        return None
    timeline = _timeline(events)
    for event in timeline[: timeline.index(cause)]:
        ranks = event.origin.ranks
        if event.signature.kind == "unknown" and event.raised and ranks and ranks.isdisjoint(cause.origin.ranks):
            return event
    return None


def _led_to(event: LogEvent, crash: LogEvent) -> bool:
    """Judged within one file only: between files the order may be just that of the arguments."""
    is_earlier = event.position.file_number == crash.position.file_number and event.position < crash.position
    is_error = event.signature.kind == "unknown" or event.signature.code in _BEFORE_A_CRASH
    return is_earlier and is_error and event.raised and not event.survived


def _sort_key(event: LogEvent) -> tuple[float, int]:
    if event.signature.kind == "consequence":
        return _tier(event), _CONSEQUENCES.index(event.signature.code)
    return _tier(event), 0


def _tier(event: LogEvent) -> float:
    kind = event.signature.kind
    if not event.raised and kind == "unknown":
        return _LOGGED_ERROR_TIER
    if not event.raised:
        return max(_TIERS[kind], _WARNING_TIER)
    if kind == "symptom" and event.signature.code == "nccl-error":
        return _BARE_NCCL_ERROR_TIER
    return _TIERS[kind]


def _in_time_order(events: list[LogEvent]) -> list[LogEvent]:
    """Within a file, the order of its lines. Between files, that of the time stamps, if all have them."""
    latest_in_file: dict[int, str] = {}
    times: dict[LogEvent, str] = {}
    for event in events:
        file = event.position.file_number
        latest_in_file[file] = max(latest_in_file.get(file, ""), event.stamp or "")
        times[event] = latest_in_file[file]
    if not all(times.values()):
        return events
    return sorted(events, key=lambda event: (times[event], event.position))


def _merged(events: list[LogEvent]) -> list[LogEvent]:
    """The first event of each error, with the origins of the same error in the other files."""
    first_by_key: dict[str | bytes, LogEvent] = {}
    seen_positions = set()
    for event in events:
        if event.position in seen_positions:  # a line can fit a signature that needs a clue, and a wider one too
            continue
        seen_positions.add(event.position)
        first = first_by_key.setdefault(event.key, event)
        first.origin.update(event.origin)
        first.raised |= event.raised
    return list(first_by_key.values())
