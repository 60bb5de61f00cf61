"""Whether a node makes another attempt after a verdict."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mnlaunch.configs.kubernetes.names import POD_RETRIES
from mnlaunch.job.document import as_number
from mnlaunch.preflight.report import PreflightReport
from mnlaunch.supervision.spares import Spares
from mnlaunch.supervision.verdict import Verdict

_LEFT_PREFLIGHT = {"node-missing", "master-unreachable"}


class Rejoining:
    """Decides whether a Kubernetes pod stays up for another pod's replacement.

    A pod that stays keeps its GPUs and its place in the queue.

    Args:
        timeout: Seconds that preflight waits for missing nodes.

    Attributes:
        enabled: Whether a controller replaces this job's pods.
    """

    def __init__(self, environ: Mapping[str, str], timeout: float) -> None:
        retries = as_number(environ.get(POD_RETRIES))
        self.enabled = retries is not None
        self._retries = int(retries or 0)
        self._timeout = timeout
        self._losses = 0

    def reason(self, verdict: Verdict, seconds: float) -> str | None:
        """Why this pod meets the others again, after an attempt of this length. None if it does not."""
        if not self.enabled:
            return None
        if verdict.outcome == "stopped" and verdict.requeue:
            return "A pod was evicted"
        errors = {finding.code for finding in verdict.findings if finding.severity == "error"}
        # After the whole wait, the same codes mean that no replacement is coming.
        left_preflight = bool(errors & _LEFT_PREFLIGHT) and seconds < self._timeout
        if ("node-lost" in errors or left_preflight) and self._losses < self._retries:
            self._losses += 1
            return f"A pod was lost ({self._losses} of {self._retries})"
        return None


@dataclass
class Restarts:
    """The three ways in which a run goes on: a replaced pod, a replaced node, and a plain restart.

    Attributes:
        limit: `supervise.max_restarts`, which governs plain restarts only.
        count: The plain restarts so far.
    """

    limit: int
    rejoining: Rejoining
    say: Callable[[str], None]
    spares: Spares | None = None
    count: int = 0
    _last_fingerprint: str = ""

    @property
    def possible(self) -> bool:
        """Whether the run could ever make a second attempt."""
        return bool(self.limit or self.rejoining.enabled or self.spares)

    def follows(self, verdict: Verdict, report: PreflightReport, seconds: float) -> bool:
        """Returns whether another attempt follows, and tells the user why or why not.

        Args:
            report: The ended attempt's preflight.
            seconds: How long that attempt took.
        """
        if why := self.rejoining.reason(verdict, seconds):
            self.say(f"{why}: waiting for its replacement, then resuming from the newest checkpoint.")
            return True
        if verdict.outcome != "failed":
            return False
        if self.spares and not self.spares.leads:  # node 0 decides
            return True
        if self.spares and self.spares.replaces_a_node(verdict, report):
            self.say("Restarting without that node: preflight, then the newest checkpoint.")
            return True
        if not self.limit:
            return False
        if reason := self._reason_against(verdict):
            self.say(f"Not restarting: {reason}.")
            return False
        self._last_fingerprint = verdict.fingerprint
        self.count += 1
        self.say(f"Restart {self.count} of {self.limit}: preflight, then the newest checkpoint.")
        return True

    def _reason_against(self, verdict: Verdict) -> str | None:
        if not verdict.retry:
            return "a restart would not fix this"
        if verdict.fingerprint and verdict.fingerprint == self._last_fingerprint:
            return "the same error came back at the same step"
        if self.count >= self.limit:
            return f"supervise.max_restarts ({self.limit}) is used up"
        return None
