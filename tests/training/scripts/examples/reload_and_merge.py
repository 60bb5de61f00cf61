"""After TRL's StackLLaMA 2: saves the adapter, frees the model, loads both again and merges them."""

import gc

import torch
from example_setup import report, start
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)
base = AutoModelForCausalLM.from_pretrained(name)
base.config.use_cache = False
config = LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"], bias="none", task_type="CAUSAL_LM")
trainer = SFTTrainer(base, args, train_dataset=data["train"], peft_config=config, processing_class=tokenizer)
trainer.train()
trainer.save_model(args.output_dir)
trainer.model.save_pretrained(f"{args.output_dir}/final")
report(trainer)

del base, trainer
gc.collect()
torch.cuda.empty_cache()
model = AutoPeftModelForCausalLM.from_pretrained(f"{args.output_dir}/final", dtype=torch.float32)
model.merge_and_unload().save_pretrained(f"{args.output_dir}/merged")
