"""Trains and evaluates one of several ordinary set-ups, and writes its log and its predictions to the output folder."""

import json
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers as hf
import trl


@dataclass
class Setup:
    model_name_or_path: str
    dataset_name: str
    kind: str
    streams: bool = False
    own_optimizer: str = ""
    own_loss: str = ""
    evaluates_first: bool = False


LABELS = {
    "classes": lambda text: len(text) % 3,
    "regression": lambda text: len(text) / 50,
    "several-labels": lambda text: [float(len(text) % 2), float(len(text) % 3 == 0), 1.0],
}


def summary(prediction):
    predictions = prediction.predictions
    return {"rows": len(prediction.label_ids), "sum": float(predictions[predictions != -100].mean())}


def class_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


class OwnMean(hf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, label_smoothing=0.2)
        return (loss, outputs) if return_outputs else loss


class Doubled(trl.SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        return 2 * super().compute_loss(model, inputs, **kwargs)


setup, args = hf.HfArgumentParser((Setup, trl.SFTConfig)).parse_args_into_dataclasses()
name = setup.model_name_or_path
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(name)
data = datasets.load_dataset(setup.dataset_name, streaming=setup.streams)


def tokenized(label=None):
    def tokenize(row):
        tokens = dict(tokenizer(row["text"]))
        return tokens | {"labels": label(row["text"], tokens["input_ids"])} if label else tokens

    return {f"{split}_dataset": data[key].map(tokenize, remove_columns=["text"]) for split, key in SPLITS.items()}


SPLITS = {"train": "train", "eval": "test"}
if setup.kind == "sft":
    trainer_class = Doubled if setup.own_loss else trl.SFTTrainer
    trainer = trainer_class(name, args, train_dataset=data["train"], eval_dataset=data["test"])
elif setup.kind in ("language", "seq2seq-trainer"):
    vars(args).update(generation_config=None, generation_max_length=None, generation_num_beams=None)
    args.predict_with_generate = False
    trainer_class = hf.Trainer if setup.kind == "language" else hf.Seq2SeqTrainer
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = trainer_class(model, args, collator, **tokenized(), compute_metrics=summary)
    trainer.preprocess_logits_for_metrics = lambda logits, _labels: logits.amax(-1)
elif setup.kind == "tokens":
    config = hf.AutoConfig.from_pretrained(name, num_labels=3)
    config.classifier_dropout = 0.0
    model = hf.AutoModelForTokenClassification.from_pretrained(name, config=config)
    rows = tokenized(lambda _text, ids: [token % 3 for token in ids])
    trainer = hf.Trainer(model, args, hf.DataCollatorForTokenClassification(tokenizer), **rows, compute_metrics=summary)
else:
    outputs = 1 if setup.kind == "regression" else 3
    model = hf.AutoModelForSequenceClassification.from_pretrained(name, num_labels=outputs)
    model.accepts_loss_kwargs = setup.kind != "regression"  # both ways in which Trainer treats a mean
    rows = tokenized(lambda text, _ids: LABELS[setup.kind](text))
    trainer_class = OwnMean if setup.own_loss == "method" else hf.Trainer
    trainer = trainer_class(model, args, hf.DataCollatorWithPadding(tokenizer), **rows, compute_metrics=summary)
    trainer.compute_loss_func = class_loss if setup.own_loss == "function" else None

if setup.own_optimizer:
    parameters = list(trainer.model.parameters())
    groups = [{"params": parameters[:3], "lr": 1e-2}, {"params": parameters[3:], "lr": 1e-3, "weight_decay": 0.3}]
    trainer.optimizer = getattr(torch.optim, setup.own_optimizer)(groups)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda step: 1 / (1 + step))

before = trainer.evaluate(metric_key_prefix="before") if setup.evaluates_first else {}
trainer.train()
predicted = None if setup.kind == "sft" else trainer.predict(trainer.eval_dataset)
if trainer.is_world_process_zero():
    Path(args.output_dir, "history.json").write_text(json.dumps([before | {"step": 0}, *trainer.state.log_history]))
    if predicted:
        np.save(Path(args.output_dir, "predictions.npy"), predicted.predictions)
