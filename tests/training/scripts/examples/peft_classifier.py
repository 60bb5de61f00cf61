"""After PEFT's sequence classification: an adapter with a new head, which is then loaded again."""

import torch
from example_setup import report, start
from peft import LoraConfig, PeftModel, TaskType, get_peft_model
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding, Trainer, TrainingArguments

name, args, data, tokenizer = start(TrainingArguments)
data = data.map(lambda row: {**tokenizer(row["text"]), "labels": len(row["text"].split()) % 2}, remove_columns="text")
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
model = get_peft_model(model, LoraConfig(task_type=TaskType.SEQ_CLS, r=4, lora_alpha=16))
model.print_trainable_parameters()
trainer = Trainer(
    model,
    args,
    DataCollatorWithPadding(tokenizer),
    data["train"],
    data["test"],
    compute_metrics=lambda p: {"right": int((p.predictions.argmax(-1) == p.label_ids).sum())},
)
trainer.train()
trainer.evaluate()
model.save_pretrained(args.output_dir)

base = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
loaded = PeftModel.from_pretrained(base, args.output_dir).eval()
with torch.no_grad():
    logits = loaded(**tokenizer("w11 w12 w13", return_tensors="pt")).logits
report(trainer, logits=logits.tolist())
