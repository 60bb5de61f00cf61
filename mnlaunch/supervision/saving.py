"""The coordinator's part in `mnlaunch save`: the ranks agree on a step, save it, and go on. It does no I/O."""

from collections.abc import Callable

from mnlaunch.runtime.messages import Message
from mnlaunch.supervision import messages


class RequestedSaves:
    """Sees one save through at a time. Whoever asks during one gets that one's outcome."""

    def __init__(self, world_size: int, broadcast: Callable[[Message], None]) -> None:
        self._world_size = world_size
        self._broadcast = broadcast
        self._is_under_way = False
        self._offers: dict[int, messages.SaveOffer] = {}  # by rank
        self._steps: dict[int, int | None] = {}  # what each rank has saved

    def hear(self, message: messages.SaveWanted | messages.SaveOffer | messages.SaveReport) -> None:
        match message:
            case messages.SaveWanted() if not self._is_under_way:
                self._is_under_way = True
                self._offers = {}
                self._steps = {}
                self._broadcast(messages.RequestSave())
            case messages.SaveOffer(rank):
                self._offers[rank] = message
                if len(self._offers) == self._world_size:
                    self._choose_step()
            case messages.SaveReport(rank, step):
                self._steps[rank] = step
                if len(self._steps) == self._world_size:
                    self._conclude()

    def _choose_step(self) -> None:
        phases = {offer.phase for offer in self._offers.values()}
        if phases.isdisjoint({"starting", "finishing"}):
            self._broadcast(messages.SaveAt(max(offer.step for offer in self._offers.values())))
            return
        self._broadcast(messages.SaveAt(None))
        if "starting" in phases:
            self._end(False, "No Trainer has begun to take steps, so there is nothing to save.")
        else:
            self._end(False, "Training has ended, so there is no step left to save.")

    def _conclude(self) -> None:
        if None in self._steps.values():
            self._end(False, "Training ended before another step, so there was none to save.")
        else:
            self._end(True, f"All ranks saved a checkpoint at step {self._steps[0]}. The run goes on.")

    def _end(self, is_saved: bool, text: str) -> None:
        self._is_under_way = False
        self._broadcast(messages.SaveOutcome(is_saved, text))
