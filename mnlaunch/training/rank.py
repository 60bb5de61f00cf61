"""One rank: `python -m mnlaunch.training.rank [--script=PATH] FLAGS` runs the built-in SFT or a user's script.

Under `mnlaunch run` it first gets a log file and a connection to its node's agent.
"""

import faulthandler
import gc
import logging
import os
import sys
import traceback
from pathlib import Path
from typing import TextIO, cast

from wrapt import register_post_import_hook

from mnlaunch.cluster.compile_caches import compile_cache_environment
from mnlaunch.compat.torch.data_workers import survive_stop_signal
from mnlaunch.compat.versions import explaining_imports
from mnlaunch.findings import Failure, show
from mnlaunch.job.secrets import redact
from mnlaunch.runtime.processes import end_with_parent, name_process
from mnlaunch.supervision.logs import FOLDER_VARIABLE, Logs, write_output_to
from mnlaunch.supervision.messages import SOCKET_VARIABLE, Failed, LogRecord, Raised, ScriptOutput
from mnlaunch.supervision.rank.heartbeat import Heartbeat
from mnlaunch.supervision.stacks import STACK_SIGNAL
from mnlaunch.training import hub_access

_TEXT_LIMIT = 1 << 15


def main(argv: list[str]) -> None:
    script = argv[0].removeprefix("--script=") if argv and argv[0].startswith("--script=") else None
    # Taken out of the environment, since a process that this rank starts is not a rank.
    address = os.environ.pop(SOCKET_VARIABLE, None)
    heartbeat = _supervised(address, echo=script is not None) if address else None
    _show_messages(heartbeat)
    try:
        with explaining_imports():
            _train(script, argv[1:] if script else argv, heartbeat)
    except Failure as failure:
        if heartbeat:
            heartbeat.send(Failed(failure.findings))
        sys.stderr = sys.__stderr__  # to the log alone: the console gets the verdict
        show(failure.findings, err=True)
        sys.exit(failure.exit_status)
    except (Exception, KeyboardInterrupt) as error:
        if not heartbeat:
            raise
        trace = redact(traceback.format_exc())
        summary = redact("".join(traceback.format_exception_only(error))).strip()
        heartbeat.send(Raised(summary[:_TEXT_LIMIT], _place_of(error, script), trace[-_TEXT_LIMIT:]))
        print(trace, file=sys.__stderr__)
        sys.exit(1)


def _train(script: str | None, flags: list[str], heartbeat: Heartbeat | None) -> None:
    os.environ.update(compile_cache_environment(os.environ))
    hub_access.before_imports(flags, built_in=script is None)
    if heartbeat:
        register_post_import_hook(lambda _: _supervise_trainers(heartbeat), "transformers.trainer_callback")
        register_post_import_hook(lambda _: survive_stop_signal(), "torch.utils.data")
    if script:
        from mnlaunch.training import user_script

        user_script.run(script, flags)
    else:
        # Imports make a million objects and no garbage. Without this, each full collection walks over them all.
        gc.disable()
        from mnlaunch.training import sft

        gc.freeze()
        gc.enable()
        sft.main(flags)


def _supervise_trainers(heartbeat: Heartbeat) -> None:
    from mnlaunch.supervision.rank.progress import supervise_trainers

    supervise_trainers(heartbeat)


def _supervised(address: str, echo: bool) -> Heartbeat:
    end_with_parent(os.getppid())
    rank, logs = int(os.environ["RANK"]), Logs(Path(os.environ.pop(FOLDER_VARIABLE)))
    name_process(f"rank-{rank}")
    write_output_to(logs.rank(rank))
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, os.open(logs.stack(rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
    heartbeat = Heartbeat(address, rank, logs)
    if echo and rank == 0:
        _echo_output(heartbeat)
    return heartbeat


def _echo_output(heartbeat: Heartbeat) -> None:
    echoes = {stream: cast(TextIO, _Echo(stream, heartbeat)) for stream in (sys.stdout, sys.stderr)}
    sys.stdout, sys.stderr = echoes.values()
    # Libraries that were imported before this rank was forked have given the old streams to their loggers.
    for logger in logging.root.manager.loggerDict.values():
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and handler.stream in echoes:
                handler.setStream(echoes[handler.stream])


def _place_of(error: BaseException, script: str | None) -> str:
    """The innermost line of the user's script, or else the innermost of all."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if script and os.path.abspath(frame.filename) == os.path.abspath(script)]
    frame = (own or frames)[-1]
    return f"{frame.filename}:{frame.lineno} in {frame.name}"


class _Echo:
    """A stream whose text also reaches the console."""

    def __init__(self, stream: TextIO, heartbeat: Heartbeat) -> None:
        self._stream, self._heartbeat = stream, heartbeat

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        self._heartbeat.send(ScriptOutput(text[-_TEXT_LIMIT:]))
        return written

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


class _Messages(logging.Handler):
    """Writes the `mnlaunch` logger's records to this rank's output, and passes them on to the console."""

    def __init__(self, heartbeat: Heartbeat | None) -> None:
        super().__init__()
        self._heartbeat = heartbeat

    def emit(self, record: logging.LogRecord) -> None:
        text = redact(self.format(record))
        print(text, file=sys.__stderr__, flush=True)
        if self._heartbeat:
            self._heartbeat.send(LogRecord(text[:_TEXT_LIMIT]))


def _show_messages(heartbeat: Heartbeat | None) -> None:
    logger = logging.getLogger("mnlaunch")
    logger.addHandler(_Messages(heartbeat))
    logger.setLevel(logging.INFO)
    logger.propagate = False


if __name__ == "__main__":
    main(sys.argv[1:])
