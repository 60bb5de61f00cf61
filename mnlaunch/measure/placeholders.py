"""What a measured rank loads in place of the job's model and data: files of the same sizes, with no content."""

import json
import os
import random
import shutil
import string
from collections.abc import Callable
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedTokenizerFast, TrainerCallback

from mnlaunch.training.model.loading import read_config, skeleton_of
from mnlaunch.training.trainers.mixin import ParallelTrainer

FILE_BYTES = 4 << 30  # the kernel refuses to map a file that is larger than the host's memory

# Few words, so that they lie in rank 0's part of the vocabulary: the other parts' embeddings never arrive.
_SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_LETTERS = string.ascii_lowercase
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def write_model(config_file: Path, folder: Path, trust_remote_code: bool = False) -> PreTrainedConfig:
    """Writes a model of this config whose weights are holes in sparse files: they take no room, and read as zeros."""
    folder.mkdir(parents=True)
    shutil.copyfile(config_file, folder / "config.json")
    if trust_remote_code:
        for code in config_file.parent.glob("*.py"):
            shutil.copyfile(code, folder / code.name)
    options = {"trust_remote_code": trust_remote_code}
    config = read_config(str(folder), options)
    dtype = config.dtype if config.dtype in _DTYPES else torch.float32
    skeleton = skeleton_of(config, {**options, "dtype": dtype})
    if not config.architectures:  # TRL picks the class by it
        stated = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps({**stated, "architectures": [type(skeleton).__name__]}))
    skeleton.tie_weights()
    stored = skeleton.state_dict().keys()
    weights: dict[str, Tensor] = dict(skeleton.named_parameters())
    for name, buffer in skeleton.named_buffers():
        if name in stored and buffer.is_floating_point():  # such as a router's bias
            weights[name] = buffer
    _write_weights(weights, dtype, folder)
    write_tokenizer(folder)
    return config


def _write_weights(weights: dict[str, Tensor], dtype: torch.dtype, folder: Path) -> None:
    files: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, weight in weights.items():
        if filled >= FILE_BYTES:
            files.append({})
            filled = 0
        files[-1][name] = weight
        filled += weight.numel() * dtype.itemsize
    file_of: dict[str, str] = {}
    for number, content in enumerate(files, 1):
        file = f"model-{number:05}-of-{len(files):05}.safetensors"
        _write_sparse(content, dtype, folder / file)
        file_of |= dict.fromkeys(content, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))


def _write_sparse(weights: dict[str, Tensor], dtype: torch.dtype, path: Path) -> None:
    """Writes a safetensors header, and leaves the rest of the file a hole. The library would need the bytes."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, weight in weights.items():
        start = end
        end = start + weight.numel() * dtype.itemsize
        header[name] = {"dtype": _DTYPES[dtype], "shape": list(weight.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)


def write_tokenizer(folder: Path) -> None:
    """Writes a tokenizer in which each letter is a token, also to a family that imposes its own tokenizer class."""
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL.values(), *_LETTERS])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL).save_pretrained(folder)


def write_rows(path: Path, count: int, letters: dict[str, int]) -> None:
    """Writes `count` rows of random text. `letters` has the length of each column, without the end-of-text token."""
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            row = {column: "".join(rng.choices(_LETTERS, k=max(1, length))) for column, length in letters.items()}
            print(json.dumps(row), file=file)


def randomise(model: nn.Module, shard_of: Callable[[nn.Parameter], Tensor]) -> None:
    """Fills this rank's shards with ordinary values, since a GPU multiplies zeros faster than real weights."""
    for parameter in model.parameters():
        shard = shard_of(parameter).detach()
        if not shard.is_floating_point():
            continue
        if len(getattr(parameter, "ds_shape", parameter.shape)) > 1:
            shard.normal_(std=0.02)
        else:
            shard.fill_(1)


class RandomReference(TrainerCallback):
    """Randomises a trainer's reference model, which is sharded only when the training begins."""

    def __init__(self, trainer: ParallelTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self._trainer.ref_model is not None:
            randomise(self._trainer.ref_model, self._trainer.engine.local_shard)
