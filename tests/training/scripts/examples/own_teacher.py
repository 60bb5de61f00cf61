"""After transformers' guide to knowledge distillation: a subclass that holds its teacher."""

import torch
import torch.nn.functional as F
from example_setup import report, start
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

name, args, data, tokenizer = start(TrainingArguments)
data = data.map(lambda row: {**tokenizer(row["text"]), "labels": len(row["text"].split()) % 3}, remove_columns="text")


class DistillingTrainer(Trainer):
    def __init__(self, *args, teacher, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = teacher
        self._move_model_to_device(self.teacher, self.model.device)
        self.teacher.eval()

    def compute_loss(self, student, inputs, return_outputs=False, num_items_in_batch=None):
        output = student(**inputs)
        with torch.no_grad():
            soft = F.softmax(self.teacher(**inputs).logits / 2, dim=-1)
        distance = F.kl_div(F.log_softmax(output.logits / 2, dim=-1), soft, reduction="batchmean") * 4
        loss = 0.5 * output.loss + 0.5 * distance
        return (loss, output) if return_outputs else loss


teacher = AutoModelForSequenceClassification.from_pretrained(name, num_labels=3)
student = AutoModelForSequenceClassification.from_pretrained(name, num_labels=3, num_hidden_layers=1)
trainer = DistillingTrainer(
    student, args, train_dataset=data["train"], eval_dataset=data["test"], processing_class=tokenizer, teacher=teacher
)
trainer.train()
trainer.evaluate()
trainer.save_model()
report(trainer)
