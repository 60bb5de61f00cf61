"""Where a rank's output goes: to its log file, and through its node's agent to the console of `mnlaunch run`."""

import faulthandler
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import TextIO, cast

from mnlaunch.findings import Failure
from mnlaunch.job.secrets import redact
from mnlaunch.runtime.processes import end_with_parent, name_process
from mnlaunch.supervision.logs import FOLDER_VARIABLE, Logs, write_output_to
from mnlaunch.supervision.messages import SOCKET_VARIABLE, Failed, LogRecord, Raised, ScriptOutput
from mnlaunch.supervision.rank.heartbeat import Heartbeat
from mnlaunch.supervision.stacks import STACK_SIGNAL

_TEXT_LIMIT = 1 << 15  # characters of one message to the agent


def connect_to_agent(*, echo_output: bool) -> Heartbeat | None:
    """Sends this rank's output to its log file, and starts its heartbeat. None if no agent started this rank.

    Args:
        echo_output: Whether what rank 0 prints also reaches the console, as a script's output should.
    """
    # Taken out of the environment, since a process that this rank starts is not a rank.
    address = os.environ.pop(SOCKET_VARIABLE, None)
    if not address:
        return None
    end_with_parent(os.getppid())
    rank = int(os.environ["RANK"])
    logs = Logs(Path(os.environ.pop(FOLDER_VARIABLE)))
    name_process(f"rank-{rank}")
    write_output_to(logs.rank(rank))

    faulthandler.enable()
    stack_file = os.open(logs.stack(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    faulthandler.register(STACK_SIGNAL, stack_file)

    heartbeat = Heartbeat(address, rank, logs)
    if echo_output and rank == 0:
        _echo_output(heartbeat)
    return heartbeat


def show_messages(heartbeat: Heartbeat | None) -> None:
    """Writes the `mnlaunch` logger's records to this rank's output, and passes them on to the console."""
    logger = logging.getLogger("mnlaunch")
    logger.addHandler(_MessageHandler(heartbeat))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def report_failure(heartbeat: Heartbeat, failure: Failure) -> None:
    heartbeat.send(Failed(failure.findings))


def report_exception(heartbeat: Heartbeat, error: BaseException, place: str) -> None:
    """Tells the agent of an exception that is no finding, and writes its traceback to the log."""
    trace = redact("".join(traceback.format_exception(error)))
    summary = redact("".join(traceback.format_exception_only(error))).strip()
    heartbeat.send(Raised(summary[:_TEXT_LIMIT], place, trace[-_TEXT_LIMIT:]))
    print(trace, file=sys.__stderr__)


def _echo_output(heartbeat: Heartbeat) -> None:
    echoes = {stream: cast(TextIO, _Echo(stream, heartbeat)) for stream in (sys.stdout, sys.stderr)}
    sys.stdout, sys.stderr = echoes.values()
    # Libraries that were imported before this rank was forked have given the old streams to their loggers.
    for logger in logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and handler.stream in echoes:
                handler.setStream(echoes[handler.stream])


class _Echo:
    """A stream whose text also reaches the console."""

    def __init__(self, stream: TextIO, heartbeat: Heartbeat) -> None:
        self._stream = stream
        self._heartbeat = heartbeat

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        self._heartbeat.send(ScriptOutput(text[-_TEXT_LIMIT:]))
        return written

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _MessageHandler(logging.Handler):
    def __init__(self, heartbeat: Heartbeat | None) -> None:
        super().__init__()
        self._heartbeat = heartbeat

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(self.format(record))
        print(text, file=sys.__stderr__, flush=True)
        if self._heartbeat:
            self._heartbeat.send(LogRecord(text[:_TEXT_LIMIT]))
