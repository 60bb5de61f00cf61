"""Reading config.json: shapes against transformers' own models, and files as people save them."""

import copy
import json
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.families.catalog import TESTED_FAMILIES, shape_of
from mnlaunch.families.config import ModelConfig, find_config, read_config
from mnlaunch.families.shape import shards
from mnlaunch.findings import Failure, UsageError
from mnlaunch.job.load import job_from

CONFIGS = Path(__file__).parents[1] / "planning/configs"
SMOL = json.loads((CONFIGS / "smol-135m.json").read_text())
_DECODER = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 3, "num_attention_heads": 6}
_DECODER |= {"num_key_value_heads": 2}
_T5 = {"d_model": 40, "d_ff": 70, "d_kv": 16, "num_heads": 3, "num_layers": 2}
_SHARED = {"num_experts": 8, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 30}
_GROUPED = {"n_routed_experts": 16, "moe_intermediate_size": 24, "n_shared_experts": 2}
SIZES = [
    ("llama", {**_DECODER, "attention_bias": True, "mlp_bias": True, "head_dim": 10}),
    ("llama", {**_DECODER, "tie_word_embeddings": True}),
    ("mistral", _DECODER),
    ("qwen2", _DECODER),
    ("qwen3", _DECODER),
    ("mixtral", {**_DECODER, "num_local_experts": 4}),
    ("qwen3_moe", {**_DECODER, "num_experts": 8, "moe_intermediate_size": 24}),
    ("qwen3_moe", {**_DECODER, "num_experts": 8, "moe_intermediate_size": 24, "mlp_only_layers": [0]}),
    ("qwen3_moe", {**_DECODER, "num_experts": 8, "moe_intermediate_size": 24, "decoder_sparse_step": 2}),
    ("gpt_oss", {**_DECODER, "num_local_experts": 5, "head_dim": 8}),
    ("qwen2_moe", {**_DECODER, **_SHARED, "decoder_sparse_step": 2, "qkv_bias": False}),
    ("qwen2_moe", {**_DECODER, **_SHARED, "mlp_only_layers": [0, 1, 2]}),
    ("qwen3_5_moe_text", {**_DECODER, **_SHARED, "full_attention_interval": 3, "mlp_only_layers": [0]}),
    ("olmoe", {**_DECODER, "num_experts": 8, "attention_bias": True}),
    ("glm4_moe", {**_DECODER, **_GROUPED, "attention_bias": True}),
    ("glm4_moe", {**_DECODER, **_GROUPED, "use_qk_norm": True, "first_k_dense_replace": 0, "n_shared_experts": 0}),
    ("deepseek_v3", {**_DECODER, **_GROUPED, "first_k_dense_replace": 1, "attention_bias": True}),
    ("deepseek_v3", {**_DECODER, **_GROUPED, "first_k_dense_replace": 2, "q_lora_rank": None, "v_head_dim": 20}),
    ("gpt2", {"n_embd": 48, "n_head": 6, "n_layer": 2}),
    ("t5", _T5),
    ("t5", {**_T5, "feed_forward_proj": "gated-gelu", "num_decoder_layers": 3}),
    ("ministral3", _DECODER),
    ("gemma3_text", {**_DECODER, "attention_bias": True}),
    ("phi3", {**_DECODER, "pad_token_id": 0}),
    ("olmo2", {**_DECODER, "attention_bias": True}),
    ("olmo3", _DECODER),
    ("qwen3_5_text", {**_DECODER, "full_attention_interval": 3, "linear_key_head_dim": 24}),
]
# The sizes of Gemma 4 E2B's language model, and of 26B-A4B's.
_E2B = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_key_value_heads": 1}
_E2B |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_E2B |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
_A4B = {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
_A4B |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
_A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA4 = {"model_type": "gemma4", "text_config": _E2B, "vision_config": {}, "audio_config": {}}
_FEW = {"num_hidden_layers": 2}
MULTIMODAL = [
    GEMMA4,
    {"model_type": "gemma4", "text_config": _A4B, "vision_config": _FEW},
    {"model_type": "gemma3", "text_config": _FEW, "vision_config": {}},
    {"model_type": "gemma3", "text_config": _FEW, "vision_config": {**_FEW, "vision_use_head": False}},
    {"model_type": "mistral3", "text_config": _FEW, "vision_config": {}, "tie_word_embeddings": False},
    {"model_type": "qwen3_5", "text_config": {"num_hidden_layers": 5}, "vision_config": {}},
    {"model_type": "qwen3_5_moe", "text_config": {"num_hidden_layers": 5}, "vision_config": {}},
    {"model_type": "phi4_multimodal", **_FEW, "vision_config": {}, "audio_config": {}},
]


def model_from(data):
    return shape_of(ModelConfig(data))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "sizes"), SIZES)
