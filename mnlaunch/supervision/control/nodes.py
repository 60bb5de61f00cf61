"""A command's end of the control files: finds the nodes that run in an output_dir, and asks something of them."""

import contextlib
import os
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from mnlaunch.findings import Failure, Finding
from mnlaunch.runtime.blocking import in_thread
from mnlaunch.supervision.control.files import Action, Answer, ControlFiles, NodeState, Request, user_name
from mnlaunch.supervision.control.mailbox import job_label
from mnlaunch.supervision.lease import BEAT_SECONDS

T = TypeVar("T")
Say = Callable[[str], None]

STORAGE_SECONDS = 30
TAKING_SECONDS = 20  # for a node to take a request
SILENCE_SECONDS = 120  # after that, since a large save can hold up all other writes
_WATCH_SECONDS = 2.5 * BEAT_SECONDS
_POLL_SECONDS = 0.2
_BEGUN = {
    "save": "Saving after the present step.",
    "stop": "Saving after the present step, then stopping.",
    "stop-now": "Stopping without a new checkpoint.",
}


def on_storage(folder: Path, call: Callable[[], T]) -> T:
    """Calls a function that uses this folder. Raises Failure if the storage does not answer, or refuses."""
    try:
        return in_thread(call).result(STORAGE_SECONDS)
    except TimeoutError:
        message = f"The file system has not answered for {STORAGE_SECONDS} s."
        raise Failure(Finding("storage-hung", message, "check this machine's mounts.", file=str(folder))) from None
    except PermissionError:
        raise not_the_owner("another user", folder) from None
    except OSError as problem:
        message = f"Cannot use it: {problem.strerror}."
        raise Failure(Finding("file-unreadable", message, "try again on node 0.", file=str(folder))) from None


def not_the_owner(owner: str, folder: Path) -> Failure:
    message = f"The run there belongs to {owner}, and you are {user_name(os.geteuid())}."
    return Failure(Finding("not-owner", message, "run the command as the user who started it.", file=str(folder)))


@dataclass
class Node:
    """A process that runs one node of a job, as far as its control files tell."""

    files: ControlFiles
    state: NodeState
    has_ended: bool = False
    _changed: float = field(default_factory=time.monotonic)

    def refresh(self) -> None:
        try:
            state = self.files.read_state()
        except FileNotFoundError:
            self.has_ended = True
            return
        if state and state != self.state:
            self.state = state
            self._changed = time.monotonic()
        self.has_ended = self.state.beat.has_ended_here

    @property
    def silent_seconds(self) -> float:
        """Since this process last saw its state change. That needs no agreement between clocks."""
        return time.monotonic() - self._changed

    @property
    def is_ours(self) -> bool:
        """A container may have another id for its user than the storage has."""
        return os.geteuid() in (self.state.user, self.files.state.stat().st_uid)

    def __str__(self) -> str:
        return f"Node {self.state.node} (pid {self.state.beat.pid} on {self.state.beat.host})"


def running_nodes(output_dir: Path) -> list[Node]:
    """The nodes that run in an output_dir, lowest first. One that is frozen counts only if it is on this machine."""
    nodes = on_storage(output_dir, partial(_listed, output_dir))
    fresh = [node for node in nodes if abs(node.state.beat.age) < _WATCH_SECONDS]
    if fresh or not nodes:
        return fresh

    # They were killed, or their clock differs from ours.
    beats = [node.state.beat for node in nodes]
    time.sleep(_WATCH_SECONDS)
    running = []
    for node, beat in zip(nodes, beats, strict=True):
        on_storage(output_dir, node.refresh)
        if not node.has_ended and (node.state.beat != beat or beat.is_local):
            running.append(node)
    return running


def _listed(output_dir: Path) -> list[Node]:
    nodes = []
    for files in ControlFiles.all_in(output_dir):
        with contextlib.suppress(FileNotFoundError):
            state = files.read_state() or files.read_state()  # the first may have met a write
            if state and not state.beat.has_ended_here:
                nodes.append(Node(files, state))
    return sorted(nodes, key=lambda node: node.state.node)


