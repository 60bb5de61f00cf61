from typing import get_args

from mnlaunch.job.schema import Method
from mnlaunch.job.train import options, other_method_fix
from mnlaunch.methods import METHODS, method_of


def test_the_job_file_takes_every_method_with_its_options():
    assert get_args(Method) == tuple(METHODS)
    for name in METHODS:
        assert options(name).keys() <= options().keys()
    assert other_method_fix("beta", "sft") == "remove it, or set `method: dpo`, which has it."
    assert other_method_fix("beta", "dpo") is None


def test_a_config_tells_its_method_by_any_of_its_classes():
    class DPOConfig:
        pass

    class Mine(DPOConfig):
        pass

    assert method_of(Mine()).name == "dpo"
    assert method_of(object()).name == "sft"
