"""Whether a node makes another attempt after a verdict."""

from collections.abc import Callable
from dataclasses import dataclass

from mnlaunch.preflight.report import PreflightReport
from mnlaunch.supervision.rejoining import Rejoining
from mnlaunch.supervision.spares import Spares
from mnlaunch.supervision.verdict import Verdict


@dataclass
class Restarts:
    limit: int  # supervise.max_restarts
    rejoining: Rejoining
    say: Callable[[str], None]
    spares: Spares | None = None
    count: int = 0  # of those that the limit governs
    _fingerprint: str = ""

    @property
    def possible(self) -> bool:
        return bool(self.limit or self.rejoining.enabled or self.spares)

    def follows(self, verdict: Verdict, report: PreflightReport, seconds: float) -> bool:
        """After an attempt that took this long, and whose preflight gave this report. Says why, or why not."""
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
        if obstacle := self._obstacle(verdict):
            self.say(f"Not restarting: {obstacle}.")
            return False
        self._fingerprint, self.count = verdict.fingerprint, self.count + 1
        self.say(f"Restart {self.count} of {self.limit}: preflight, then the newest checkpoint.")
        return True

    def _obstacle(self, verdict: Verdict) -> str | None:
        if not verdict.retry:
            return "a restart would not fix this"
        if verdict.fingerprint and verdict.fingerprint == self._fingerprint:
            return "the same error came back at the same step"
        return f"supervise.max_restarts ({self.limit}) is used up" if self.count >= self.limit else None
