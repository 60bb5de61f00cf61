"""After TRL's orpo.py."""

from example_setup import report, start
from transformers import AutoModelForCausalLM
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

name, args, data, tokenizer = start(ORPOConfig)
model = AutoModelForCausalLM.from_pretrained(name)
trainer = ORPOTrainer(model, args=args, train_dataset=data["train"], processing_class=tokenizer)
trainer.train()
trainer.save_model(args.output_dir)
report(trainer)
