"""An own nn.Module: a pretrained body, mean pooling and a new head."""

import torch
from example_setup import report, start
from torch import nn
from transformers import AutoModel, DataCollatorWithPadding, Trainer, TrainingArguments

name, args, data, tokenizer = start(TrainingArguments)
data = data.map(lambda row: {**tokenizer(row["text"]), "labels": len(row["text"].split()) % 3}, remove_columns="text")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = AutoModel.from_pretrained(name)
        self.head = nn.Linear(self.body.config.hidden_size, 3)

    def forward(self, input_ids, attention_mask, labels=None):
        states = self.body(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        logits = self.head((states * mask).sum(1) / mask.sum(1))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


model = Classifier()
trainer = Trainer(model, args, DataCollatorWithPadding(tokenizer), data["train"], data["test"])
trainer.train()
trainer.evaluate()
trainer.save_model()
if trainer.is_world_process_zero():
    torch.save(model.head.state_dict(), f"{args.output_dir}/head.pt")
report(trainer, bias=model.head.bias.tolist())
