"""A node's end of `mnlaunch stop` and `mnlaunch save`."""

import contextlib
import errno
import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal

from mnlaunch.configs.kubernetes.names import POD_RETRIES
from mnlaunch.findings import printable
from mnlaunch.supervision.control.files import Answer, ControlFiles, NodeState, Request, control_folder
from mnlaunch.supervision.lease import BEAT_SECONDS, EXPIRY_SECONDS, Beat

# A stop takes the way of a signal. Kubernetes replaces a pod that ends by SIGTERM, and not one that ends by these.
_SIGNALS = {"stop": signal.SIGUSR1, "stop-now": signal.SIGINT}
_POLL_SECONDS = 0.25  # on node 0. The others, which may be thousands, look once a beat
_HEARING_SECONDS = 5  # for a command to read the answer to its stop
_RELAY_SECONDS = 0.5  # and then to pass it on from inside a pod, which ends with this process
_REMOVED_OR_REPLACED = (errno.ENOENT, errno.EACCES, errno.ELOOP)  # the files are then made anew
_ANSWERS_KEPT = 4
_LONGEST_TEXT = 400
_NOT_TRAINING = Answer(ok=False, text="The run is starting or ending, and has no new steps to save.")


def job_label(name: str) -> str:
    """A job's name as the control files hold it."""
    return printable(name)[:200]


class Mailbox:
    """Takes requests for one `mnlaunch run`, in a thread of its own, so that storage that pauses holds up nothing.

    Attributes:
        stop: The request to stop, once there has been one. This process has then been sent a signal.
        on_save: Starts a save, while there are ranks to ask. It is called from the thread.
    """

    def __init__(self, output_dir: Path, job_name: str, node: int, environ: Mapping[str, str]) -> None:
        self.stop: Request | None = None
        self.on_save: Callable[[], object] | None = None
        self._output_dir = output_dir
        self._files = ControlFiles(control_folder(output_dir) / f"node-{node}-{uuid.uuid4().hex}.state")
        self._state = NodeState(
            job=job_label(job_name), node=node, user=os.geteuid(), scheduler=_scheduler(environ), beat=Beat.now()
        )
        self._owner: int | None = None  # of the files, once they exist
        self._made_folders: list[Path] = []
        self._waiting: dict[str, str] = {}  # the action of each request that has no answer yet, by its id
        self._lock = threading.Lock()
        self._news = threading.Event()
        self._closed = False
        self._heard = False
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def open(self) -> None:
        self._thread.start()

    def close(self, outcome: Answer) -> None:
        """Answers the requests to stop with the run's outcome, and removes the files."""
        self._answer(outcome, *_SIGNALS)
        self.answer_saves(_NOT_TRAINING)
        self._closed = True
        self._news.set()
        if self._thread.is_alive():
            self._thread.join(2 * _HEARING_SECONDS if self._state.answers else 1)

    def answer_saves(self, answer: Answer) -> None:
        """Answers every request to save that waits."""
        self._answer(answer, "save")

    def _answer(self, answer: Answer, *actions: str) -> None:
        shortened = Answer(ok=answer.ok, text=printable(answer.text)[:_LONGEST_TEXT])
        with self._lock:
            for request_id, action in list(self._waiting.items()):
                if action in actions:
                    del self._waiting[request_id]
                    self._state.answers[request_id] = shortened
        self._news.set()

    def _serve(self) -> None:
        with contextlib.suppress(OSError):
            self._remove_leftovers()
        while not self._closed:
            self._exchange()
            self._news.wait(BEAT_SECONDS if self._state.node else _POLL_SECONDS)
        if self._state.answers:
            self._await_hearing()
        with contextlib.suppress(OSError):
            self._files.remove()
            for folder in self._made_folders:
                folder.rmdir()

    def _await_hearing(self) -> None:
        deadline = time.monotonic() + _HEARING_SECONDS
        self._exchange()
        while not self._heard and time.monotonic() < deadline:
            time.sleep(0.1)
            self._exchange()
        time.sleep(_RELAY_SECONDS)

    def _exchange(self) -> None:
        """Reads a request, and writes the state if it has changed or is due."""
        try:
            if self._owner is None:
                self._owner = self._create_files()
            if request := self._files.read_request(self._owner):
                self._take(request)
            if self._news.is_set() or not 0 <= self._state.beat.age < BEAT_SECONDS:
                self._news.clear()
                with self._lock:
                    self._state.beat = Beat.now()
                    state = self._state.model_copy(deep=True)
                self._files.write_state(state)
        except OSError as problem:  # storage that fails is the run's to report
            if problem.errno in _REMOVED_OR_REPLACED:
                self._owner = None
            self._news.clear()

    def _create_files(self) -> int:
        folder = self._files.state.parent
        missing = [parent for parent in folder.parents if not parent.exists()]
        self._made_folders = [folder, *(missing or self._made_folders[1:])]
        self._news.set()
        return self._files.create()

    def _remove_leftovers(self) -> None:
        """Those of this node in earlier runs that were killed. A process that does still run makes its files again."""
        for files in ControlFiles.all_in(self._output_dir):
            if files.state.name.startswith(f"node-{self._state.node}-"):
                state = files.read_state()
                if state and (state.beat.has_ended_here or state.beat.age > EXPIRY_SECONDS):
                    files.remove()

    def _take(self, request: Request) -> None:
        self._heard = request.action == "heard"
        if self._heard or self._closed or request.id in self._state.answers:
            return
        with self._lock:
            answers = self._state.answers
            answered = [request_id for request_id, answer in answers.items() if answer]
            for request_id in answered[: 1 - _ANSWERS_KEPT]:
                del answers[request_id]
            answers[request.id] = None
            self._waiting[request.id] = request.action
        self._news.set()
        if request.action in _SIGNALS:
            self.stop = request
            _signal_self(_SIGNALS[request.action])
        elif not self._start_save():
            self.answer_saves(_NOT_TRAINING)

    def _start_save(self) -> bool:
        on_save = self.on_save
        with contextlib.suppress(RuntimeError):  # the attempt's event loop has just closed
            if on_save:
                on_save()
                return True
        return False


def _signal_self(signum: int) -> None:
    os.kill(os.getpid(), signum)


def _scheduler(environ: Mapping[str, str]) -> Literal["", "slurm", "kubernetes"]:
    if POD_RETRIES in environ:
        return "kubernetes"
    return "slurm" if "SLURM_JOB_ID" in environ else ""
