"""The models and rows of the training benchmarks."""

import contextlib
import json
import math
import random
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

# A log-normal distribution with the mean and the longest row of a public instruction set, in tokens.
MEAN_LENGTH = 178
LONGEST = 719
SIGMA = 0.7
SHORTEST = 8
PROMPT_SHARE = 0.25

SMALL_LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 10,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 8192,
    "max_position_embeddings": 8192,
    "initializer_range": 0.02,
}


def real_lengths(count, seed=0, mean=MEAN_LENGTH):
    """Lengths that vary as those of an instruction set do, around this mean."""
    rng = random.Random(seed)
    longest = LONGEST * mean // MEAN_LENGTH
    drawn = (rng.lognormvariate(math.log(mean) - SIGMA**2 / 2, SIGMA) for _ in range(count))
    return [min(max(round(length), SHORTEST), longest) for length in drawn]


def write_small_llama(folder):
    """Writes a Llama of 14 million random parameters, and returns its folder."""
    from mnlaunch.verify import tiny

    tiny.write_model(tiny.llama(**SMALL_LLAMA), folder)
    return str(folder)


def local_model(name):
    """The folder of a model, which is downloaded if `name` is one on the hub."""
    if Path(name).is_dir():
        return name
    return snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"])


def with_even_heads(model, folder):
    """The model's folder, or `folder` with a version of it that transformers' own TP can split in two.

    That TP needs an even number of KV heads, and SmolLM2-135M has three. Read as twice as many heads of half the size,
    the same weights are a worse model, with the same matrix products and the same traffic.
    """
    config = json.loads(Path(model, "config.json").read_text())
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads", heads)
    if kv_heads % 2 == 0:
        return model
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    config.update(num_attention_heads=2 * heads, num_key_value_heads=2 * kv_heads, head_dim=head_dim // 2)
    print(f"For transformers' TP, every contender reads the {heads} heads as {2 * heads}.", file=sys.stderr)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for file in Path(model).iterdir():
        with contextlib.suppress(FileExistsError):  # the config, or another node has made the link
            (folder / file.name).symlink_to(file.resolve())
    return str(folder)


def write_rows(folder, model, lengths, method="sft"):
    """Writes a row of random words for each length: a prompt with its completion, or for DPO with two of them."""
    words = _words_of_one_token(model)
    frequencies = [1 / rank for rank in range(1, len(words) + 1)]
    rng = random.Random(0)

    def text(tokens):
        return "".join(rng.choices(words, frequencies, k=tokens))

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "train.jsonl").open("w") as file:
        for length in lengths:
            prompt = round(length * PROMPT_SHARE)
            completion = length - prompt - 1  # the trainer adds the end-of-text token
            if method == "dpo":
                rejected = round(completion * rng.uniform(0.5, 1))
                row = {"prompt": text(prompt), "chosen": text(completion), "rejected": text(rejected)}
            else:
                row = {"prompt": text(prompt), "completion": text(completion)}
            print(json.dumps(row), file=file)


def _words_of_one_token(model):
    """Each begins with a space."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    pieces = [tokenizer.decode([token]).strip() for token in range(len(tokenizer))]
    words = list(dict.fromkeys(f" {piece}" for piece in pieces if piece.isascii() and piece.isalnum()))
    tokens = tokenizer(words, add_special_tokens=False).input_ids
    return [word for word, ids in zip(words, tokens, strict=True) if len(ids) == 1]
