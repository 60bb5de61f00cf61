"""The longest sequence that four CPU ranks can train on under a cap on each rank's tensors.

Each trial is rank 0, alone, as `plan --measure` runs it. The model has Llama 3.2 1B's layers at 1/16 of their width.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.gpu_contenders import mnlaunch_trainer, stock_trainer
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.measure import launch, rank
from mnlaunch.training.engines.deepspeed.zero import fill_sizes
from tests.support.tensor_memory import in_new_process, training_peak

RANKS = 4
GRAIN = 128  # TRL pads rows to a multiple of it
# A small vocabulary, so that stock's tile of logits is as small a share as it is on long sequences.
MODEL = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 256,
    "tie_word_embeddings": True,
}
_SPLIT = {"tp": RANKS, "sequence_parallel": True}


def stock_with_small_buckets(job, layout, folder):
    """DeepSpeed's default gradient bucket is 2 GB whatever the model, so stock gets the sizes that mnlaunch uses."""
    trainer = stock_trainer(job, layout, folder)
    fill_sizes(trainer.args.deepspeed_plugin.hf_ds_config.config, trainer.model)
    return trainer


# Each one's trainer and `parallel` section. All have ZeRO-3, a micro-batch of 1, and every layer checkpointed.
CONTENDERS = {
    "stock": (stock_with_small_buckets, {}),
    "tiles": (mnlaunch_trainer, {"mlp_tiles": 4}),
    "tp4-sp": (mnlaunch_trainer, _SPLIT),
    "tp4-sp-tiles": (mnlaunch_trainer, {**_SPLIT, "mlp_tiles": 4}),
    "cp1": (mnlaunch_trainer, {}),
    "cp4": (mnlaunch_trainer, {"cp": RANKS}),
    "cp4-tiles": (mnlaunch_trainer, {"cp": RANKS, "mlp_tiles": 4}),
}


def peak_bytes(name, tokens):
    """The most that a contender's tensors take over two steps, of which the second has the optimizer's state."""
    make_trainer, parallel = CONTENDERS[name]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(None):
        folder = Path(scratch)
        (folder / "config.json").write_text(json.dumps(MODEL))
        train = {
            "model_name_or_path": str(folder / "model"),
            "dataset_name": str(folder / "rows.jsonl"),
            "output_dir": str(folder / "out"),
            "max_length": tokens,
            "max_steps": 2,
            "activation_checkpointing": True,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        cluster = {"nodes": 1, "procs_per_node": RANKS, "device": "cpu"}
        job = job_from({"cluster": cluster, "parallel": parallel, "precision": "fp32", "train": train})
        layout = layout_of(job, 1, RANKS)
        os.environ.update(launch.environment(job, layout, folder))
        rank.write_placeholders(job, layout, folder, folder / "config.json")
        # TRL's buffer of logits is 32768 words wide whatever the vocabulary, and here would be nearly all the memory.
        with mock.patch("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", MODEL["vocab_size"]):
            return training_peak(lambda: make_trainer(job, layout, folder))


def extrapolate(peaks, cap):
    """The length at which the line through the last two trials reaches the cap."""
    previous, last = list(peaks)[-2:]
    bytes_per_token = (peaks[last] - peaks[previous]) / (last - previous)
    if bytes_per_token <= 0:
        return 2 * last
    return int(last + (cap - peaks[last]) / bytes_per_token)


def longest(peak_of, cap):
    """Returns a length that fits while the next does not, and the peak at each length that was tried.

    Memory is nearly linear in the length, so few trials do.
    """
    peaks = {tokens: peak_of(tokens) for tokens in (4 * GRAIN, 8 * GRAIN)}
    while True:
        fits = max((tokens for tokens, peak in peaks.items() if peak <= cap), default=0)
        over = min((tokens for tokens, peak in peaks.items() if peak > cap and tokens > fits), default=None)
        if over == fits + GRAIN:
            return fits, peaks
        shortest_open = fits + GRAIN
        longest_open = over - GRAIN if over else 8 * fits
        guess = extrapolate(peaks, cap) // GRAIN * GRAIN
        tokens = min(max(guess, shortest_open), longest_open)
        peaks[tokens] = peak_of(tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, default=40, help="in MiB")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    options = parser.parse_args()
    lines = ["| Contender | Longest sequence | Its peak, MiB | 128 tokens more |", "|---|---|---|---|"]
    for name in options.only:
        tokens, peaks = longest(partial(in_new_process, peak_bytes, name), options.cap * 2**20)
        print(name, peaks, file=sys.stderr)
        lines.append(
            f"| {name} | {tokens} | {peaks.get(tokens, 0) / 2**20:.1f} | {peaks[tokens + GRAIN] / 2**20:.1f} |"
        )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
