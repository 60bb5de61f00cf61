"""Which of a script's models ZeRO-3 may shard while they are loaded."""

import pytest
import torch
import transformers

from mnlaunch.training.process import this_rank
from mnlaunch.training.script_model.loading import loads_unsharded

LARGE = transformers.LlamaConfig(dtype="bfloat16")  # 7B
SMALL = transformers.LlamaConfig(dtype="bfloat16", num_hidden_layers=2)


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
def test_a_model_is_ordinary_unless_each_rank_would_hold_a_large_copy(tmp_path, monkeypatch, config, options, expected):
    config.save_pretrained(tmp_path)
    monkeypatch.setattr(this_rank, "script", "train.py")
    assert loads_unsharded(str(tmp_path), options) == expected
