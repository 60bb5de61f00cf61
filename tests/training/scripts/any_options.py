"""Trains with the options in a JSON file, which it sets in its code. `Trainer.NAME` there adds that argument."""

import argparse
import json
from dataclasses import fields
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import torch
import transformers as hf
import trl


def fixed_noise():
    """NEFTune's noise becomes a ramp over the features, so that it is the same in any batch."""
    ramp = mock.Mock(wraps=torch)
    ramp.zeros_like = lambda output: mock.Mock(
        uniform_=lambda low, high: torch.linspace(low, high, output.shape[-1]).expand_as(output)
    )
    return mock.patch("transformers.integrations.neftune.torch", ramp)


class CountsSteps(hf.TrainerCallback, hf.trainer_callback.ExportableState):
    """Logs the steps that it has seen, and asks for an evaluation after the third."""

    def __init__(self):
        self.seen = 0

    def state(self):
        return {"args": {}, "attributes": {"seen": self.seen}}

    def on_step_end(self, args, state, control, **_):
        self.seen += 1
        state.log_history.append({"step": state.global_step, "steps_seen": self.seen})
        if state.global_step == 3 and not args.load_best_model_at_end:
            control.should_evaluate = True


class Totals:
    """Metrics that do not depend on how the rows are grouped into batches or padded."""

    def __init__(self):
        self.totals = {}

    def add(self, name, value):
        self.totals[name] = self.totals.get(name, 0.0) + float(value)

    def __call__(self, prediction, compute_result=True):
        is_batched = isinstance(prediction.label_ids, list)
        parts = [prediction.predictions, prediction.label_ids]
        for scores, labels in zip(*parts, strict=True) if is_batched else [parts]:
            is_label = np.asarray(labels) != -100
            self.add("rows", len(labels))
            self.add("score", np.asarray(scores)[is_label].sum() / 1000)
        self.totals["lists"] = is_batched
        self.totals["by_batch"] = torch.is_tensor(prediction.label_ids)
        for name in ("inputs", "losses"):
            values = getattr(prediction, name, None)
            for part in [] if values is None else values if is_batched else [values]:
                self.add(name, part[part > 0].sum())
        result = self.totals
        if compute_result:
            self.totals = {}
        return {name: float(value) for name, value in result.items()}


def squared_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="none")
    return losses.square().sum() / (num_items_in_batch or (labels != -100).sum()) / 10  # SFT evaluates without a count


def own_collator(tokenizer):
    """It leaves a row's first two tokens out of the loss, or `size` more if that column has reached it."""

    def collate(rows):
        tokens = [row.get("input_ids") or tokenizer(row["text"])["input_ids"] for row in rows]
        batch = dict(tokenizer.pad({"input_ids": tokens}, return_tensors="pt"))
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for labels, row in zip(batch["labels"], rows, strict=True):
            labels[: 2 + row.get("size", 0)] = -100
        return batch

    return collate


def filled(options_class, options):
    return options_class(**{each.name: options[each.name] for each in fields(options_class) if each.name in options})


def make_trainer(options):
    kind, name = options["kind"], options["model_name_or_path"]
    args = filled({"sft": trl.SFTConfig, "dpo": trl.DPOConfig, "plain": hf.TrainingArguments}[kind], options)
    data = datasets.load_dataset(options["dataset_name"], streaming=options.get("dataset_streaming", False))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def load(**changes):
        return hf.AutoModelForCausalLM.from_pretrained(name, **changes)

    def optimizers():
        optimizer = torch.optim.SGD(arguments["model"].parameters(), lr=0.05, momentum=0.5)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    makers = {
        "data_collator": lambda: own_collator(tokenizer),
        "processing_class": lambda: hf.AutoTokenizer.from_pretrained(name, eos_token="<unk>"),
        "compute_loss_func": lambda: squared_loss,
        "compute_metrics": Totals,
        "preprocess_logits_for_metrics": lambda: lambda logits, _labels: logits.amax(-1),
        "callbacks": lambda: [CountsSteps()],
        "optimizers": optimizers,
        "optimizer_cls_and_kwargs": lambda: (torch.optim.SGD, {"lr": 0.05, "momentum": 0.5}),
        "model_init": lambda: lambda: load(rms_norm_eps=0.1),
        "formatting_func": lambda: lambda row: f"w5 {row['text']}",
        "ref_model": lambda: load(rms_norm_eps=0.1),
    }
    if kind == "plain":
        data = data.map(lambda row: {**tokenizer(row["text"]), "size": len(row["text"]) % 3}, remove_columns="text")
        stock_collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        arguments = {
            "model": None if "Trainer.model_init" in options else load(),
            "data_collator": lambda rows: stock_collator([{"input_ids": row["input_ids"]} for row in rows]),
        }
    else:
        model_args = filled(trl.ModelConfig, options)
        loading = {"attn_implementation": model_args.attn_implementation, "revision": model_args.model_revision}
        args.model_init_kwargs = {**loading, "dtype": model_args.dtype, **(args.model_init_kwargs or {})}
        arguments = {
            "model": name,
            "peft_config": trl.get_peft_config(model_args),
            "quantization_config": trl.get_quantization_config(model_args),
        }
    for argument, make in makers.items():
        if f"Trainer.{argument}" in options:
            arguments[argument] = make()
    trainer_class = {"sft": trl.SFTTrainer, "dpo": trl.DPOTrainer, "plain": hf.Trainer}[kind]
    return trainer_class(args=args, train_dataset=data["train"], eval_dataset=data["test"], **arguments)


def train(trainer):
    with fixed_noise():
        trainer.train(trainer.args.resume_from_checkpoint)
    trainer.save_model()
    if trainer.is_world_process_zero():
        Path(trainer.args.output_dir, "history.json").write_text(json.dumps(trainer.state.log_history))


def built_in(argv):
    """The same for a job without a script, on the pool's ranks."""
    from mnlaunch.training import sft

    train(sft.prepare(argv))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--options", type=Path)
    parser.add_argument("--output_dir")
    parser.add_argument("--per_device_train_batch_size", type=int)
    parser.add_argument("--gradient_accumulation_steps", type=int, default=1)
    flags = vars(parser.parse_known_args()[0])
    train(make_trainer(json.loads(flags["options"].read_text()) | flags | {"bf16": False}))
