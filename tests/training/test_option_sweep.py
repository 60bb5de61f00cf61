"""Random combinations of the ledger's options, on random layouts, give what one process gives."""

import pytest

from tests.support import option_ledger as ledger
from tests.support import option_sweep as sweep

# Each seed's cases have every variation.
CASES = {f"{seed}-{index}": case for seed in range(3) for index, case in enumerate(sweep.cases(seed))}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return sweep.Inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.sample(6)
def test_a_combination_matches_one_process(pool, inputs, tmp_path, case):
    print(case)
    stock = sweep.in_one_process(case.kind, case.stock_options, inputs, tmp_path / "stock")
    ours = sweep.on_the_layout(case, pool, inputs, tmp_path / "ours")
    sweep.assert_same(ours, stock)


@pytest.mark.parametrize("variation", ledger.VARIATIONS, ids=lambda variation: "+".join(variation.sets))
@pytest.mark.sweep
def test_the_comparison_would_notice_if_an_option_were_ignored(inputs, tmp_path, variation):
    kind = variation.kinds[0]
    changed = sweep.in_one_process(kind, variation.options, inputs, tmp_path / "changed")
    try:
        ignored = sweep.in_one_process(kind, variation.given, inputs, tmp_path / "ignored")
    except KeyError:  # the rows cannot be read without it
        assert "dataset_text_field" in variation.sets
        return
    with pytest.raises(AssertionError):
        sweep.assert_same(ignored, changed)
