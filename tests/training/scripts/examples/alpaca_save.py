"""After Stanford Alpaca's train.py: an own data set and collator, and a state dict that one rank saves."""

import torch
from example_setup import report, start
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

name, args, data, tokenizer = start(TrainingArguments)


class Rows(torch.utils.data.Dataset):
    def __init__(self, texts):
        self.ids = [torch.tensor(tokenizer(text).input_ids) for text in texts]

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        labels = self.ids[index].clone()
        labels[:2] = -100
        return {"input_ids": self.ids[index], "labels": labels}


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], True, tokenizer.pad_token_id)
    labels = pad_sequence([row["labels"] for row in rows], True, -100)
    return {"input_ids": ids, "labels": labels, "attention_mask": ids.ne(tokenizer.pad_token_id)}


model = AutoModelForCausalLM.from_pretrained(name)
model.gradient_checkpointing_enable()
trainer = Trainer(model, args, collate, Rows(data["train"]["text"]), processing_class=tokenizer)
trainer.train()
trainer.save_state()
state = trainer.model.state_dict()
if trainer.args.should_save:
    trainer._save(args.output_dir, state_dict={key: value.cpu() for key, value in state.items()})
report(trainer)
