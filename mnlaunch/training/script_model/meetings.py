"""Lets one rank get the full weights while the others run other lines of the script, or have reached its end.

Gathering needs every rank. So wherever a rank would wait for the others anyway, it first tells them where it is, and
helps those that want weights. Such places are a collective, a call of the Trainer, and the end of a callback or of the
script. The ranks talk through torch's store, since a collective could be matched with one of the script's own.
"""

import json
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from mnlaunch.compat.torch import collectives
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.script_checks import refusal

_SHORTEST_PAUSE = 0.0002  # seconds
_LONGEST_PAUSE = 0.1


class Arrival(NamedTuple):
    """What one rank says at a meeting.

    Attributes:
        place: Where it is in the script.
        detail: Anything else that the others need to know.
        wish: The weights that it wants, as `serve` takes them.
        can_go_alone: Whether it goes on at once if the others are somewhere else.
    """

    rank: int
    place: str = ""
    detail: Any = None
    wish: Any = None
    can_go_alone: bool = False


class Meetings:
    """The meetings of one script. All ranks must make it, and later call `end`.

    Args:
        serve: A collective that is given the wishes of a meeting, by rank.
        patience: The seconds that a rank waits for the others, except at the end of the script.
    """

    def __init__(self, mesh: Mesh, serve: Callable[[dict[int, Any]], None], patience: float) -> None:
        self._rank = mesh.rank
        self._world_size = mesh.world_size
        self._serve = serve
        self._patience = patience
        token = mesh.gather(secrets.token_hex(8))[0]
        self._store: Any = dist.PrefixStore(f"mnlaunch-{token}", collectives.default_store())
        self._count = 0
        self._process = os.getpid()
        self._watches_collectives = True
        self._stop_watching = collectives.watch_world(self._before_collective, mesh.batch.group)

    @contextmanager
    def at_collectives(self, meets: bool) -> Iterator[None]:
        """Inside, the ranks meet before each collective, or not. They need not while all run the Trainer's code."""
        before = self._watches_collectives
        self._watches_collectives = meets
        try:
            yield
        finally:
            self._watches_collectives = before

    def ask_for(self, wish: Any) -> None:
        """Returns once the ranks have served this wish."""
        self._meet(Arrival(self._rank, wish=wish), self._patience)

    def wait_for_all(self, place: str, detail: Any = None) -> list[Arrival]:
        """Serves the other ranks until each has come to a place where it waits too. Returns where they are."""
        return self._wait(Arrival(self._rank, place, detail), self._patience)

    def look_for_others(self, place: str, detail: Any = None) -> list[Arrival]:
        """Returns where each rank is, for a call that the ranks make together if they can, and otherwise alone."""
        while True:
            arrivals = self._meet(Arrival(self._rank, place, detail, can_go_alone=True), self._patience)
            if not any(arrival.wish for arrival in arrivals):
                return arrivals

    def end(self, has_failed: bool) -> None:
        """Serves the other ranks until their script has ended too. A rank that has failed does not wait."""
        try:
            if has_failed:
                return
            own = Arrival(self._rank, "the end of the script")
            if all(arrival.place == own.place for arrival in self._wait(own, math.inf)):
                self._leave_store()
        finally:
            self._stop_watching()

    def _leave_store(self) -> None:
        """The store may live in rank 0's process, which must then outlast the others' last read."""
        self._store.add("left", 1)
        if self._rank == 0:
            _poll(lambda: self._store.add("left", 0) == self._world_size, self._patience)

    def _before_collective(self) -> None:
        if self._watches_collectives:
            self.wait_for_all("a collective")

    def _wait(self, own: Arrival, patience: float) -> list[Arrival]:
        while True:
            arrivals = self._meet(own, patience)
            if not any(arrival.wish or arrival.can_go_alone for arrival in arrivals):
                return arrivals

    def _meet(self, own: Arrival, patience: float) -> list[Arrival]:
        if os.getpid() != self._process:
            message = "A worker process uses the model, whose weights only the ranks themselves can gather."
            raise refusal(message, "use the model in the script's own process, without num_proc or data workers.")
        self._count += 1
        store = self._store
        store.append(f"arrivals-{self._count}", json.dumps(own) + "\n")
        store.add(f"count-{self._count}", 1)
        if not _poll(lambda: store.add(f"count-{self._count}", 0) == self._world_size, patience):
            message = f"Rank {self._rank} has waited {patience:.0f} s for the others, which hold parts of the model."
            raise refusal(message, "let the others wait in accelerator.wait_for_everyone(), or raise ddp_timeout.")
        lines = store.get(f"arrivals-{self._count}").splitlines()
        if self._rank == 0:  # all have read the meeting before
            store.delete_key(f"arrivals-{self._count - 1}")
            store.delete_key(f"count-{self._count - 1}")

        arrivals = sorted((Arrival(*json.loads(line)) for line in lines), key=lambda arrival: arrival.rank)
        wishes = {arrival.rank: arrival.wish for arrival in arrivals if arrival.wish}
        if wishes:
            with self.at_collectives(False):
                self._serve(wishes)
        return arrivals


def _poll(is_done: Callable[[], bool], patience: float) -> bool:
    """Whether it came true in time. The store's own `wait` would keep signals and NCCL's monitor out."""
    began = time.monotonic()
    while not is_done():
        waited = time.monotonic() - began
        if waited > patience:
            return False
        time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
    return True
