"""Tiny models and data, built offline, for the demo and for comparing layouts."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from mnlaunch.families.experts import ROUTER_BIAS

PAD, EOS, UNKNOWN = 0, 1, 2

_SPECIAL_WORDS = ["<pad>", "</s>", "<unk>", "user", "assistant"]  # the first ids of the vocabulary
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s> "
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_TEST_ROWS = 11


def llama(**changes: Any) -> LlamaConfig:
    """The config of a two-layer Llama, with sizes that do not split evenly."""
    settings = {
        "hidden_size": 32,
        "intermediate_size": 70,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "vocab_size": 101,
        "initializer_range": 0.2,
    }
    return LlamaConfig(**(settings | changes))


def has_towers(config: PreTrainedConfig) -> bool:
    """Whether the model has an encoder for images or audio beside its language model."""
    return config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def language_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """The part of a config that describes the language model. An encoder-decoder is all language model."""
    if config.is_encoder_decoder:
        return config
    return config.get_text_config()


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM]:
    """The class of transformers that builds this model with its head."""
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    if has_towers(config):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def write_model(config: PreTrainedConfig, folder: Path) -> None:
    """Saves a model with random weights, and a tokenizer whose words are w5, w6 and so on.

    The ids of the special tokens in `config` are changed to that tokenizer's.
    """
    text = language_config(config)
    text.pad_token_id = PAD
    text.eos_token_id = EOS
    special_tokens = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    try:
        text.bos_token_id = None
    except StrictDataclassError:  # the family must have one
        text.bos_token_id = EOS
        special_tokens["bos_token"] = "</s>"
    if config.is_encoder_decoder:
        config.decoder_start_token_id = PAD
    _write_weights(config, folder)
    _write_tokenizer(text.vocab_size, special_tokens, folder)


def _write_weights(config: PreTrainedConfig, folder: Path) -> None:
    torch.manual_seed(0)
    save_with_noise(auto_class(config).from_config(config, dtype=torch.float32), folder)


def save_with_noise(model: PreTrainedModel, folder: Path) -> None:
    """Saves a new model, once its biases and norms have random values too."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Zero biases and unit norms would hide a bias that is added twice.
            if parameter.ndim == 1 or name.endswith("_proj_bias"):
                parameter += 0.1 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith(ROUTER_BIAS):  # at zero, it could be lost unnoticed
                buffer += 0.1 * torch.randn_like(buffer)
    model.save_pretrained(folder)


def _write_tokenizer(vocabulary: int, special_tokens: dict[str, str], folder: Path) -> None:
    ids = {word: index for index, word in enumerate(_SPECIAL_WORDS + _ordinary_words(vocabulary))}
    backend = Tokenizer(models.WordLevel(ids, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_CHAT_TEMPLATE, **special_tokens)
    tokenizer.save_pretrained(folder)


def _ordinary_words(vocabulary: int) -> list[str]:
    """Each is named after its id."""
    return [f"w{index}" for index in range(len(_SPECIAL_WORDS), vocabulary)]


def write_data(folder: Path, vocabulary: int, form: str = "text", rows: int = 45) -> None:
    """Writes train.jsonl and test.jsonl, with rows of unequal length that count upwards, which a model can learn.

    Args:
        folder: Where the files go.
        vocabulary: The size of the model's vocabulary.
        form: text, completion, chat, or ids for a family that imposes its own tokenizer class, as Qwen2 does.
        rows: How many rows the train split has.
    """
    words = _ordinary_words(vocabulary)

    def make_row(rng: random.Random) -> dict[str, Any]:
        prompt_words, completion_words = _counting(words, rng)
        prompt = " ".join(prompt_words)
        completion = " ".join(completion_words)
        ids = [int(word.removeprefix("w")) for word in prompt_words + completion_words]
        by_form: dict[str, dict[str, Any]] = {
            "text": {"text": f"{prompt} {completion}"},
            "ids": {"input_ids": [*ids, EOS]},
            "completion": {"prompt": prompt, "completion": f" {completion}"},
            "chat": {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]},
        }
        return by_form[form]

    _write_splits(folder, rows, make_row)


def write_pairs(folder: Path, model: Path, rows: int = 45) -> None:
    """Writes preference pairs: the chosen completion goes on counting, and the rejected one is random.

    TRL takes no token ids for pairs. So the words of the tokenizer in `model`, a folder of `write_model`, become added
    tokens, which hold in any class of tokenizer.
    """
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    ids = tokenizer.get_vocab()
    words = [word for word in sorted(ids, key=ids.get) if word.startswith("w")]
    tokenizer.add_tokens(words)
    tokenizer.save_pretrained(model)

    def make_row(rng: random.Random) -> dict[str, Any]:
        prompt, chosen = _counting(words, rng)
        rejected = rng.choices(words, k=rng.randint(2, 12))
        return {"prompt": "".join(prompt), "chosen": "".join(chosen), "rejected": "".join(rejected)}

    _write_splits(folder, rows, make_row)


def _counting(words: list[str], rng: random.Random) -> tuple[list[str], list[str]]:
    """A run of consecutive words, cut into a prompt and its completion."""
    start = rng.randrange(len(words))
    length = rng.randint(5, 23)
    run = [words[(start + offset) % len(words)] for offset in range(length)]
    return run[: length // 3], run[length // 3 :]


def _write_splits(folder: Path, train_rows: int, make_row: Callable[[random.Random], dict[str, Any]]) -> None:
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train_rows), ("test", _TEST_ROWS)):
        lines = [json.dumps(make_row(rng)) + "\n" for _ in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(lines))
