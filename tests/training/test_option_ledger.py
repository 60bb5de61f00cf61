"""The ledger has every option of the installed libraries, and says of each what the tests and the product do."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

from mnlaunch.findings import UsageError
from mnlaunch.job import train
from mnlaunch.job.load import job_from
from mnlaunch.validation.validate import validate
from tests.support import option_ledger as ledger
from tests.support import option_sweep as sweep

ROOT = Path(__file__).parents[2]
RECORDED = ledger.compared() | ledger.without_effect() | set(ledger.REFUSED)


def test_every_option_of_the_installed_libraries_is_recorded():
    """An older release may lack some. One that a newer release adds must be recorded before that counts as tested."""
    import transformers
    import trl

    installed = set()
    for options in (transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig, trl.ModelConfig):
        installed |= {field.name for field in dataclasses.fields(options) if field.init}
    for trainer in (transformers.Trainer, trl.SFTTrainer, trl.DPOTrainer):
        installed |= {f"Trainer.{name}" for name in inspect.signature(trainer.__init__).parameters if name != "self"}
    assert sorted(installed - RECORDED) == [], "add these to tests/support/option_ledger.py"


def test_every_entry_is_an_option_of_the_pinned_releases_and_has_one_status():
    options = {name for name in RECORDED if not name.startswith("Trainer.")}
    assert options - set(train.options()) == set()
    assert len(RECORDED) == len(ledger.compared()) + len(ledger.without_effect()) + len(ledger.REFUSED)


@pytest.mark.parametrize("seed", [0, 99])
def test_the_sweep_of_any_seed_has_every_variation(seed):
    swept = {id(variation) for case in sweep.cases(seed) for variation in case.variations}
    assert swept == {id(variation) for variation in sweep.EVERY_VARIATION}


@pytest.mark.parametrize(("option", "test"), ledger.COMPARED_ELSEWHERE.items())
def test_the_test_that_compares_an_option_exists(option, test):
    file, name = test.split("::")
    source = (ROOT / file).read_text()
    assert f"def {name}(" in source
    assert f'"{option}"' in source


@pytest.mark.parametrize(("option", "values"), ledger.REFUSED.items(), ids=ledger.REFUSED)
def test_what_is_recorded_as_refused_is_refused_before_the_queue(option, values):
    job = {"precision": "fp32", "parallel": {"tp": 2}, "train": {"model_name_or_path": "a/b", "dataset_name": "c/d"}}
    validate(job_from(job), files=False)
    job["train"] |= values
    assert option in values
    with pytest.raises(UsageError):
        validate(job_from(job), files=False)


def test_the_manual_names_every_option_that_is_refused_or_that_the_sweep_does_not_try():
    named = re.findall(r"`([a-z0-9_*]+)", (ROOT / "docs/options.md").read_text())
    untried = [name for values in ledger.NO_EFFECT.values() for name in values if values[name] is ledger.UNTRIED]
    patterns = "|".join(name.replace("*", ".*") for name in named)
    assert [name for name in [*ledger.REFUSED, *untried] if not re.fullmatch(patterns, name)] == []
