"""A tiny vision model with its family's real processor, and rows with images, for comparing layouts."""

import io
import json
import random
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from mnlaunch.verify import tiny

COLOURS = ("red", "green", "blue", "yellow")

_PATCH = 4  # pixels
_TEST_ROWS = 11
_TEMPLATE = (
    "{% for m in messages %}{{ m.role + '\\n' }}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)


def write_model(config: PreTrainedConfig, folder: Path, template: str | None = None) -> None:
    """Saves a model with random weights, and its processor.

    Args:
        config: A small one, of a family in `VISION`. It is changed to take small images and this tokenizer's ids.
        folder: Where the files go.
        template: The chat template. By default, a plain one.
    """
    set_up = _set_up_gemma3 if config.model_type == "gemma3" else _set_up_qwen
    tokenizer, image_text, processor = set_up(config)
    text = config.text_config
    text.vocab_size = max(text.vocab_size, len(tokenizer))
    tiny.write_model(config, folder)
    _fill_zero_matrices(folder / "model.safetensors")
    tokenizer.chat_template = template or _TEMPLATE.replace("IMAGE", image_text)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(processor))


def _fill_zero_matrices(file: Path) -> None:
    """A new Gemma 3 has a projector of zeros, through which no image would be seen."""
    weights = load_file(file)
    for name, weight in weights.items():
        if weight.ndim == 2 and not weight.any():
            weights[name] = torch.randn_like(weight) / len(weight) ** 0.5
    save_file({name: weight.clone() for name, weight in weights.items()}, file, metadata={"format": "pt"})


def _set_up_gemma3(config: PreTrainedConfig) -> tuple[PreTrainedTokenizerFast, str, dict[str, Any]]:
    """Returns the tokenizer, what a chat template writes for an image, and the processor's settings."""
    side = 4 * _PATCH
    config.vision_config.update({"image_size": side, "patch_size": _PATCH})
    config.mm_tokens_per_image = 4
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _tokenizer(["<end_of_turn>", "<start_of_turn>", "<bos>"], {**named, "bos_token": "<bos>"})
    config.boi_token_id, config.eoi_token_id, config.image_token_id = tokenizer.convert_tokens_to_ids([*named.values()])
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": side, "width": side}}
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4, "image_processor": images}
    return tokenizer, named["boi_token"], processor


def _set_up_qwen(config: PreTrainedConfig) -> tuple[PreTrainedTokenizerFast, str, dict[str, Any]]:
    """As `_set_up_gemma3`."""
    tower, text = config.vision_config, config.text_config
    tower.update({"patch_size": _PATCH, "num_position_embeddings": 16, "out_hidden_size": text.hidden_size})
    # Time, height and width each get some of RoPE's frequencies.
    rope = text.rope_parameters
    rope["partial_rotary_factor"] = 1.0
    third = text.head_dim // 6
    rope["mrope_section"] = [text.head_dim // 2 - 2 * third, third, third]

    image = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    tokenizer = _tokenizer(["<|im_end|>", "<|im_start|>", "<|video_pad|>", *image], {})
    ids = tokenizer.convert_tokens_to_ids([*image, "<|video_pad|>"])
    config.vision_start_token_id, config.image_token_id, config.vision_end_token_id, config.video_token_id = ids
    token_area = (_PATCH * tower.spatial_merge_size) ** 2
    sizes = {
        "patch_size": _PATCH,
        "temporal_patch_size": tower.temporal_patch_size,
        "merge_size": tower.spatial_merge_size,
        "size": {"shortest_edge": token_area, "longest_edge": 64 * token_area},
    }
    processor = {
        "processor_class": "Qwen3VLProcessor",
        "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", **sizes},
        "video_processor": {"video_processor_type": "Qwen3VLVideoProcessor", **sizes},
    }
    return tokenizer, "".join(image), processor


def _tokenizer(special: list[str], named: dict[str, str]) -> PreTrainedTokenizerFast:
    """Each printable character is a token. Line breaks merge, as they do in the real ones around Gemma's images.

    Args:
        special: Its special tokens. The first ends a turn.
        named: Those that the processor asks for by name.
    """
    special = list(dict.fromkeys(["<pad>", *special, *named.values()]))
    space, line_break = "Ġ", "Ċ"
    words = [*special, *map(chr, range(33, 127)), space, line_break, 2 * line_break, 3 * line_break]
    merges = [(line_break, line_break), (2 * line_break, line_break)]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    standard = {"pad_token": "<pad>", "eos_token": special[1], "bos_token": named.get("bos_token")}
    own = {name: token for name, token in named.items() if name not in standard}
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=own, **standard)


def picture(colour: str, rng: random.Random) -> Image.Image:
    """A patch of one colour, with some noise, of a random size."""
    plain = np.asarray(Image.new("RGB", (rng.randint(8, 28), rng.randint(8, 20)), colour))
    noise = np.random.default_rng(rng.randrange(1 << 32)).integers(0, 60, plain.shape)
    return Image.fromarray((0.75 * plain + noise).astype(np.uint8))


def mixed_counts(batch: int) -> list[int]:
    """The images of each row, for four steps of `batch` rows: mixed, none, only in one row, and in every row."""
    mixed = [(2, 0, 0, 1)[row % 4] for row in range(batch)]
    return [*mixed, *[0] * batch, 1, *[0] * (batch - 1), *[1] * batch]


def write_data(folder: Path, image_counts: list[int]) -> None:
    """Writes train.parquet and test.parquet, with prompts that ask for the colours of their images.

    Args:
        folder: Where the files go.
        image_counts: How many images each training row has.
    """
    rng = random.Random(0)
    message = datasets.List({"role": datasets.Value("string"), "content": datasets.Value("string")})
    features = datasets.Features(prompt=message, completion=message, images=datasets.List(datasets.Image()))
    folder.mkdir(parents=True, exist_ok=True)
    for split, counts in (("train", image_counts), ("test", image_counts[:_TEST_ROWS])):
        rows = [_row(count, rng) for count in counts]
        datasets.Dataset.from_list(rows, features).to_parquet(folder / f"{split}.parquet")


def _row(image_count: int, rng: random.Random) -> dict[str, Any]:
    colours = rng.choices(COLOURS, k=image_count)
    images = []
    for colour in colours:
        file = io.BytesIO()
        picture(colour, rng).save(file, "PNG")
        images.append({"bytes": file.getvalue(), "path": None})
    number = rng.randrange(10 ** rng.randint(1, 5))
    question, answer = ("Colour?", " ".join(colours)) if colours else (f"After {number}?", str(number + 1))
    prompt = [{"role": "user", "content": question}]
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer}], "images": images}
