"""Which nodes train in the next attempt, for a job with spare nodes or one that may shrink. It does no I/O.

A node keeps the number that it was started with. Its node rank is its place among those that train.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from mnlaunch.cluster.placement import Placement
from mnlaunch.cluster.slurm import is_node_fault
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import layout_of
from mnlaunch.job.schema import Job
from mnlaunch.preflight.report import PreflightReport

PATIENCE = 90  # seconds for which a node that is late, or still ending its ranks, is preferred to a spare


def layouts_of(job: Job, full: Layout) -> dict[int, Layout]:
    """By number of nodes, largest first: those that the job allows and that keep its global batch."""
    pinned = job.model_copy(update={"batch": job.batch.model_copy(update={"global_": full.global_batch})})
    layouts = {full.nodes: full}
    for nodes in range(full.nodes - 1, (job.supervise.min_nodes or full.nodes) - 1, -1):
        with contextlib.suppress(UsageError):
            layouts[nodes] = layout_of(pinned, nodes, full.procs_per_node)
    return layouts


def seated(placement: Placement, numbers: Sequence[int], layout: Layout | None) -> Placement:
    """`placement`, as its node was started, among these nodes. With no `layout` they only run preflight."""
    layout = layout or placement.layout.for_preflight(len(numbers))
    hosts = tuple(placement.hosts[number] for number in numbers if number < len(placement.hosts))
    return replace(placement, layout=layout, node_rank=numbers.index(placement.node_rank), hosts=hosts)


def _bars_its_nodes(finding: Finding) -> bool:
    """A node that has lost a GPU differs from the others in its number of ranks."""
    return finding.severity == "error" and (is_node_fault(finding) or finding.code == "world-size-mismatch")


class Roster:
    """`sizes` are the numbers of nodes that can train, largest first."""

    def __init__(self, sizes: Sequence[int], spares: int) -> None:
        self._sizes, self._everyone = sizes, range(sizes[0] + spares)
        self.seats = list(range(sizes[0]))  # the nodes' numbers, by node rank
        self._lost: set[int] = set()  # not waited for, but welcome back
        self._barred: set[int] = set()
        self._unchecked = spares > 0
        self.trains = False

    @property
    def can_go_on(self) -> bool:
        return len(self._everyone) - len(self._lost | self._barred) >= self._sizes[-1]

    def choose(self, present: Collection[int], waited: float, timeout: float) -> bool:
        """Fills the seats and returns True, unless it is better to wait for more nodes."""
        usable = sorted({0, *present} & set(self._everyone) - self._barred)
        late = set(self._everyone) - self._lost - self._barred - set(usable)
        size = next((size for size in self._sizes if size <= len(usable)), 0)
        if not size or (late and waited < (min(PATIENCE, timeout) if size == self._sizes[0] else timeout)):
            return False
        self._lost = set(self._everyone) - self._barred - set(usable)
        self.trains, self._unchecked = not self._unchecked or len(usable) == size, False
        self.seats = self._filled(usable, size) if self.trains else usable
        return True

    def _filled(self, usable: list[int], size: int) -> list[int]:
        """A node keeps its rank where it can, since its storage may hold that rank's part of a checkpoint."""
        kept = [number if number in usable else None for number in [*self.seats, *[None] * size][:size]]
        others = (number for number in usable if number not in kept)
        return [next(others) if number is None else number for number in kept]

    def note_waiting(self, present: Collection[int]) -> None:
        """During an attempt, a lost node may have come back, and a spare may have gone."""
        self._lost = set(self._everyone) - self._barred - {*self.seats, *present}

    def blame(self, findings: Sequence[Finding], report: PreflightReport) -> bool:
        """Takes out the nodes that an attempt's errors name. Returns whether there were any. Node 0 always stays."""
        numbers = {node.name: self.seats[node.rank] for node in report.nodes if 0 < node.rank < len(self.seats)}
        before = self._lost | self._barred
        for finding in findings:
            named = {numbers[name] for name in finding.nodes if name in numbers}
            if finding.code in ("node-lost", "node-missing"):
                self._lost |= named or set(self.seats[1:]) - set(numbers.values())
            elif _bars_its_nodes(finding) and len(finding.nodes) < len(self.seats):
                self._barred |= named
        return before != self._lost | self._barred

    def too_few(self, present: Collection[int]) -> Finding:
        absent = sorted(set(self._everyone) - {0, *present} - self._barred)
        reasons = [f"node {number} is missing" for number in absent]
        reasons += [f"node {number} was blamed" for number in sorted(self._barred)]
        message = f"The job needs {self._sizes[-1]} nodes, but {', '.join(reasons[:20])}."
        return Finding("node-missing", message, "start or repair those, or raise supervise.spare_nodes.")
