"""What would make a job fit: more nodes, another global batch, shorter rows or LoRA.

Each answer is a layout that `search` lists for the changed job, so `plan` never contradicts its own advice.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from mnlaunch.findings import ok
from mnlaunch.job.layout import Layout, divisors
from mnlaunch.planning.choice import Choice
from mnlaunch.planning.hardware import Hardware
from mnlaunch.planning.search import Estimate, any_that_fits, may_share_tokens
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.validation.trl_trainers import depends_on_micro_batch
from mnlaunch.validation.validate import LAYOUT_CODES, job_findings

MAX_NODES = 1024
_SHORTEST_LENGTH = 128
_LORA_TARGETS: tuple[list[str] | str, ...] = ("all-linear", ["q_proj", "k_proj", "v_proj", "o_proj"])


def larger_clusters(setup: TrainingSetup, hardware: Hardware) -> list[Estimate]:
    """Layouts that fit, for a job that has none. Empty if no cluster of up to MAX_NODES has one.

    The first has the fewest nodes that keep the job's global batch, or else the fewest of all. It may be followed by
    one on fewer nodes with another batch, and by one on more that needs neither offload nor TP between nodes.
    """
    fewest = smallest_cluster(setup, hardware, keep_batch=False)
    if fewest is None:
        return []
    same_batch = smallest_cluster(setup, hardware, keep_batch=True) if setup.job.batch.global_ else None
    first = same_batch or fewest
    clusters = [first]
    if fewest.layout.nodes < first.layout.nodes:
        clusters.append(fewest)
    if first.choice.offload != "none" or first.layout.tp_spans_nodes:
        quick = smallest_cluster(setup, hardware, keep_batch=same_batch is not None, quick=True)
        if quick and quick.layout.nodes == first.layout.nodes:
            clusters[0] = quick
        elif quick:
            clusters.append(quick)
    return clusters


def smallest_cluster(
    setup: TrainingSetup, hardware: Hardware, keep_batch: bool, quick: bool = False
) -> Estimate | None:
    """A layout that fits, on the fewest nodes from the job's own number up to MAX_NODES.

    For a job on unequal nodes, they are all as large as its largest.

    Args:
        setup: The job on its own cluster.
        hardware: The machines.
        keep_batch: Whether the global batch must stay. If not, it is rounded up to a multiple of the DP groups.
        quick: Whether to leave out offload and TP between nodes.
    """
    own = setup.layout
    tps = divisors(own.most_procs) if quick else range(1, setup.model.max_tp + 1)
    best = None
    for tp in tps:
        most_nodes = best.layout.nodes - 1 if best else MAX_NODES
        layouts = _layouts_with(setup, tp, range(own.nodes, most_nodes + 1))
        if keep_batch:
            layouts = [layout for layout in layouts if layout.global_batch == own.global_batch]
        among = _has_no_offload if quick else None
        best = _first_that_fits(setup, hardware, layouts, among) or best
    return best


def longest_length(setup: TrainingSetup, hardware: Hardware) -> int | None:
    """The greatest power of two that fits the job's cluster as its max_length, below the job's own length."""
    length = 1 << (setup.length - 1).bit_length()
    while length > _SHORTEST_LENGTH:
        length //= 2
        if any_that_fits(_with_train(setup, max_length=length).with_length(length), hardware):
            return length
    return None


def lora_targets_that_fit(setup: TrainingSetup, hardware: Hardware) -> list[str] | str | None:
    """For a full fine-tune, `lora_target_modules` with which it would be a valid LoRA job that fits its cluster."""
    if setup.lora:
        return None
    for targets in _LORA_TARGETS:
        adapted = _with_train(setup, use_peft=True, lora_target_modules=targets)
        findings = job_findings(adapted.job, config=setup.model.config)
        is_valid = ok(finding for finding in findings if finding.code not in LAYOUT_CODES)
        if is_valid and any_that_fits(adapted, hardware):
            return targets
    return None


def _layouts_with(setup: TrainingSetup, tp: int, node_counts: range) -> list[Layout]:
    """A layout for each number of nodes whose ranks `tp` divides, with at least the job's global batch."""
    own = setup.layout
    micro = setup.job.batch.micro if depends_on_micro_batch(setup.job) else 1
    shares_tokens = may_share_tokens(setup)
    layouts = []
    for nodes in node_counts:
        dp, rest = divmod(nodes * own.most_procs, tp)
        if not rest:
            # With long rows, the ranks for which the batch has no rows can share the others' tokens.
            cp = dp // math.gcd(dp, own.global_batch // micro) if shares_tokens else 1
            accumulation = math.ceil(own.global_batch * cp / (dp * micro))
            layouts.append(Layout(nodes, own.most_procs, tp, micro, accumulation, cp=cp))
    return layouts


def _first_that_fits(
    setup: TrainingSetup, hardware: Hardware, layouts: list[Layout], among: Callable[[Choice], bool] | None
) -> Estimate | None:
    """The first of layouts that have one tp and ever more DP groups, and so need ever less memory."""

    def fitting(layout: Layout) -> Estimate | None:
        return any_that_fits(replace(setup, layout=layout), hardware, layout.tp, among)

    if not layouts:
        return None
    # A single DP group gathers no weights, so it may need less than the next few.
    if found := fitting(layouts[0]):
        return found
    if not fitting(layouts[-1]):
        return None
    first = bisect_left(layouts, True, lo=1, key=lambda layout: fitting(layout) is not None)
    return fitting(layouts[first])


def _has_no_offload(choice: Choice) -> bool:
    return choice.offload == "none"


def _with_train(setup: TrainingSetup, **options: object) -> TrainingSetup:
    job = setup.job
    return replace(setup, job=job.model_copy(update={"train": {**job.train, **options}}))
