"""After the Weights & Biases guide: a callback with its Trainer, which answers prompts on rank 0 at each evaluation."""

import torch
from example_setup import report, start
from transformers import GenerationConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)
args.eval_strategy, args.eval_steps = "steps", 2


class Samples(TrainerCallback):
    def __init__(self, trainer):
        self.model = trainer.model
        self.config = GenerationConfig(max_new_tokens=5, do_sample=False)
        self.answers = []

    def on_evaluate(self, args, state, control, **kwargs):
        if not state.is_world_process_zero:
            return
        for prompt in ("w11 w12", "w30 w31 w32"):
            ids = tokenizer(prompt, return_tensors="pt").input_ids.to(self.model.device)
            with torch.inference_mode():
                self.answers += self.model.generate(ids, generation_config=self.config)[0].tolist()


trainer = SFTTrainer(name, args, train_dataset=data["train"], eval_dataset=data["test"])
samples = Samples(trainer)
trainer.add_callback(samples)
trainer.train()
trainer.save_model()
report(trainer, answers=samples.answers)
