"""Which of a script's models ZeRO-3 may shard while they are loaded."""

import accelerate
import pytest
import torch
import transformers

from mnlaunch.training.script_model.loading import is_cheap_unsharded

LARGE = transformers.LlamaConfig(dtype="bfloat16")  # 7B
SMALL = transformers.LlamaConfig(dtype="bfloat16", num_hidden_layers=2)


@pytest.fixture(autouse=True)
def no_accelerator(monkeypatch):
    for state in (accelerate.state.AcceleratorState, accelerate.PartialState):
        monkeypatch.setattr(state, "_shared_state", {})


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (SMALL, {"dtype": torch.float32}, True),
        (LARGE, {}, True),
        (LARGE, {"dtype": torch.bfloat16}, True),
        (LARGE, {"dtype": "float32"}, False),
        (LARGE, {"torch_dtype": torch.float16}, False),
        (transformers.MixtralConfig(dtype="bfloat16"), {}, False),
    ],
)
def test_a_model_is_ordinary_unless_each_rank_would_hold_a_large_copy(tmp_path, config, options, expected):
    config.save_pretrained(tmp_path)
    assert is_cheap_unsharded(str(tmp_path), options) == expected


def test_a_model_from_a_config_is_ordinary_if_it_is_small():
    assert is_cheap_unsharded(SMALL, {})
    assert not is_cheap_unsharded(LARGE, {})


def test_a_scripts_own_accelerator_gets_a_large_model_in_shards(tmp_path):
    LARGE.save_pretrained(tmp_path)
    accelerate.Accelerator(cpu=True)
    assert not is_cheap_unsharded(str(tmp_path), {})
