"""After PEFT's guide to LoRA+: its optimizer, with transformers' cosine schedule."""

import torch
from example_setup import report, start
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)
config = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=8, eps=1e-5)
scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=1, num_training_steps=args.max_steps)
trainer = SFTTrainer(model, args, train_dataset=data["train"], optimizers=(optimizer, scheduler))
trainer.train()
trainer.save_model()
report(trainer)
