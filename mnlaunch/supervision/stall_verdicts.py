"""What is said of ranks that do not get on: who waits where, and for whom."""

import re
import sysconfig
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from mnlaunch.findings import Finding
from mnlaunch.supervision.stalls import RankState, States, behind_and_ahead
from mnlaunch.supervision.verdict import RESUME, Topology, Verdict, lines, when

Stacks = Mapping[int, list[str]]  # by rank; innermost frame first, each as "file:line in function"
Places = Mapping[str, list[int]]  # the ranks that are at each place in the code

_FRAMES_SHOWN = 8
_PLACES_SHOWN = 4
_PROCESS_WORDS = {"stopped": "stopped (SIGSTOP, or a debugger)", "silent": "not responding"}
_STUCK_FIX = "fix what blocks it there. If it only needs longer, raise supervise.stall_timeout."
_STARTER = re.compile(r"runpy|mnlaunch/(training/rank|training/user_script|job/script)\.py")
_LIBRARY_FOLDERS = (f"{Path(__file__).parents[1]}/", f"{sysconfig.get_path('stdlib')}/", "<")
_COLLECTIVE = re.compile(r"/torch/distributed/distributed_c10d\.py:\d+ in ([a-z]\w*)")


def stalled(culprits: list[int], seconds: float, stacks: Stacks, topology: Topology, states: States) -> Verdict:
    """The verdict on a run that has made no progress for `seconds`. `culprits` are the ranks that others wait for."""
    places = _places(stacks)
    if _is_mismatch(places, states):
        return _mismatch(places, seconds, topology, states)
    shown = culprits[0] if culprits else 0
    state = states[shown]
    headline, fix = _headline_and_fix(culprits, state, topology, states)
    message = [f"{headline} No progress for {seconds:.0f} s."]

    if frames := _worth_showing(stacks.get(shown) or [state.place]):
        message.append(f"Stack of rank {shown}, innermost first:")
        message += [f"  {frame}" for frame in frames]
    other_places = {place: ranks for place, ranks in places.items() if shown not in ranks}
    message += _place_lines(other_places, topology)
    if state.place:
        message.append(f"Log: {topology.log_of(shown)}")
    else:  # the rank never reported, so it has no log of its own
        node = topology.node_of(shown)
        message.append(f"Log: {topology.logs[node].launcher(node)}")

    finding = Finding("rank-stalled", "\n".join(message), fix, nodes=topology.hosts_of(culprits))
    return Verdict("failed", [finding], state.step, retry=True)


def _headline_and_fix(culprits: list[int], state: RankState, topology: Topology, states: States) -> tuple[str, str]:
    """`state` is the first culprit's, or else rank 0's."""
    if not culprits:
        if all(other.waiting for other in states.values()):
            fix = "suspect the network, or collectives that differ between ranks: run `mnlaunch preflight`."
            return f"All ranks wait in a collective {when(state)}, and none is behind.", fix
        return f"All ranks are stuck {when(state)}, and none is behind.", _STUCK_FIX
    verb = "is" if len(culprits) == 1 else "are"
    headline = f"{topology.name(culprits)} {verb} {_PROCESS_WORDS.get(state.process, 'stuck')} {when(state)}"
    if len(culprits) < len(states):
        headline += "; the other ranks wait"
    if state.process == "stopped":
        return f"{headline}.", f"find what stopped it. Then {RESUME}"
    return f"{headline}.", _STUCK_FIX


def _is_mismatch(places: Places, states: States) -> bool:
    """Whether the ranks have called different collectives.

    Ranks that make the same calls cannot wait in a circle, nor in different collectives after equally many.
    """
    if len(places) < 2 or not all(state.waiting and state.process == "running" for state in states.values()):
        return False
    behind, ahead = behind_and_ahead(states)
    if behind:
        return behind <= ahead
    counts = {state.collective_count for state in states.values()}
    return len(counts) == 1 and all(place.startswith("in ") for place in places)


def _mismatch(places: Places, seconds: float, topology: Topology, states: States) -> Verdict:
    head = f"The ranks wait for each other in different collectives {when(states[0])}. No progress for {seconds:.0f} s."
    fix = (
        "make these calls on every rank, and not under `if rank == 0`. With sharded weights, save_model(), "
        "save_pretrained(), evaluate() and generate() need all ranks; only one of them writes."
    )
    message = lines(head, *_place_lines(places, topology), f"Stacks: {topology.logs[0].stack(0)} and the others'")
    finding = Finding("collective-mismatch", message, fix)
    return Verdict("failed", [finding], states[0].step, retry=True, fingerprint=repr(sorted(places)))


def _places(stacks: Stacks) -> Places:
    places: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        if frames := _own_frames(stack):
            places.setdefault(_place(frames), []).append(rank)
    return places


def _place(frames: list[str]) -> str:
    """Where a rank is: in which collective, and from which line of the user's own code."""
    collectives = [match[1] for match in map(_COLLECTIVE.search, frames) if match]
    place = f"in {collectives[-1]}" if collectives else f"at {_short(frames[0])}"
    users_depth = next((depth for depth, frame in enumerate(frames) if _is_users(frame)), 0)
    if users_depth > 0:
        called = frames[users_depth - 1].rpartition(" in ")[2]
        place += f", under {called}() from {frames[users_depth]}"
    return place


def _place_lines(places: Places, topology: Topology) -> list[str]:
    """The places with the fewest ranks come first, since those are the odd ones."""
    rarest = sorted(places, key=lambda place: len(places[place]))[:_PLACES_SHOWN]
    return [f"{topology.name(places[place])}: {place}" for place in rarest]


def busy_without_progress(
    ranks: list[int], seconds: float, limit: float, moves_data: bool, topology: Topology, states: States
) -> Finding:
    """The warning about ranks that have kept the run waiting for `seconds`, but are at work.

    Args:
        ranks: Empty if none stands out.
        limit: After how many seconds the run will be ended.
    """
    if ranks:
        state = states[ranks[0]]
        who = topology.name(ranks).replace("Rank", "rank", 1)
    else:
        state = states[0]
        who = "the ranks"
    verb = "is" if len(ranks) == 1 else "are"
    if state.waits_for_storage:
        doing = "saving" if state.phase == "saving" else "waiting for storage"
        cause = "slow storage"
    else:
        doing = "reading or writing" if moves_data else "busy"
        cause = "loading or tokenising"
    if state.place:
        doing += f" at {state.place}"
    message = f"No progress for {seconds:.0f} s, but {who} {verb} {doing}."
    fix = f"none, if that is {cause}. If it needs over {limit:.0f} s, raise supervise.stall_timeout."
    return Finding("no-progress", message, fix, "warning", topology.hosts_of(ranks))


def _own_frames(stack: list[str]) -> list[str]:
    """The stack without its outer frames, which start every rank."""
    return [frame for frame in takewhile(lambda frame: not _STARTER.search(frame), stack) if frame]


def _is_users(frame: str) -> bool:
    return "-packages/" not in frame and not frame.startswith(_LIBRARY_FOLDERS)


def _short(frame: str) -> str:
    return re.sub(r".*/(site|dist)-packages/", "", frame)


def _worth_showing(stack: list[str]) -> list[str]:
    """The innermost frames, and the innermost of the user's own code."""
    frames = _own_frames(stack)
    users_beyond = [frame for frame in frames[_FRAMES_SHOWN:] if _is_users(frame)]
    return [_short(frame) for frame in frames[:_FRAMES_SHOWN] + users_beyond[:1]]
