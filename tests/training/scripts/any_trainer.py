"""TRL's other trainers, and subclasses with steps of their own, as a user would write them. `kind` chooses one."""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, HfArgumentParser

from mnlaunch.training.scoring import score_tokens


@dataclass
class Choices:
    kind: str
    model_name_or_path: str
    dataset_name: str
    lora: bool = False
    reward_model: bool = False
    random_rewards: bool = False


class Focal(transformers.Trainer):
    """Takes the logits, and multiplies by the number of processes, as Trainer does."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")[:, 1:].flatten()
        outputs = model(**inputs)
        losses = functional.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels, reduction="none")
        loss = ((1 - (-losses).exp()) ** 2 * losses).sum() / num_items_in_batch.clamp(min=1) * self.args.world_size
        return (loss, outputs) if return_outputs else loss


class Scored(transformers.Trainer):
    splits_head = True

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        scores = score_tokens(model, temperature=0.7, **inputs)
        loss = -(scores.log_probs + 0.3 * scores.entropy).sum() / num_items_in_batch.clamp(min=1)
        loss = loss * self.accelerator.num_processes
        return (loss, {}) if return_outputs else loss


def by_tokens(completion_ids, log_metric, **_):
    log_metric("first_token", sum(ids[0] for ids in completion_ids) / len(completion_ids))
    return [sum(token % 7 for token in ids) / len(ids) for ids in completion_ids]


def at_random(prompts, **_):
    return [random.SystemRandom().random() for _ in prompts]


CONFIGS = {
    "grpo": trl.GRPOConfig,
    "rloo": trl.RLOOConfig,
    "distillation": trl.DistillationConfig,
    "kto": trl.KTOConfig,
    "reward": trl.RewardConfig,
}
choices, _ = HfArgumentParser(Choices).parse_args_into_dataclasses(return_remaining_strings=True)
config = CONFIGS.get(choices.kind, transformers.TrainingArguments)
args, _ = HfArgumentParser(config).parse_args_into_dataclasses(return_remaining_strings=True)
name = choices.model_name_or_path
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
texts = [json.loads(line)["text"] for line in Path(choices.dataset_name, "train.jsonl").read_text().splitlines()]
adapter = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if choices.lora else None


def rows(make_row):
    every = datasets.Dataset.from_list([make_row(text.split(), number) for number, text in enumerate(texts)])
    return {"train_dataset": every, "eval_dataset": every.select(range(5))}


def prompt(words, _number):
    return {"prompt": " ".join(words[: 1 + len(words) // 3])}


def labelled(words, number):
    return prompt(words, number) | {"completion": " " + " ".join(words[1:]), "label": number % 3 > 0}


def pair(words, _number):
    return {"chosen": " ".join(words), "rejected": " ".join(reversed(words[1:]))}


if choices.kind in ("grpo", "rloo"):
    rewards = [at_random if choices.random_rewards else by_tokens]
    if choices.reward_model:
        rewards.append(AutoModelForSequenceClassification.from_pretrained(os.path.join(name, "../judge")))
    kind = trl.GRPOTrainer if choices.kind == "grpo" else trl.RLOOTrainer
    trainer = kind(name, rewards, args, peft_config=adapter, **rows(prompt))
elif choices.kind == "distillation":
    trainer = trl.DistillationTrainer(name, os.path.join(name, "../teacher"), args, peft_config=adapter, **rows(prompt))
elif choices.kind == "kto":
    trainer = trl.KTOTrainer(name, args=args, peft_config=adapter, **rows(labelled))
elif choices.kind == "reward":
    if adapter:
        adapter.modules_to_save = ["score"]
    trainer = trl.RewardTrainer(os.path.join(name, "../judge"), args, peft_config=adapter, **rows(pair))
else:
    model = AutoModelForCausalLM.from_pretrained(name)
    if adapter:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, adapter)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    kind = Focal if choices.kind == "focal" else Scored
    trainer = kind(model, args, collator, **rows(lambda words, _: tokenizer(" ".join(words))))

trainer.train(args.resume_from_checkpoint)
trainer.save_model()
if trainer.is_world_process_zero():
    Path(args.output_dir, "history.json").write_text(json.dumps(trainer.state.log_history))
