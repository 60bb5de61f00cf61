"""A rank's connection to its node's agent: two threads that report its state and take orders."""

import atexit
import contextlib
import os
import re
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType, FrameType

from mnlaunch.compat.torch import flight_recorder
from mnlaunch.runtime.messages import Message, WireError, read_messages, validator, write_message
from mnlaunch.runtime.signals import SAVING_SIGNALS
from mnlaunch.supervision import messages
from mnlaunch.supervision.logs import Logs
from mnlaunch.supervision.stalls import LayerTimes, RankState

_SAMPLE_SECONDS = 0.1
_SAMPLES_A_HEARTBEAT = 5
_ORDERS = (messages.RequestStop, messages.StopAt, messages.RequestSave, messages.SaveAt, messages.SaveFlightRecord)
_DATA_LOADER_CODE = "/torch/utils/data/"
# The files in which a rank waits for the others.
_WAITING_CODE = re.compile(
    r"/(torch/distributed/(distributed_c10d|rendezvous)|script_model/meetings)\.py:\d+ in (?!<module>)"
)


@dataclass(frozen=True)
class _MainStack:
    """Where the main thread is."""

    functions: list[CodeType]
    place: str  # the innermost line

    @classmethod
    def now(cls) -> "_MainStack":
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None:
            return cls([], "")
        place = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        functions = []
        while frame:
            functions.append(frame.f_code)
            frame = frame.f_back
        return cls(functions, place)

    @property
    def in_collective(self) -> bool:
        return bool(_WAITING_CODE.search(self.place))

    @property
    def in_data_loader(self) -> bool:
        return not self.in_collective and any(_DATA_LOADER_CODE in code.co_filename for code in self.functions)


class _Agreement:
    """A step that all ranks agree on through the coordinator. From its offer until then, a rank passes no step."""

    def __init__(self) -> None:
        self.step: int | None = None
        self._settled = threading.Event()
        self._settled.set()

    def open(self) -> None:
        self._settled.clear()

    def settle(self, step: int | None) -> None:
        self.step = step
        self._settled.set()

    def is_due(self, step: float) -> bool:
        """Whether a rank that has completed this step has reached the agreed one. It waits for an open agreement."""
        self._settled.wait()
        return self.step is not None and step >= self.step


class Heartbeat:
    """Reports this rank's state to its node's agent twice a second, and takes the agent's orders.

    The training thread only sets the attributes, which `RankState` describes. It never calls another rank for
    supervision's sake.

    Args:
        address: The name of the agent's abstract Unix socket.
    """

    def __init__(self, address: str, rank: int, logs: Logs) -> None:
        self.rank = rank
        self.phase = "starting"
        self.step: int | None = None
        self.events = 0
        self.layers = LayerTimes()
        self._logs = logs
        self._pid = os.getpid()
        self._sampled = RankState()  # what the reporting thread has seen for itself
        self._stack = _MainStack([], "")
        self._step_lock = threading.Lock()
        self._stop = _Agreement()
        self._asked_save = _Agreement()
        self._signalled = False
        self._send_lock = threading.RLock()
        # A thread that is inside torch's C++ when the interpreter shuts down aborts the process.
        self._in_torch = threading.Lock()
        atexit.register(self._in_torch.acquire, timeout=1)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(f"\0{address}")
        self.send(messages.RankHello(rank))
        for order in _ORDERS:
            validator(order.__name__)  # now, so that no thread of ours imports while the script does
        self._take_signals()
        for work in (self._report, self._obey):
            threading.Thread(target=work, name=f"mnlaunch{work.__name__}", daemon=True).start()

    def send(self, message: Message) -> None:
        """Sends a message to the agent, from any thread. It never fails."""
        if os.getpid() == self._pid:  # not a forked data worker
            with self._send_lock, contextlib.suppress(OSError):
                write_message(self._socket, message)

    def must_stop_after(self, step: int) -> bool:
        """Records a completed step, and returns whether to save and stop now.

        It blocks only while the ranks are agreeing on a step to stop at.
        """
        with self._step_lock:
            self.step = step
        return self._stop.is_due(step)

    def must_save_after(self, step: float) -> bool:
        """Whether `mnlaunch save` asks for this step, which `must_stop_after` has recorded. Then call `report_save`."""
        return self._asked_save.is_due(step)

    def report_save(self, step: int | None) -> None:
        """Says which step was saved on request, or with None that training has ended before it."""
        self._asked_save.step = None
        self.send(messages.SaveReport(self.rank, step))

    def _take_signals(self) -> None:
        # Slurm sends both to every process. Ignored, USR1 spares this rank's children too.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, self._on_term)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SAVING_SIGNALS)

    def _on_term(self, signum: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked worker, whose pool ends it this way
            signal.signal(signum, signal.SIG_DFL)
            signal.raise_signal(signum)
        self._signalled = True

    def _report(self) -> None:
        while True:
            for _ in range(_SAMPLES_A_HEARTBEAT):
                time.sleep(_SAMPLE_SECONDS)
                self._sample()
            state = replace(self._sampled, phase=self.phase, step=self.step, events=self.events, layers=self.layers)
            self.send(messages.RankHeartbeat(state))
            if self._signalled:
                self._signalled = False
                self.send(messages.Signal(signal.SIGTERM, self.rank))

    def _sample(self) -> None:
        """Looks once at the main thread's stack and at torch's counts of collectives."""
        state = self._sampled
        stack = _MainStack.now()
        if stack.functions != self._stack.functions:
            state.moves += 1
        self._stack = stack
        state.place = stack.place
        with self._in_torch:
            state.waiting = stack.in_collective or flight_recorder.pending()
            state.collectives = flight_recorder.entered()

        trains_without_trainer = self.step is None and bool(state.collectives)
        if self.phase == "training" or trains_without_trainer:
            state.samples += 1
            # NCCL notes a collective's end up to 100 ms late, which would hide the time spent on loading data.
            if state.waiting and not stack.in_data_loader:
                state.waiting_samples += 1

    def _obey(self) -> None:
        with contextlib.suppress(OSError, WireError):
            for order in read_messages(self._socket):
                match order:
                    case messages.RequestStop(signum, requested):
                        self._offer_stop([signum, signal.SIGTERM] if requested else [signum])
                    case messages.StopAt(step):
                        self._stop.settle(step)
                    case messages.RequestSave():
                        self.send(messages.SaveOffer(self.rank, *self._offer(self._asked_save)))
                    case messages.SaveAt(save_step):
                        self._asked_save.settle(save_step)
                    case messages.SaveFlightRecord(cuda):
                        path = Path(f"{self._logs.flight_recorder_prefix}{self.rank}")
                        with self._in_torch, contextlib.suppress(OSError, RuntimeError):
                            flight_recorder.save_flight_record(path, cuda)
        os.kill(self._pid, signal.SIGKILL)  # the agent is gone

    def _offer(self, agreement: _Agreement) -> tuple[str, int]:
        """Opens an agreement. Returns this rank's phase, and the first step that it can still act on."""
        with self._step_lock:
            agreement.open()
            return self.phase, (self.step or 0) + 1

    def _offer_stop(self, signals: list[int]) -> None:
        """A script with no Trainer, and its own way to save, gets the first of these signals that it handles."""
        phase, step = self._offer(self._stop)
        for signum in signals:
            handler = signal.getsignal(signum)
            if phase == "starting" and callable(handler) and handler != self._on_term:
                os.kill(self._pid, signum)
                phase = "handling"
        self.send(messages.StopOffer(self.rank, phase, step))
