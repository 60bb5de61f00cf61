"""Completes a saved model's folder, so that servers and transformers 4.57 read it as transformers 5 does.

transformers 5 has renamed some settings, and writes only their new names. transformers 4.57 then silently takes its
defaults, such as a rope_theta of 10000. Both releases accept a file that has both names.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Config = dict[str, Any]

PROCESSOR_FILES = "*processor_config.json"  # for images, video and audio. Training on text loads only the tokenizer.

# By model type: the old name of each setting, and its new one.
_RENAMED = {
    "qwen3_moe": {"num_experts": "num_local_experts"},
    "qwen3_vl_moe_text": {"num_experts": "num_local_experts"},
    "falcon_mamba": {"use_falcon_mambapy": "use_mambapy"},
    "vipllava": {"vision_feature_layers": "vision_feature_layer"},
}
_ROPE_NAMES = {"rope_theta": "rope_theta", "partial_rotary_factor": "partial_rotary_factor"}
_NEOX_ROPE_NAMES = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
# Of models whose sliding and full attention have a RoPE each: the old names of the full and of the sliding theta.
_THETA_NAMES = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", "rope_theta"),
}
# In transformers 4, these replace the special tokens that tokenizer.json puts around a text with their own defaults.
_RESETTING_TOKENIZERS = ("Llama", "CodeLlama", "Gemma", "Cohere", "GPTNeoX")


def copy_processor_files(base: Path, folder: Path) -> None:
    """Gives a folder the processor files of its base model, unless it has its own."""
    if any(folder.glob(PROCESSOR_FILES)):
        return
    for file in base.glob(PROCESSOR_FILES):
        shutil.copyfile(file, folder / file.name)


def add_older_names(folder: Path) -> None:
    """Rewrites the folder's config.json and tokenizer_config.json, where it has them."""
    with _editing(folder / "config.json") as config:
        _complete_config(config)
    with _editing(folder / "tokenizer_config.json") as config:
        _complete_tokenizer(config, folder / "tokenizer.json")


@contextmanager
def _editing(path: Path) -> Iterator[Config]:
    """A JSON file's content, which is written back if it changes. A file that is absent counts as empty."""
    text = path.read_bytes() if path.is_file() else b"{}"
    content = json.loads(text)
    yield content
    if content != json.loads(text):
        path.write_text(json.dumps(content, indent=2) + "\n")


def refuse_older_releases(config: Config, reason: str) -> None:
    """Makes transformers 4 fail as it reads this config, with `reason` in its error.

    It converts the keys of `pruned_heads` to numbers, and transformers 5 no longer has that setting.
    """
    config["pruned_heads"] = {f"This model needs transformers 5: {reason}": []}


def _complete_config(config: Config) -> None:
    """Adds the old names to a config, and to those of its parts, such as text_config."""
    for key, part in list(config.items()):
        if key.endswith("_config") and isinstance(part, dict):
            _complete_config(part)
    for old, new in _RENAMED.get(config.get("model_type", ""), {}).items():
        if new in config:
            config[old] = config[new]
    # transformers 5 has this key of a multimodal model at the top, and transformers 4 in the text config.
    is_new = not str(config.get("transformers_version", "4.")).startswith("4.")
    if is_new and isinstance(config.get("text_config"), dict) and "tie_word_embeddings" in config:
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]

    rope = config.get("rope_parameters")
    if not isinstance(rope, dict):
        return
    if "rope_theta" in rope:
        _add_rope(config, rope)
    elif config.get("model_type") in _THETA_NAMES:
        _add_rope_by_layer_type(config, rope)


def _add_rope(config: Config, rope: Config) -> None:
    model_type = config.get("model_type", "")
    names = _ROPE_NAMES | _NEOX_ROPE_NAMES if model_type.startswith("gpt_neox") else _ROPE_NAMES
    for old, new in names.items():
        if new in rope:
            config[old] = rope[new]
    scaling = _scaling(rope)
    if scaling and model_type in ("phi3", "phi4_multimodal") and scaling["rope_type"] == "longrope":
        # Their old config takes exactly these three keys. It has the original length beside them.
        factors = {"short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
        if scaling.keys() <= {*factors, "type", "rope_type", "original_max_position_embeddings"}:
            scaling = {"type": "longrope", **factors}
    if scaling:
        config["rope_scaling"] = scaling


def _add_rope_by_layer_type(config: Config, rope: Config) -> None:
    full_name, sliding_name = _THETA_NAMES[config["model_type"]]
    full = rope.get("full_attention") or rope["sliding_attention"]
    sliding = rope.get("sliding_attention") or full
    config[sliding_name] = sliding["rope_theta"]
    config[full_name] = full["rope_theta"]
    if _scaling(full):
        config["rope_scaling"] = _scaling(full)
    if _scaling(sliding) or config[sliding_name] != sliding["rope_theta"]:
        refuse_older_releases(config, "the RoPE of its sliding attention has no older form")


def _scaling(rope: Config) -> Config | None:
    """The old `rope_scaling`: what the new settings hold beside theta and the rotated share. None for plain RoPE."""
    scaling = {key: value for key, value in rope.items() if key not in _ROPE_NAMES}
    scaling.setdefault("rope_type", scaling.get("type", "default"))
    is_plain = scaling["rope_type"] in ("default", "axial") and scaling.keys() <= {"rope_type", "type"}
    return None if is_plain else scaling


def _complete_tokenizer(config: Config, vocabulary: Path) -> None:
    if config.get("backend") != "tokenizers":  # only transformers 5 writes this
        return
    name = config.get("tokenizer_class", "")
    # With add_prefix_space, transformers 4 rebuilds Llama's tokenizer from tokenizer.model, which is no longer saved.
    if name == "LlamaTokenizer" and config.get("add_prefix_space") is not None:
        name = "TokenizersBackend"
        config.setdefault("padding_side", "left")
    if name == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if name.partition("Tokenizer")[0] in _RESETTING_TOKENIZERS and vocabulary.is_file():
        template = _special_token_template(json.loads(vocabulary.read_bytes()).get("post_processor") or {})
        config["add_bos_token"] = bool(template) and "SpecialToken" in template[0]
        config["add_eos_token"] = bool(template) and "SpecialToken" in template[-1]
    # transformers 4 takes only a mapping under the new name, and a list under the old one.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")


def _special_token_template(post_processor: Config) -> list[Config]:
    """The parts that tokenizer.json makes of a single text: special tokens, and the text. Empty if it adds none."""
    for step in post_processor.get("processors", [post_processor]):
        if "single" in step:
            return list(step["single"])
    return []