def test_counts_the_parameters_that_transformers_builds(family, sizes):
    import transformers

    assert set(TESTED_FAMILIES) <= {name for name, _ in SIZES} | {data["model_type"] for data in MULTIMODAL}
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    built = auto.from_config(transformers.AutoConfig.for_model(family, vocab_size=101, **sizes))
    assert model_from({"model_type": family, "vocab_size": 101, **sizes}).parameters == built.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize("data", MULTIMODAL, ids=lambda data: data["model_type"])
def test_counts_a_multimodal_models_towers(data):
    import torch
    import transformers

    from mnlaunch.training.model.towers import tower_parameters
    from mnlaunch.verify.tiny import auto_class

    config = transformers.AutoConfig.for_model(**copy.deepcopy(data))
    with torch.device("meta"):
        built = auto_class(config).from_config(config)
    towers = sum(parameter.numel() for parameter in tower_parameters(built))
    for model in (model_from(data), model_from(config.to_dict())):  # as it is published, and as it is saved
        assert (model.parameters, model.tower_parameters) == (built.num_parameters(), towers)


def test_counts_the_active_parameters():
    qwen, gemma = shape_of(read_config(CONFIGS / "qwen3-30b-a3b.json")), model_from(GEMMA4)
    assert (qwen.parameters, qwen.active_parameters) == (30_532_122_624, 30_532_122_624 - 48 * 120 * 3 * 2048 * 768)
    assert (round(gemma.parameters / 1e9, 1), round(gemma.active_parameters / 1e9, 1)) == (5.1, 4.6)
    assert round(model_from(MULTIMODAL[1]).active_parameters / 1e9, 1) == 3.8


@pytest.mark.parametrize(
    ("name", "published"), [("smol-135m", 134_515_008), ("llama-8b", 8_030_261_248), ("llama-70b", 70_553_706_496)]
)
def test_counts_the_parameters_of_known_models(name, published):
    assert shape_of(read_config(CONFIGS / f"{name}.json")).parameters == published


