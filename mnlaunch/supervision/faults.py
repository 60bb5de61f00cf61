"""What a node saw go wrong, described where the evidence is: on that node."""

import re
import signal
from dataclasses import field, replace
from functools import partial

from mnlaunch.explain.verdict import diagnose
from mnlaunch.findings import Finding, first_lines
from mnlaunch.job.secrets import redact
from mnlaunch.runtime.messages import Message
from mnlaunch.supervision.stacks import frames_in

# Of several faults, the one with the lowest precedence is the cause, even if it was noticed last.
OUTSIDE = 0  # a kill, which nothing in the run can have caused
OWN = 1
CONSEQUENCE = 2  # such as a connection that was reset by a failing peer

_ERROR_LINES = 6
_LINE_WIDTH = 400


class Fault(Message):
    """One process's failure. The coordinator picks the cause among all nodes' faults, and makes it the verdict."""

    code: str
    what: str  # follows "Rank 3 on gpu-2"
    detail: str = ""
    fix: str = ""
    log: str = ""
    rank: int | None = None  # None for the node's launcher, or the node itself
    precedence: int = OWN
    repeats: bool = False  # a restart cannot help
    findings: list[Finding] = field(default_factory=list)  # a rank's own words, shown as they are


def raised(rank: int, error: str, place: str, trace: str, log: str) -> Fault:
    """The fault of a rank that raised `error` at `place`. Its whole traceback, `trace`, may show a known cause."""
    lines = [line[:_LINE_WIDTH] for line in error.splitlines()]
    detail = "\n".join([*first_lines(lines, _ERROR_LINES), f"at {place}"])
    return _diagnosed(Fault("rank-failed", "raised an error", detail, log=log, rank=rank), trace)


def refused(rank: int, findings: list[Finding], log: str) -> Fault:
    """The fault of a rank that stopped the run with findings of mnlaunch's own."""
    repeats = any(finding.code != "save-failed" for finding in findings)  # storage may come back
    return Fault("rank-failed", "stopped the run", log=log, rank=rank, repeats=repeats, findings=findings)


def exited(rank: int | None, status: int, output: str, log: str, out_of_memory: bool = False) -> Fault:
    """The fault of a process that ended with no word to its agent.

    Args:
        rank: None for `accelerate launch` itself.
        status: Its exit status, or minus the signal that killed it.
        output: The end of its log.
        out_of_memory: Whether the kernel's OOM killer has acted during this attempt.
    """
    who = "launcher" if rank is None else "rank"
    fault = partial(Fault, log=log, rank=rank)
    if status == -signal.SIGKILL and out_of_memory:
        fix = "ask for more host memory, or use less: fewer data workers, less offload, fewer ranks on a node."
        return fault("host-out-of-memory", "was killed by the kernel's OOM killer", fix=fix, precedence=OUTSIDE)
    if status == -signal.SIGKILL:
        fix = "find what sent the signal: `dmesg -T`, the scheduler's log, a memory limit."
        return fault(f"{who}-killed", "was killed by SIGKILL", fix=fix, precedence=OUTSIDE)
    if status < 0:
        killed = fault(f"{who}-killed", f"was killed by {signal_name(-status)}", _last_words(output))
        return _diagnosed(killed, output)
    bad_flags = status == 2  # argparse, and HfArgumentParser with it, ends so on flags that it does not take
    failed = fault(f"{who}-failed", f"exited with status {status}", _last_words(output), repeats=bad_flags)
    return _diagnosed(failed, output)


def signal_name(signum: int) -> str:
    """Such as "SIGTERM", or "signal 40" for one that has no name."""
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def _last_words(output: str) -> str:
    """The last lines of a log. After a crash: those before faulthandler's report, and the frame that crashed."""
    before, crashed, report = output.partition("Fatal Python error")
    lines = [line.strip()[:_LINE_WIDTH] for line in re.split(r"[\r\n]", before) if line.strip()]
    shown = lines[-2:] if crashed else lines[-3:]
    if frames := frames_in(report.partition("Current thread")[2]):
        shown.append(f"at {frames[0]}")
    return redact("\n".join(shown))


def _diagnosed(fault: Fault, text: str) -> Fault:
    """Gives the fault the code and the fix of the known failure that `text` shows, if it shows one."""
    signature = diagnose(text)
    if signature is None:
        return fault
    if signature.consequence and not signature.repeats:
        return replace(fault, code=signature.code, fix=signature.fix, precedence=CONSEQUENCE)
    code = signature.code if signature.kind == "cause" else fault.code
    return replace(fault, code=code, fix=signature.fix, repeats=signature.repeats or fault.repeats)
