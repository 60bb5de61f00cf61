"""The trainers of `make bench-gpu`. Each trains a job as its rank 0, alone, with torch's fake process group.

`python -m benchmarks.gpu_contenders FOLDER TRAINER` imports the libraries, waits for a line on its input, and trains
the job in FOLDER/job.json. It writes its figures to FOLDER/result.json.
"""

import json
import math
import os
import statistics
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from datasets import load_dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.contenders import stock_zero3_flags
from mnlaunch.compat import cpu
from mnlaunch.compat.torch import fake_group
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.measure import meter, rank
from mnlaunch.measure.placeholders import randomise

WARM_UP_STEPS = 3


class StepClock(TrainerCallback):
    """Reads the clock at the end of each step, so that a step's time includes fetching its rows."""

    def __init__(self):
        self.ends = []
        self.tokens = []  # so far, at each log

    def on_train_begin(self, *_, **__):
        meter.forget_loading()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()

    def on_step_end(self, *_, **__):
        self.ends.append(meter.clock())

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.tokens.append(logs["num_tokens"])

    def logged_tokens_per_s(self):
        """After the warm-up. None unless each step was logged."""
        if len(self.tokens) != len(self.ends):
            return None
        start = WARM_UP_STEPS - 1
        return (self.tokens[-1] - self.tokens[start]) / (self.ends[-1] - self.ends[start])

    def step_seconds(self):
        """The median, after the warm-up."""
        return statistics.median(end - start for start, end in pairwise(self.ends[WARM_UP_STEPS - 1 :]))


def mnlaunch_trainer(job, layout, folder):
    """mnlaunch's SFT trainer, as `plan --measure` makes it."""
    rank.join_alone(job, layout, folder)
    return rank.random_trainer(job, layout)


def stock_trainer(job, layout, folder):
    """TRL's SFTTrainer on TRL's own ZeRO-3 config. On CPUs it gets the same help with DeepSpeed as mnlaunch's runs."""
    place = ["--machine_rank=0", "--main_process_ip=127.0.0.1", "--main_process_port=0"]
    os.environ.update(fake_group.launch_environment([*stock_zero3_flags(job, layout), *place, "never-started.py"]))
    fake_group.join(layout.world_size)
    if cpu.wanted():
        cpu.start_gloo()
        cpu.allow_bf16()
    train = dict(job.train)
    model = train.pop("model_name_or_path")
    rows_file = train.pop("dataset_name")
    loading = {
        "dtype": {"bf16": "bfloat16", "fp32": "float32"}[job.precision],
        "attn_implementation": train.pop("attn_implementation", "sdpa"),
        "use_kernels": False,  # on a GPU, transformers would download the hub's
    }
    args = SFTConfig(
        **train,
        per_device_train_batch_size=layout.micro_batch,
        gradient_accumulation_steps=layout.accumulation,
        bf16=job.precision == "bf16",
        model_init_kwargs=loading,
    )
    dataset = load_dataset("json", data_files=rows_file, cache_dir=str(folder / "cache"))["train"]
    trainer = SFTTrainer(model, args, train_dataset=dataset, processing_class=AutoTokenizer.from_pretrained(model))
    randomise(trainer.model, lambda parameter: parameter.ds_tensor)
    return trainer


def train_with(make_trainer, job, layout, folder, clock):
    """Trains with a Trainer, and returns the mean loss."""
    trainer = make_trainer(job, layout, folder)
    trainer.add_callback(clock)
    return trainer.train().training_loss


def _next_token_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _batches(job, layout, device):
    """Each step's tokens, positions and labels, from the rows that the trainers get.

    In a pack each row has its own positions, by which transformers keeps the rows apart.
    """
    tokenizer = AutoTokenizer.from_pretrained(job.train["model_name_or_path"])
    lines = Path(job.train["dataset_name"]).read_text().splitlines()[:: layout.dp]
    texts = [json.loads(line)["text"] + tokenizer.eos_token for line in lines]
    rows = tokenizer(texts, return_tensors="pt").input_ids.to(device)
    labels = torch.nn.functional.pad(rows[:, 1:], (0, 1), value=-100)
    positions = torch.arange(rows.shape[1], device=device).repeat(len(rows), 1)
    shape = (job.train["max_steps"], layout.micro_batch, job.train["max_length"])
    return zip(rows.view(shape), positions.view(shape), labels.view(shape), strict=True)


def train_fsdp2(job, layout, folder, clock):
    """torchtitan's recipe on transformers' model: each layer and the loss compiled, fp32 shards, bf16 compute.

    Returns the last step's loss.
    """
    device = job.cluster.device
    if device == "cuda":
        torch.cuda.set_device(0)
    fake_group.join(layout.world_size)
    config = AutoConfig.from_pretrained(job.train["model_name_or_path"])
    with torch.device(device):
        attention = job.train["attn_implementation"]
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=attention).train()
    model.activation_checkpointing_enable()
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward)
    mesh = init_device_mesh(device, (layout.world_size,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), job.train["learning_rate"], weight_decay=0.0, fused=True)
    compiled_loss = torch.compile(_next_token_loss)

    clock.on_train_begin()
    for rows, positions, labels in _batches(job, layout, device):
        if job.train["packing"]:
            output = model(rows, position_ids=positions, use_cache=False)
        else:
            output = model(rows, attention_mask=torch.ones_like(rows), use_cache=False)
        loss = compiled_loss(output.logits, labels)
        del output  # or the logits would stay in memory through the backward pass
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.on_step_end()
    return loss.item()


TRAINERS = {
    "mnlaunch": partial(train_with, mnlaunch_trainer),
    "stock": partial(train_with, stock_trainer),
    "fsdp2": train_fsdp2,
}


def main(folder, trainer):
    if not sys.stdin.readline():  # the benchmark has ended
        return
    job = load_job(folder / "job.json")
    layout = layout_of(job, job.cluster.nodes, job.cluster.procs_per_node)
    clock = StepClock()
    loss = TRAINERS[trainer](job, layout, folder, clock)
    if not math.isfinite(loss):
        raise ArithmeticError(f"the loss is {loss}")
    result = {
        "step_seconds": clock.step_seconds(),
        "logged_tokens_per_s": clock.logged_tokens_per_s(),
        "peak_bytes": meter.peak_memory().used,
    }
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
