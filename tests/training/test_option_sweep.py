"""Random combinations of the ledger's options, on random layouts, give what one process gives."""

import pytest

from tests.support import option_ledger as ledger
from tests.support import option_sweep as sweep

# Each seed's cases have every variation.
CASES = {f"{seed}-{index}": case for seed in range(3) for index, case in enumerate(sweep.cases(seed))}

# Combinations that once failed. A change to the ledger deals the seeds' cases anew, and these stay.
EVERY_SECOND_LAYER = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"every_n_layers": 2}}
BY_LENGTH = {**ledger.PERSISTENT, "train_sampling_strategy": "group_by_length", "max_steps": 8}
MIN_LR = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 9e-4}}
FOUND = {
    "dora-resumed": ("dpo", {"tp": 2}, {**ledger.LORA, **ledger.RESUMED, **MIN_LR, "use_dora": True}, {}),
    "dpo-every-second-layer": ("dpo", {"zero_stage": 1}, MIN_LR, EVERY_SECOND_LAYER),
    "by-length-persistent": ("sft", {"zero_stage": 2}, BY_LENGTH, {}),
    "4-bits-dtype-auto": ("sft", {"tp": 2}, ledger.NF4, {"dtype": "auto"}),
}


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


@pytest.mark.parametrize(("kind", "parallel", "options", "harmless"), FOUND.values(), ids=FOUND)
def test_a_combination_that_once_failed_matches(pool, inputs, tmp_path, kind, parallel, options, harmless):
    case = sweep.Case(kind, [ledger.Variation(options | harmless)], parallel, is_script=False)
    stock = sweep.in_one_process(kind, options, inputs, tmp_path / "stock")
    sweep.assert_same(sweep.on_the_layout(case, pool, inputs, tmp_path / "ours"), stock)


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
