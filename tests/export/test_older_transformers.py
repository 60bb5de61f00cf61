"""An exported model gives the same logits and tokens under transformers 4.57 as under 5, or does not load there."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers as hf

from mnlaunch.verify import tiny
from tests.support.exports import MODELS, TOKENS, edit_weights, export, logits
from tests.support.families import CONFIGS, T5, UNEVEN

TEXT = " ab w5 ba"
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 2.0], "long_factor": [3.0, 4.0]}
_PHI = {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 16, "max_position_embeddings": 64}
# Each model, and some of the settings that transformers 4.57 reads. Every theta is set to 500 first.
CASES = {
    "llama": (CONFIGS["llama"], {"rope_theta": 500.0, "rope_scaling": None}),
    "llama3": (
        lambda: tiny.llama(rope_parameters={"rope_type": "llama3", **_LLAMA3}),
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
    ),
    "phi3": (
        lambda: hf.Phi3Config(**UNEVEN, **_PHI, rope_scaling=dict(_LONGROPE)),
        {"rope_theta": 500.0, "rope_scaling": _LONGROPE, "partial_rotary_factor": 0.5},
    ),
    "gpt_neox": (lambda: hf.GPTNeoXConfig(**UNEVEN, rotary_pct=0.5), {"rotary_emb_base": 500.0, "rotary_pct": 0.5}),
    "gemma3_text": (CONFIGS["gemma3_text"], {"rope_theta": 500.0, "rope_local_base_freq": 500.0}),
    "qwen3_moe": (MODELS["qwen3_moe"], {"rope_theta": 500.0, "num_experts": 11}),
    "flan-t5": (CONFIGS["t5-gated"], {"tie_word_embeddings": False}),
    "mt5": (lambda: hf.MT5Config(**T5), {"tie_word_embeddings": False}),
}
OTHERS = ("mistral", "qwen2", "qwen3", "olmo2", "olmo3", "gemma3", "mistral3", "t5", "gpt2-small-vocabulary", "glm4")


def write_model(config, folder):
    rope = getattr(tiny.language_config(config), "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        if isinstance(settings, dict) and "rope_theta" in settings:
            settings["rope_theta"] = 500.0
    tiny.write_model(config, folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


def results(folder):
    model = tiny.auto_class(hf.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    return logits(model), dict(hf.AutoTokenizer.from_pretrained(folder)(TEXT))


def exported(source, out):
    """Exports, and returns the source's results, which transformers 5 must get from the export too."""
    export(source, "--out", out)
    before, after = results(source), results(out)
    assert after[0].equal(before[0]) and after[1] == before[1]
    return before


@pytest.mark.parametrize("name", CASES)
def test_the_old_names_are_there_and_change_nothing(tmp_path, name):
    make, old_settings = CASES[name]
    exported(write_model(make(), tmp_path / "model"), tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert {key: config.get(key) for key in old_settings} == old_settings
    tokenizer = json.loads((tmp_path / "out/tokenizer_config.json").read_text())
    assert tokenizer["tokenizer_class"] == "PreTrainedTokenizerFast"


_READ_WITH_4_57 = """
import json, sys, torch, transformers as hf
assert hf.__version__.startswith("4.57.")
ids, text = torch.tensor(json.loads(sys.argv[1])), sys.argv[2]
for folder in sys.argv[3:]:
    try:
        config = hf.AutoConfig.from_pretrained(folder)
    except ValueError as problem:
        torch.save(str(problem), folder + ".pt")
        continue
    model = getattr(hf, config.architectures[0]).from_pretrained(folder).eval()
    decoder = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    tokens = dict(hf.AutoTokenizer.from_pretrained(folder)(text))
    torch.save((model(input_ids=ids, **decoder).logits.detach(), tokens), folder + ".pt")
"""


@pytest.mark.sweep
def test_under_the_real_release(tmp_path):
    """It is installed into a folder of its own, and borrows this environment's torch."""
    from uv import find_uv_bin

    install = [find_uv_bin(), "--system-certs", "pip", "install", "--python", sys.executable, "transformers==4.57.*"]
    subprocess.run([*install, "--target", tmp_path / "old"], check=True, timeout=900)
    configs = {name: make for name, (make, _) in CASES.items()} | {name: CONFIGS[name] for name in OTHERS}
    sources = {name: write_model(make(), tmp_path / "models" / name) for name, make in configs.items()}

    words = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "<pad>", "▁", "a", "b", "▁a"])}
    tokenizers = {
        "llama": hf.LlamaTokenizer(vocab=words, merges=[("▁", "a")], add_bos_token=False),
        "mistral": hf.LlamaTokenizer(vocab=words, merges=[("▁", "a")], add_bos_token=True, add_prefix_space=True),
        "qwen2": hf.Qwen2Tokenizer(vocab=words, merges=[], extra_special_tokens=["<tool>"]),
    }
    for name, tokenizer in tokenizers.items():
        tokenizer.save_pretrained(sources[name])
    sources["refused"] = write_model(CONFIGS["t5"](), tmp_path / "models/refused")
    own_head = {"lm_head.weight": torch.randn(101, 32)}
    edit_weights(sources["refused"] / "model.safetensors", lambda weights: weights.update(own_head))
    expected = {name: exported(source, tmp_path / name) for name, source in sources.items()}

    folders = [tmp_path / name for name in sources]
    command = [sys.executable, "-c", _READ_WITH_4_57, json.dumps(TOKENS.tolist()), TEXT, *folders]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path / "old")}, check=True, timeout=900)

    del expected["refused"]
    assert "This model needs transformers 5" in torch.load(tmp_path / "refused.pt")
    for name, (wanted_logits, wanted_tokens) in expected.items():
        old_logits, old_tokens = torch.load(tmp_path / f"{name}.pt")
        torch.testing.assert_close(old_logits, wanted_logits, atol=1e-4, rtol=1e-4, msg=name)
        assert old_tokens == wanted_tokens, name
