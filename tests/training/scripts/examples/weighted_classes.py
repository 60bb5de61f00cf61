"""After the Trainer's docs: a subclass with a weighted loss for unbalanced classes."""

import torch
from example_setup import report, start
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

name, args, data, tokenizer = start(TrainingArguments)
data = data.map(lambda row: {**tokenizer(row["text"]), "label": len(row["text"].split()) % 3}, remove_columns="text")


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        logits = outputs.get("logits")
        loss_function = torch.nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0], device=model.device))
        loss = loss_function(logits.view(-1, self.model.config.num_labels), labels.view(-1))
        return (loss, outputs) if return_outputs else loss


model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
trainer = WeightedTrainer(model, args, train_dataset=data["train"], processing_class=tokenizer)
trainer.train()
trainer.save_model()
report(trainer, predictions=trainer.predict(data["test"]).predictions.tolist())
