"""Node assignment: which nodes train in the next attempt, in a job that has spare nodes or may shrink.

A node keeps the *number* that it was started with. Its *node rank* is its place among those that train. This module
does no I/O.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace

from mnlaunch.cluster.placement import Placement
from mnlaunch.cluster.slurm import is_node_fault
from mnlaunch.findings import Finding, UsageError, listed
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import layout_of
from mnlaunch.job.schema import Job
from mnlaunch.preflight.report import PreflightReport

PATIENCE = 90  # seconds for which a node that is late, or still ending its ranks, is preferred to a spare


def layouts_of(job: Job, full: Layout) -> dict[int, Layout]:
    """The layouts that the job may shrink to and that keep its global batch, by number of nodes, largest first."""
    batch = job.batch.model_copy(update={"global_": full.global_batch})
    pinned = job.model_copy(update={"batch": batch})
    fewest = job.supervise.min_nodes or full.nodes
    layouts = {full.nodes: full}
    for nodes in reversed(range(fewest, full.nodes)):
        with contextlib.suppress(UsageError):
            layouts[nodes] = layout_of(pinned, nodes, full.procs_per_node)
    return layouts


def placement_among(placement: Placement, numbers: Sequence[int], layout: Layout | None) -> Placement:
    """A node's placement in one attempt.

    Args:
        placement: The node's, as it was started.
        numbers: The attempt's nodes, by node rank.
        layout: None if they only run preflight.
    """
    layout = layout or placement.layout.for_preflight(len(numbers))
    hosts = tuple(placement.hosts[number] for number in numbers if number < len(placement.hosts))
    return replace(placement, layout=layout, node_rank=numbers.index(placement.node_rank), hosts=hosts)


def _excludes_its_nodes(finding: Finding) -> bool:
    lost_a_gpu = finding.code == "world-size-mismatch"  # it then differs from the others in its number of ranks
    return finding.severity == "error" and (is_node_fault(finding) or lost_a_gpu)


class NodePool:
    """Node 0's account of all the job's nodes, from which it assigns some to each attempt.

    Args:
        sizes: The numbers of nodes that can train, largest first.
        spares: How many nodes there are beyond the largest size.

    Attributes:
        assigned: The numbers of the attempt's nodes, by node rank.
        trains: False if they only run preflight, as all nodes do once, so that a bad spare is found early.
    """

    def __init__(self, sizes: Sequence[int], spares: int) -> None:
        self.assigned = list(range(sizes[0]))
        self.trains = False
        self._sizes = sizes
        self._everyone = set(range(sizes[0] + spares))
        self._lost: set[int] = set()  # not waited for, but welcome back
        self._excluded: set[int] = set()  # blamed for a fault, and never used again
        self._spares_unchecked = spares > 0

    @property
    def _eligible(self) -> set[int]:
        return self._everyone - self._excluded

    @property
    def can_go_on(self) -> bool:
        """Whether enough nodes are left for the smallest size."""
        return len(self._eligible - self._lost) >= self._sizes[-1]

    def choose(self, present: Collection[int], waited: float, timeout: float) -> bool:
        """Assigns the next attempt's nodes and returns True, unless it is better to wait for more.

        Args:
            present: The nodes that wait for an order now, apart from node 0.
            waited: Seconds that node 0 has waited so far, of at most `timeout`.
        """
        usable = self._eligible & {0, *present}
        size = next((size for size in self._sizes if size <= len(usable)), None)
        if size is None:
            return False
        late = self._eligible - self._lost - usable
        shrinks = size < self._sizes[0]
        patience = timeout if shrinks else min(PATIENCE, timeout)
        if late and waited < patience:
            return False

        self._lost = self._eligible - usable
        self.trains = not self._spares_unchecked or len(usable) == size
        self._spares_unchecked = False
        if self.trains:
            self.assigned = self._keeping_ranks(usable, size)
        else:
            self.assigned = sorted(usable)
        return True

    def _keeping_ranks(self, usable: set[int], size: int) -> list[int]:
        """A node keeps its rank where it can, since its storage may hold that rank's part of a checkpoint."""
        kept = {rank: number for rank, number in enumerate(self.assigned[:size]) if number in usable}
        newcomers = sorted(usable - set(kept.values()))
        return [kept[rank] if rank in kept else newcomers.pop(0) for rank in range(size)]

    def note_waiting(self, present: Collection[int]) -> None:
        """Notes which nodes wait after an attempt: a lost node may have come back, and a spare may have gone."""
        self._lost = self._eligible - {*self.assigned, *present}

    def blame(self, findings: Sequence[Finding], report: PreflightReport) -> bool:
        """Takes out the nodes that an attempt's errors name, and returns whether there were any. Node 0 stays."""
        number_by_name = {}
        for node in report.nodes:
            if 0 < node.rank < len(self.assigned):
                number_by_name[node.name] = self.assigned[node.rank]
        never_came = set(self.assigned[1:]) - set(number_by_name.values())

        out_before = self._lost | self._excluded
        for finding in findings:
            named = {number_by_name[name] for name in finding.nodes if name in number_by_name}
            names_all = len(finding.nodes) >= len(self.assigned)
            if finding.code in ("node-lost", "node-missing"):
                self._lost |= named or never_came
            elif _excludes_its_nodes(finding) and not names_all:
                self._excluded |= named
        return self._lost | self._excluded != out_before

    def too_few(self, present: Collection[int]) -> Finding:
        """The error for a job that has waited in vain for enough nodes."""
        absent = sorted(self._eligible - {0, *present})
        reasons = [f"node {number} is missing" for number in absent]
        reasons += [f"node {number} was blamed" for number in sorted(self._excluded)]
        message = f"The job needs {self._sizes[-1]} nodes, but {listed(reasons, 20)}."
        return Finding("node-missing", message, "start or repair those, or raise supervise.spare_nodes.")
