"""A callback that keeps a moving average of the weights, and puts it into the model at the end."""

import torch
from example_setup import report, start
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)


class Averaging(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        self.shadow = {key: each.detach().clone() for key, each in model.named_parameters() if each.requires_grad}

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **kwargs):
        for key, parameter in model.named_parameters():
            self.shadow[key].mul_(0.7).add_(parameter.data, alpha=0.3)

    def on_train_end(self, args, state, control, model, **kwargs):
        for key, parameter in model.named_parameters():
            parameter.data.copy_(self.shadow[key])


trainer = SFTTrainer(name, args, train_dataset=data["train"], eval_dataset=data["test"], callbacks=[Averaging()])
trainer.train()
trainer.evaluate()
trainer.save_model()
report(trainer)
