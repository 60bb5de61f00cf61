"""One `stop`, `save` or `logs`, carried out where output_dir can be seen: here, or through a relay on a node."""

import contextlib
import os
import queue
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from mnlaunch.findings import Failure, Finding
from mnlaunch.job.secrets import redact
from mnlaunch.supervision.control import reading
from mnlaunch.supervision.control.files import Action
from mnlaunch.supervision.control.nodes import Asking, Node, Say, nodes_of

RELAY_COMMAND = "relay"
RELAY_SILENCE_SECONDS = 90  # a container may first have to be unpacked

_MARK = "mnlaunch-relay "  # a login script or srun may print lines of its own
_HEARTBEAT_SECONDS = 2
_RELAYED_STRAGGLER_SECONDS = 2  # a relay in a pod ends with node 0, which waits only so long to be heard


class Order(BaseModel):
    """What the user asks for.

    Attributes:
        job_name: None for whichever job runs in output_dir.
        timeout: Seconds to wait for a save.
        rank: Whose log to show. None for node 0's console.
        patience: Seconds to wait for the run to appear, where a scheduler says that it has begun.
        slurm_job: As in `Request`.
    """

    action: Action | Literal["logs"]
    output_dir: str
    job_name: str | None
    timeout: float = 0
    rank: int | None = None
    follow: bool = False
    patience: float = 0
    slurm_job: str = ""

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).absolute()

    @property
    def stops(self) -> bool:
        return self.action in ("stop", "stop-now")

    def changed(self, **values: object) -> "Order":
        return self.model_copy(update=values)


@dataclass(frozen=True)
class Output:
    """Where a command's text goes.

    Attributes:
        result: Gets a log's lines, and what the command has done.
        note: Gets what it is doing meanwhile.
    """

    result: Say
    note: Say


class Unreachable(Failure):
    """No relay could be started on the node, or it was cut off."""


def carry_out(order: Order, nodes: Sequence[Node], output: Output, straggler_seconds: float = 60) -> bool:
    """Carries out the order on these nodes and on this machine's files. Returns whether there was a run, or a log."""
    if order.action == "logs":
        path = reading.log_path(order.folder, order.rank)
        goes_on = reading.still_running(order.folder, nodes if order.follow else [])
        is_to_come = order.follow and _is_still_to_come(order, nodes)
        if not reading.has_log(path, is_ours=bool(nodes)) and not is_to_come:
            return False
        return reading.show_log(path, goes_on, output.result)
    if not nodes:
        return False
    asking = Asking(order.folder, order.action, order.timeout, output.note, straggler_seconds, order.slurm_job)
    output.result(asking.of(nodes))
    return True


def _is_still_to_come(order: Order, nodes: Sequence[Node]) -> bool:
    """Whether a missing log may yet appear here, and is not that of a node with other storage, or of no rank."""
    if not nodes:
        return False
    if order.rank is None:
        return nodes[0].state.node == 0
    return not reading.ranks_with_logs(order.folder)


class _RelayLine(BaseModel):
    """One line from a relay. With no field set, it is a sign of life."""

    result: str | None = None
    note: str | None = None
    found: bool | None = None  # in the last line
    findings: list[Finding] = []


def serve(text: str) -> None:
    """The relay: carries out the order in `text` on this machine, and reports on standard output."""
    order = Order.model_validate_json(text)
    lock = threading.Lock()

    def send(line: _RelayLine) -> None:
        try:
            with lock:
                print(_MARK + line.model_dump_json(exclude_defaults=True, ensure_ascii=True), flush=True)
        except OSError:  # the user's command has gone
            os._exit(1)

    def keep_alive() -> None:
        while True:
            send(_RelayLine())
            time.sleep(_HEARTBEAT_SECONDS)

    threading.Thread(target=keep_alive, daemon=True).start()
    output = Output(lambda text: send(_RelayLine(result=text)), lambda text: send(_RelayLine(note=text)))
    deadline = time.monotonic() + order.patience
    try:
        while not (nodes := nodes_of(order.folder, order.job_name)) and time.monotonic() < deadline:
            time.sleep(0.5)
        send(_RelayLine(found=carry_out(order, nodes, output, _RELAYED_STRAGGLER_SECONDS)))
    except Failure as failure:
        send(_RelayLine(found=True, findings=failure.findings))
    lock.acquire()  # or Python could exit while the other thread prints


def relay_arguments(order: Order) -> list[str]:
    """The arguments of the `mnlaunch` that is to carry out the order on a node."""
    return [RELAY_COMMAND, order.model_dump_json()]


class RelayReader:
    """Takes a relay's lines from any thread, and passes on what they say."""

    def __init__(self, host: str, output: Output) -> None:
        self._host = host
        self._output = output
        self._lines: queue.Queue[str] = queue.Queue(1000)
        self._other_lines: deque[str] = deque(maxlen=10)

    def put(self, line: str) -> None:
        self._lines.put(line)

    def outcome(self, has_ended: Callable[[], bool]) -> bool:
        """Waits for the relay's last line, and returns or raises what `carry_out` did there."""
        heard = time.monotonic()
        while time.monotonic() - heard < RELAY_SILENCE_SECONDS:
            was_over = has_ended()
            try:
                line = self._parsed(self._lines.get(timeout=0.5))
            except queue.Empty:
                if was_over:
                    break
                continue
            if line is None:
                continue
            if line.findings:
                raise Failure(*line.findings)
            if line.found is not None:
                return line.found
            if line.result is not None:
                self._output.result(line.result)
            if line.note is not None:
                self._output.note(line.note)
            heard = time.monotonic()
        said = "".join(f"\n{redact(line)[:300]}" for line in self._other_lines)
        message = f"Could not run mnlaunch on {self._host}, or lost it there.{said}"
        fix = "run this command on that node, or on a machine that sees output_dir."
        raise Unreachable(Finding("host-unreachable", message, fix, nodes=(self._host,)))

    def _parsed(self, text: str) -> _RelayLine | None:
        _, mark, fields = text.partition(_MARK)  # srun may put a label before it
        with contextlib.suppress(ValidationError):
            if mark:
                return _RelayLine.model_validate_json(fields)
        if text.strip():
            self._other_lines.append(text.strip())
        return None


def relay(command: Sequence[str], host: str, environ: Mapping[str, str], output: Output) -> bool:
    """Runs a command that starts a relay on `host`. It returns and raises as `carry_out` does."""
    reader = RelayReader(host, output)
    try:
        process = subprocess.Popen(
            command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as problem:
        message = f"Cannot run {command[0]}: {problem.strerror}."
        raise Unreachable(Finding("host-unreachable", message, "check its installation.", nodes=(host,))) from None

    def copy() -> None:
        assert process.stdout
        with process.stdout as lines:
            for line in lines:
                reader.put(line.decode(errors="replace"))

    threading.Thread(target=copy, daemon=True).start()
    try:
        return reader.outcome(lambda: process.poll() is not None)
    finally:
        process.terminate()  # on which srun ends its step
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()
