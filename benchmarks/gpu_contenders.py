"""The contenders of `make bench-gpu`. Each trains a job as its rank 0, alone, with torch's fake process group.

`python -m benchmarks.gpu_contenders FOLDER NAME` imports the libraries, waits for a line on its input, and runs one.
"""

import json
import math
import os
import statistics
import sys
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import torch
from datasets import load_dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

from mnlaunch.compat import cpu
from mnlaunch.compat.torch import fake_group
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.measure import meter, rank
from mnlaunch.measure.stand_ins import randomise

WARM_UP_STEPS = 3


class Steps(TrainerCallback):
    """The clock at the end of each step, so that a step's time includes fetching its rows."""

    def __init__(self):
        self.ends, self.loss = [], None

    def on_train_begin(self, *_, **__):
        meter.forget_loading()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()

    def on_step_end(self, *_, **__):
        self.ends.append(meter.clock())

    def result(self):
        if not math.isfinite(self.loss):
            raise ArithmeticError(f"the loss is {self.loss}")
        seconds = [end - start for start, end in pairwise(self.ends[WARM_UP_STEPS - 1 :])]
        return {"step_seconds": statistics.median(seconds), "peak_bytes": meter.peak_memory().used}


def mnlaunch_trainer(job, layout, folder):
    rank.join_alone(job, layout, folder)
    return rank.random_trainer(job, layout)


def stock_trainer(job, layout, folder, **options):
    """TRL's SFTTrainer on TRL's own ZeRO-3 config. On CPUs it gets the same help with DeepSpeed as mnlaunch's runs."""
    config = Path(find_spec("trl").origin).parent / "accelerate_configs/zero3.yaml"
    flags = [f"--config_file={config}", f"--mixed_precision={job.precision.replace('fp32', 'no')}"]
    flags += [f"--num_machines={layout.nodes}", f"--num_processes={layout.world_size}", "--machine_rank=0"]
    flags += ["--main_process_ip=127.0.0.1", "--main_process_port=0"]
    flags += ["--gradient_clipping=1.0", f"--gradient_accumulation_steps={layout.accumulation}"]
    os.environ.update(fake_group.launch_environment([*flags, "never-started.py"]))
    fake_group.join(layout.world_size)
    if cpu.wanted():
        cpu.start_gloo()
        cpu.allow_bf16()
    train = dict(job.train)
    model, rows = train.pop("model_name_or_path"), train.pop("dataset_name")
    loading = {"dtype": {"bf16": "bfloat16", "fp32": "float32"}[job.precision]}
    loading["attn_implementation"] = train.pop("attn_implementation", "sdpa")
    batch = {"per_device_train_batch_size": layout.micro_batch, "gradient_accumulation_steps": layout.accumulation}
    args = SFTConfig(**train, **batch, **options, bf16=job.precision == "bf16", model_init_kwargs=loading)
    dataset = load_dataset("json", data_files=rows, cache_dir=str(folder / "cache"))["train"]
    trainer = SFTTrainer(model, args, train_dataset=dataset, processing_class=AutoTokenizer.from_pretrained(model))
    randomise(trainer.model, lambda parameter: parameter.ds_tensor)
    return trainer


def liger_trainer(job, layout, folder):
    return stock_trainer(job, layout, folder, use_liger_kernel=True)


def _with_trainer(make_trainer):
    def train(job, layout, folder, steps):
        trainer = make_trainer(job, layout, folder)
        trainer.add_callback(steps)
        steps.loss = trainer.train().training_loss

    return train


def _next_token_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _batches(job, layout, device):
    """The same rows as the trainers get. Packed, each has its own positions, by which transformers keeps them apart."""
    tokenizer = AutoTokenizer.from_pretrained(job.train["model_name_or_path"])
    lines = Path(job.train["dataset_name"]).read_text().splitlines()[:: layout.dp]
    texts = [json.loads(line)["text"] + tokenizer.eos_token for line in lines]
    rows = tokenizer(texts, return_tensors="pt").input_ids.to(device)
    labels = torch.nn.functional.pad(rows[:, 1:], (0, 1), value=-100)
    positions = torch.arange(rows.shape[1], device=device).repeat(len(rows), 1)
    shape = (job.train["max_steps"], layout.micro_batch, job.train["max_length"])
    return zip(rows.view(shape), positions.view(shape), labels.view(shape), strict=True)


def fsdp2_loop(job, layout, folder, steps):
    """torchtitan's recipe on transformers' model: each layer and the loss compiled, fp32 shards, bf16 compute."""
    device = job.cluster.device
    if device == "cuda":
        torch.cuda.set_device(0)
    fake_group.join(layout.world_size)
    config = AutoConfig.from_pretrained(job.train["model_name_or_path"])
    with torch.device(device):
        attention = job.train["attn_implementation"]
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=attention).train()
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward)
    mesh = init_device_mesh(device, (layout.world_size,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), job.train["learning_rate"], weight_decay=0.0, fused=True)
    compiled_loss = torch.compile(_next_token_loss)

    steps.on_train_begin()
    for rows, positions, labels in _batches(job, layout, device):
        packing = {"position_ids": positions} if job.train["packing"] else {"attention_mask": torch.ones_like(rows)}
        loss = compiled_loss(model(rows, **packing, use_cache=False).logits, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.on_step_end()
    steps.loss = loss.item()


CONTENDERS = {
    "mnlaunch": _with_trainer(mnlaunch_trainer),
    "stock-zero3": _with_trainer(stock_trainer),
    "liger-zero3": _with_trainer(liger_trainer),
    "fsdp2-compiled": fsdp2_loop,
}


def main(folder, name):
    if not sys.stdin.readline():  # the benchmark has ended
        return
    job = load_job(folder / "job.json")
    steps = Steps()
    CONTENDERS[name](job, layout_of(job, job.cluster.nodes, job.cluster.procs_per_node), folder, steps)
    (folder / "result.json").write_text(json.dumps(steps.result()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
