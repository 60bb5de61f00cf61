"""Layout's arithmetic, over all small clusters."""

import re
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.findings import ok
from mnlaunch.job.layout import Layout, arithmetic_findings, divisors
from mnlaunch.job.schema import Job

SMALL = st.integers(1, 12)


def job(tp=1, micro=1, total=None):
    return Job.model_validate({"parallel": {"tp": tp}, "batch": {"micro": micro, "global": total}})


@given(SMALL, SMALL, SMALL, SMALL, st.data())
def test_groups_form_a_grid_and_the_batch_adds_up(nodes, procs, micro, accumulation, data):
    world = nodes * procs
    tp = data.draw(st.sampled_from(divisors(world)))
    total = micro * accumulation * world // tp
    layout = Layout.of(job(tp, micro, total), nodes, procs)
    assert (layout.accumulation, layout.global_batch, layout.dp * tp) == (accumulation, total, world)
    for groups in (layout.groups("tp"), layout.groups("dp")):
        assert sorted(rank for group in groups for rank in group) == list(range(world))
    assert all(len(set(row) & set(column)) == 1 for row in layout.groups("tp") for column in layout.groups("dp"))
    assert layout.tp_spans_nodes == any(
        len({rank // layout.procs_per_node for rank in group}) > 1 for group in layout.groups("tp")
    )
    assert [item.code for item in arithmetic_findings(job(tp), nodes, procs)] == [
        "tp-spans-nodes"
    ] * layout.tp_spans_nodes


def suggested(findings):
    return [int(number) for number in re.findall(r"\d+", findings[0].fix)]


def nearest_that_work(wanted, works):
    below = [value for value in range(1, wanted) if works(value)][-1:]
    return below + [value for value in range(wanted + 1, 2000) if works(value)][:1]


@given(SMALL, SMALL, st.integers(1, 200))
def test_an_impossible_tp_is_answered_with_the_nearest_that_work(nodes, procs, tp):
    findings = arithmetic_findings(job(tp), nodes, procs)
    assert ok(findings) == (nodes * procs % tp == 0)
    if not ok(findings):
        assert suggested(findings) == nearest_that_work(tp, lambda value: nodes * procs % value == 0)


@given(st.integers(1, 4), st.sampled_from([2, 4, 8]), st.sampled_from([1, 2]), SMALL, st.integers(1, 1000))
def test_an_impossible_batch_is_answered_with_the_nearest_that_work(nodes, procs, tp, micro, total):
    step = micro * nodes * procs // tp
    findings = arithmetic_findings(job(tp, micro, total), nodes, procs)
    assert ok(findings) == (total % step == 0)
    if findings:
        assert suggested(findings) == nearest_that_work(total, lambda value: value % step == 0)


@given(st.integers(1, 10_000))
def test_divisors(number):
    assert divisors(number) == [value for value in range(1, number + 1) if number % value == 0]


def test_without_a_global_batch_there_is_no_accumulation():
    layout = Layout.of(job(tp=2, micro=3), 2, 4)
    assert (layout.accumulation, layout.global_batch) == (1, 12)


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 6))
def test_a_rank_stands_in_its_groups_at_its_coordinates(dp, cp, tp):
    layout = Layout(dp * cp, tp, tp, cp=cp)
    assert list(layout.axes.items()) == [("dp", dp), ("cp", cp), ("tp", tp)]
    for axis, size in layout.axes.items():
        assert all([layout.coordinate(rank, axis) for rank in group] == [*range(size)] for group in layout.groups(axis))
    places = [tuple(layout.coordinate(rank, axis) for axis in layout.axes) for rank in range(layout.world_size)]
    assert places == list(product(range(dp), range(cp), range(tp)))
