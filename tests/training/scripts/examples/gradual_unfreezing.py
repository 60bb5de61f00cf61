"""Trains the new head first, and then all of the model with a second Trainer."""

from example_setup import report, start
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

name, args, data, tokenizer = start(TrainingArguments)
data = data.map(lambda row: {**tokenizer(row["text"]), "labels": len(row["text"]) / 100}, remove_columns="text")
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)
trainer = Trainer(model, args, train_dataset=data["train"], processing_class=tokenizer)
for parameter in trainer.model.base_model.parameters():
    parameter.requires_grad = False
trainer.train()

for parameter in model.parameters():
    parameter.requires_grad = True
args.learning_rate /= 10
trainer = Trainer(model, args, train_dataset=data["train"], processing_class=tokenizer)
trainer.train()
trainer.save_model()
report(trainer, predictions=trainer.predict(data["test"]).predictions.tolist())
