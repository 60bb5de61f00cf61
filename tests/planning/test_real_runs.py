"""The estimates against real runs of the built-in SFT, on two namespace hosts."""

import pytest

from mnlaunch.planning.room import Room
from tests.support.real_runs import CASES, EXPERT_LORA, run_case

TOLERANCES = {"states": 0.02, "activations": 0.15, "traffic": 0.10, "checkpoint": 0.05}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("real-runs")


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(7)
def test_estimates_match_what_a_run_holds_and_sends(case, pool, folder):
    run = run_case(pool, folder, CASES[case])
    assert all(Room(**rank["room"]) == Room.of(run.setup) for rank in run.ranks)
    errors = {term: estimated / measured - 1 for term, (estimated, measured) in run.pairs().items()}
    assert all(abs(errors[term]) <= limit for term, limit in TOLERANCES.items()), errors


@pytest.mark.slow
@pytest.mark.sweep
def test_the_states_of_adapters_on_experts(pool, folder):
    estimated, measured = run_case(pool, folder, EXPERT_LORA).pairs()["states"]
    assert estimated == pytest.approx(measured, rel=TOLERANCES["states"])
