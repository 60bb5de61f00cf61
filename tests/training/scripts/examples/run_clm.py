"""After transformers' run_clm.py: blocks of text, an accuracy, and the usual ending."""

import math
from itertools import chain

from example_setup import report, start
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, default_data_collator

name, args, data, tokenizer = start(TrainingArguments)
model = AutoModelForCausalLM.from_pretrained(name, config=AutoConfig.from_pretrained(name), dtype="auto")
size = sum({p.data_ptr(): p.numel() for p in model.parameters()}.values())
if len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
    model.resize_token_embeddings(len(tokenizer))


def group_texts(examples):
    joined = {key: list(chain(*examples[key])) for key in examples}
    length = len(joined["input_ids"]) // 12 * 12
    blocks = {key: [ids[i : i + 12] for i in range(0, length, 12)] for key, ids in joined.items()}
    return blocks | {"labels": blocks["input_ids"].copy()}


def accuracy(prediction):
    predicted, labels = prediction
    return {"hits": int((predicted[:, :-1] == labels[:, 1:]).sum()), "checksum": int(predicted.sum())}


with args.main_process_first(desc="tokenizing"):
    data = data.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns=["text"])
    data = data.map(group_texts, batched=True)
trainer = Trainer(
    model=model,
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
    data_collator=default_data_collator,
    compute_metrics=accuracy,
    preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(dim=-1),
)
result = trainer.train()
trainer.save_model()
trainer.log_metrics("train", result.metrics)
trainer.save_metrics("train", result.metrics)
trainer.save_state()
metrics = trainer.evaluate()
trainer.save_metrics("eval", metrics)
trainer.create_model_card(finetuned_from=name, tasks="text-generation")
report(trainer, size=size, perplexity=math.exp(metrics["eval_loss"]))