def nodes_of(output_dir: Path, job_name: str | None) -> list[Node]:
    """The running nodes of the job with this name, or with None of any job. Raises Failure if they are another's."""
    nodes = running_nodes(output_dir)
    named = [node for node in nodes if job_name is None or node.state.job == job_label(job_name)]
    if nodes and not named:
        message = f"The job that runs there is named {nodes[0].state.job}, and not {job_name}."
        fix = "give that job's file, or this folder in place of a job file."
        raise Failure(Finding("output-in-use", message, fix, file=str(output_dir)))

    def owned() -> list[Node]:
        found = []
        for node in named:
            with contextlib.suppress(FileNotFoundError):
                if not node.is_ours:
                    raise not_the_owner(user_name(node.state.user), output_dir)
                found.append(node)
        return found

    return on_storage(output_dir, owned)


@dataclass
class Asking:
    """One request, from its writing to its answer.

    Attributes:
        timeout: Seconds to wait for the answer.
        straggler_seconds: Seconds to wait for the other nodes to stop, once the first has.
        slurm_job: As in `Request`.
    """

    output_dir: Path
    action: Action
    timeout: float
    say: Say
    straggler_seconds: float = 60
    slurm_job: str = ""
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def of(self, nodes: Sequence[Node]) -> str:
        """Returns what the run says once it has done it. Raises Failure otherwise.

        Every node is told to stop, since those in preflight would not hear it from node 0.
        """
        nodes = nodes[:1] if self.action == "save" else nodes
        try:
            self._await_answers(nodes)
        finally:
            with contextlib.suppress(Failure):
                on_storage(self.output_dir, partial(self._sign_off, nodes))
        # Node 0's is the run's answer. A spare node only says that it had no ranks.
        asked = [node for node in nodes if self._has_taken(node)]
        if not asked and all(node.has_ended for node in nodes):
            raise self._failure("not-running", "The run ended before it got the request.", "see `mnlaunch status`.")
        lead = (asked or nodes)[0]
        answer = self._answer_of(lead)
        if answer is None:
            message = f"{lead} does not answer: it has been killed or is frozen, or its storage is."
            raise self._failure("run-unresponsive", message, "see `mnlaunch status`, and look at that process.")
        if not answer.ok:
            raise self._failure("not-saved", answer.text, "see `mnlaunch status` and `mnlaunch logs`.")
        return answer.text

    def _await_answers(self, nodes: Sequence[Node]) -> None:
        deadline = time.monotonic() + self.timeout
        taking_deadline = time.monotonic() + TAKING_SECONDS
        has_begun = has_answer = False
        waiting = list(nodes)
        while waiting:
            if time.monotonic() > deadline:
                if has_answer or not has_begun:
                    return
                message = f"The run has taken the request, and has not carried it out in {self.timeout:g} s."
                fix = "it still will: see `mnlaunch status`. `mnlaunch stop --now` ends the run without a save."
                raise self._failure("run-unresponsive", message, fix)
            for node in waiting:
                on_storage(self.output_dir, partial(self._exchange, node))
            asked = [node for node in nodes if self._has_taken(node)]
            if asked and not has_begun:
                has_begun = True
                self.say(_BEGUN[self.action])
            if not has_answer and self._answer_of(nodes[0]):
                has_answer = True
                deadline = time.monotonic() + self.straggler_seconds
            waiting = [node for node in waiting if self._is_worth_waiting_for(node, taking_deadline)]
            time.sleep(_POLL_SECONDS if waiting else 0)

    def _exchange(self, node: Node) -> None:
        """The request is written until it is taken, since another command may write over it."""
        node.refresh()
        if not node.has_ended and not self._has_taken(node):
            with contextlib.suppress(FileNotFoundError):
                node.files.write_request(Request(id=self._id, action=self.action, slurm_job=self.slurm_job))

    def _is_worth_waiting_for(self, node: Node, taking_deadline: float) -> bool:
        if node.has_ended or self._answer_of(node):
            return False
        if self._has_taken(node):
            return node.silent_seconds < SILENCE_SECONDS
        return time.monotonic() < taking_deadline

    def _sign_off(self, nodes: Sequence[Node]) -> None:
        """Lets the nodes that have answered exit, and takes the request back from the others."""
        for node in nodes:
            with contextlib.suppress(FileNotFoundError):
                node.files.write_request(Request(id=self._id, action="heard") if self._answer_of(node) else None)

    def _has_taken(self, node: Node) -> bool:
        return self._id in node.state.answers

    def _answer_of(self, node: Node) -> Answer | None:
        return node.state.answers.get(self._id)

    def _failure(self, code: str, message: str, fix: str) -> Failure:
        return Failure(Finding(code, message, fix, file=str(self.output_dir)))