# Published mixtures: how each differs from its type's default config, and the billions of parameters, all and active.
_GLM = {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}
_GLM_355B = {"hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "use_qk_norm": True}
_GLM_355B |= {"num_hidden_layers": 92, "n_routed_experts": 160, "first_k_dense_replace": 3}
MIXTURES = {
    "DeepSeek-V3": ({"model_type": "deepseek_v3"}, 671.0, 37.6),
    "GLM-4.5": (_GLM | _GLM_355B, 352.8, 33.6),
    "GLM-4.5-Air": (_GLM, 106.9, 13.4),
    "Qwen1.5-MoE-A2.7B": ({"model_type": "qwen2_moe"}, 14.3, 2.7),
    "Qwen3.5-35B-A3B": ({"model_type": "qwen3_5_moe_text"}, 34.7, 3.5),
    "OLMoE-1B-7B": ({"model_type": "olmoe", "intermediate_size": 1024}, 6.9, 1.3),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_counts_published_mixtures(name):
    data, total, active = MIXTURES[name]
    model = model_from(data)
    assert (round(model.parameters / 1e9, 1), round(model.active_parameters / 1e9, 1)) == (total, active)


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXTURES)
def test_a_published_mixture_and_its_shards_are_what_the_ranks_would_hold(name):
    import torch
    import transformers

    from mnlaunch.job.layout import Layout
    from mnlaunch.training.mesh import Mesh
    from mnlaunch.training.model.tensor_parallel.parallelize import parallelize

    data = MIXTURES[name][0]
    config = transformers.AutoConfig.for_model(**data)
    model = model_from(data)
    for tp, rank in ((8, 0), (6, 5)):
        with torch.device("meta"):
            built = transformers.AutoModelForCausalLM.from_config(config)
        assert model.parameters == built.num_parameters()
        routed = sum(each.numel() for path, each in built.named_parameters() if ".experts." in path)
        idle = routed * (1 - config.num_experts_per_tok / model.experts)
        assert model.active_parameters == pytest.approx(built.num_parameters() - idle, abs=1)
        parallelize(built, Mesh(torch.device("cpu"), Layout(1, tp, tp), rank=rank), sequence_parallel=False)
        assert model.shard(tp, rank).parameters == built.num_parameters()


def test_a_shard_holds_whole_experts():
    model = model_from({"model_type": "mixtral", "vocab_size": 101, **_DECODER, "num_local_experts": 5})
    first, second = (model.shard(2, rank) for rank in range(2))
    assert (first.held_experts, second.held_experts, first.ffn) == (3, 2, 70)
    assert first.active_ffn + second.active_ffn == pytest.approx(2 * 70)


@given(st.integers(1, 8), st.integers(1, 5), st.data())
def test_the_ranks_shards_add_up_to_the_model(kv_heads, group, data):
    model = model_from({**SMOL, "num_attention_heads": kv_heads * group, "num_key_value_heads": kv_heads})
    tp = data.draw(st.integers(1, model.max_tp))
    parts = [model.shard(tp, rank) for rank in range(tp)]
    for size in ("heads", "ffn", "vocab"):
        assert sum(getattr(part, size) for part in parts) == getattr(model, size)
    assert min(part.heads for part in parts) >= 1
    assert shards(model, tp)[0][0].parameters == max(part.parameters for part in parts)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").replace("  ", "\t").encode(),
        lambda text: text.replace("576", '"576"').replace("1536", "1.536e3").replace("true", '"True"').encode(),
    ],
)
def test_reads_a_config_however_it_was_saved(save, tmp_path):
    (tmp_path / "config.json").write_bytes(save(json.dumps(SMOL, indent=2)))
    assert shape_of(read_config(tmp_path)) == model_from(SMOL)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{\n"a": "http://x", // note\n"b": 1}', "has a comment"),
        ('{"a": "#", "b": 1,\n}', "trailing comma"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "no JSON object"),
        ('{"model_type": "resnet"}', "no hidden_size"),
        (json.dumps({**SMOL, "vocab_size": -1}), "vocab_size is -1"),
        (json.dumps({**SMOL, "hidden_size": [1]}), "hidden_size is [1]"),
        (json.dumps({**SMOL, "num_key_value_heads": 2}), "9 heads do not go with 2"),
    ],
)
def test_a_bad_config_gets_a_message_that_names_the_cause(text, words, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UsageError) as refused:
        shape_of(read_config(tmp_path))
    assert words in refused.value.findings[0].message


def hub_job():
    return job_from({"train": {"model_name_or_path": "some/model"}}, trains=False)


def test_finds_a_config_in_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--some--model"
    for name, text in (("refs/main", "abc"), ("snapshots/abc/config.json", "{}")):
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert find_config(hub_job(), download=False) == repository / "snapshots/abc/config.json"


def test_gives_up_on_a_hub_that_never_answers(monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args, **kwargs: time.sleep(60))
    monkeypatch.setattr("mnlaunch.hub.ANSWER_SECONDS", 0.1)
    with pytest.raises(Failure, match=r"(?s)does not answer.*--model-config"):
        find_config(hub_job(), download=True)
