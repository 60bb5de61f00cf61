"""Measures the host's own time for a micro-batch and for a step: what a GPU must outlast, or wait for.

This process is rank 0 of a layout whose collectives are fake. It trains a Llama with a real number of layers at toy
widths, so its CPU time is nearly all Python, autograd and dispatch. Each case runs in a fork, on one thread.
"""

import argparse
import cProfile
import gc
import io
import json
import logging
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from itertools import pairwise
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")

from transformers import LlamaConfig, TrainerCallback

import mnlaunch.training.engines.deepspeed.engine
import mnlaunch.training.trainers.sft  # noqa: F401  (imported once, before the forks)
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.measure import launch, rank

CASES = {
    "zero3": {"engine": "deepspeed", "zero_stage": 3},
    "zero2": {"engine": "deepspeed", "zero_stage": 2},
    "zero1": {"engine": "deepspeed", "zero_stage": 1},
    "fsdp2": {"engine": "fsdp2", "zero_stage": 3},
}
MICRO_BATCHES = 3
WARM_UP_STEPS = 2
TOKENS = 8


class HostTimer(TrainerCallback):
    """Notes the CPU time of each micro-batch. A step's last one includes the optimizer, up to the next step."""

    def __init__(self, profile):
        self.profile = profile
        self.marks = []

    def on_step_begin(self, args, state, control, **_):
        if self.profile and state.global_step == WARM_UP_STEPS:
            self.profile.enable()
        self.marks.append(time.process_time())

    def on_substep_end(self, args, state, control, **_):
        self.marks.append(time.process_time())

    def on_train_end(self, args, state, control, **_):
        if self.profile:
            self.profile.disable()

    def medians(self):
        """The seconds of a step's first, middle and last micro-batch."""
        marks = self.marks[WARM_UP_STEPS * MICRO_BATCHES :]
        seconds = [end - start for start, end in pairwise(marks)]
        return [statistics.median(seconds[place::MICRO_BATCHES]) for place in range(MICRO_BATCHES)]


def write_job(case, options, folder):
    """Writes the job, and the config of its model."""
    config = LlamaConfig(
        num_hidden_layers=options.layers,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=8,
        num_key_value_heads=8,
        vocab_size=256,
    )
    config.to_json_file(folder / "config.json")
    train = {
        "model_name_or_path": str(folder / "model"),
        "dataset_name": str(folder / "rows.jsonl"),
        "output_dir": str(folder / "out"),
        "max_length": TOKENS,
        "max_steps": WARM_UP_STEPS + options.steps + 1,
        "activation_checkpointing": options.checkpointing,
        "use_peft": options.lora,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    job = {
        "cluster": {"nodes": options.dp, "procs_per_node": options.tp, "device": "cpu", "master_addr": "127.0.0.1"},
        "parallel": {"tp": options.tp, **CASES[case]},
        "batch": {"micro": 1, "global": MICRO_BATCHES * options.dp, "balance": "off"},
        "precision": "fp32",
        "env": {"MNLAUNCH_ONCE_A_STEP": "off" if options.no_room else "auto"},
        "train": train,
    }
    (folder / launch.JOB).write_text(json.dumps(job))


def run_case(case, options):
    """Trains as rank 0, and prints the case's line."""
    unread = io.StringIO()
    with tempfile.TemporaryDirectory() as name, redirect_stdout(unread), redirect_stderr(unread):
        folder = Path(name)
        write_job(case, options, folder)
        job = load_job(folder / launch.JOB)
        layout = layout_of(job, options.dp, options.tp)
        os.environ.update(launch.environment(job, layout, folder))
        rank.write_placeholders(job, layout, folder, folder / "config.json")
        rank.join_alone(job, layout, folder)
        trainer = rank.random_trainer(job, layout)
        timer = HostTimer(cProfile.Profile() if options.profile else None)
        trainer.add_callback(timer)
        trainer.train()
    if options.profile:
        timer.profile.dump_stats(options.profile / f"{case}.prof")
    first, middle, last = (seconds * 1000 for seconds in timer.medians())
    once_a_step = first + last - 2 * middle
    mean = (first + middle + last) / MICRO_BATCHES
    print(f"{case:8} {middle:11.0f} {once_a_step:11.0f} {mean:9.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tp", type=int, default=8)
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5, help="how many are timed")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--no-room", action="store_true", help="gather and reduce in every micro-batch")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="write each case's cProfile data there")
    options = parser.parse_args()

    print(f"Milliseconds of CPU time at tp {options.tp} x dp {options.dp}, with {options.layers} layers")
    print(f"{'':8} Micro-batch Once a step Mean of {MICRO_BATCHES}", flush=True)
    logging.disable(logging.WARNING)
    gc.freeze()  # as in the fork server
    for case in options.only:
        process = multiprocessing.get_context("fork").Process(target=run_case, args=(case, options))
        process.start()
        process.join()
        if process.exitcode:
            raise SystemExit(f"{case} failed.")


if __name__ == "__main__":
    main()
