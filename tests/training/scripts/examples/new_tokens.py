"""After PEFT's example of added tokens: they start at the mean, and are trained beside an adapter."""

import torch
from example_setup import report, start
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)
model = AutoModelForCausalLM.from_pretrained(name)
added = tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8)
with torch.no_grad():
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[len(tokenizer) - added :] = layer.weight[: len(tokenizer) - added].mean(dim=0)
data = data.map(lambda row: {"text": f"<think> {row['text']} </think>"})
config = LoraConfig(r=4, task_type="CAUSAL_LM", modules_to_save=["embed_tokens", "lm_head"])
trainer = SFTTrainer(model, args, train_dataset=data["train"], processing_class=tokenizer, peft_config=config)
trainer.train()
trainer.save_model()
trainer.model.merge_and_unload().save_pretrained(f"{args.output_dir}/merged")
report(trainer)
