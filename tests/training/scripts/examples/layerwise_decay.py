"""A subclass whose create_optimizer gives each layer its own learning rate, and no decay to vectors."""

import re

import torch
from example_setup import report, start
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)


class LayerwiseTrainer(SFTTrainer):
    def create_optimizer(self, model=None):
        if self.optimizer is None:
            layers = self.model.config.num_hidden_layers
            groups = []
            for key, parameter in self.model.named_parameters():
                found = re.search(r"layers\.(\d+)\.", key)
                depth = layers - int(found[1]) if found else 0
                decay = 0.0 if parameter.ndim < 2 else 0.3
                groups.append({"params": [parameter], "lr": 3e-3 * 0.5**depth, "weight_decay": decay})
            self.optimizer = torch.optim.AdamW(groups, eps=1e-5)
        return self.optimizer


trainer = LayerwiseTrainer(name, args, train_dataset=data["train"])
trainer.train()
trainer.save_model()
report(trainer)
