"""Stops when the evaluation no longer improves, and ends with the best checkpoint's model."""

import dataclasses

from example_setup import report, start
from transformers import EarlyStoppingCallback, pipeline
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)
steps = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 8}
best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_loss", "greater_is_better": True}
args = dataclasses.replace(args, save_total_limit=2, **steps, **best)
trainer = SFTTrainer(
    name, args, train_dataset=data["train"], eval_dataset=data["test"], callbacks=[EarlyStoppingCallback(1)]
)
trainer.train()
loss = trainer.evaluate()["eval_loss"]
trainer.save_model(f"{args.output_dir}/best")
generator = pipeline("text-generation", model=trainer.model, tokenizer=tokenizer)
text = generator("w11 w12", max_new_tokens=4, do_sample=False)[0]["generated_text"]
report(trainer, loss=loss, steps=trainer.state.global_step, tokens=tokenizer(text).input_ids)
