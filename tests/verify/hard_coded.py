"""A script that takes no flags: it names its model, its output, a tracker and a hub repository itself."""

import json
import os
from pathlib import Path

import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

OUTPUT = os.path.abspath("runs/real")

rows = load_dataset("data")
args = SFTConfig(
    OUTPUT,
    per_device_train_batch_size=4,
    num_train_epochs=50,
    learning_rate=1e-6,
    warmup_steps=500,
    eval_strategy="epoch",
    report_to="wandb",
    push_to_hub=True,
    hub_model_id="team/adapter",
    bf16=True,
)
trainer = SFTTrainer(
    "model",
    args,
    train_dataset=rows["train"].select(range(100)),
    eval_dataset=rows["test"],
    peft_config=LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"),
)
trainer.train(resume_from_checkpoint="runs/real/checkpoint-500")
trainer.push_to_hub()

merged = trainer.model.merge_and_unload()
merged.save_pretrained("merged")
merged.push_to_hub("team/merged")
if trainer.is_world_process_zero():
    trainer.processing_class.save_pretrained("merged")
    trainer.processing_class.push_to_hub("team/merged")
    assert AutoTokenizer.from_pretrained("merged").get_vocab()
    assert AutoModelForCausalLM.from_pretrained("merged").lm_head.weight.equal(merged.lm_head.weight)

    Path("reports/today").mkdir(parents=True, exist_ok=True)
    torch.save(merged.lm_head.state_dict(), "reports/today/head.pt")
    Path("runs/real/results.json").write_text(json.dumps({"steps": trainer.state.global_step}))
    with open("runs/real/results.json") as file:
        assert json.load(file) == {"steps": trainer.state.global_step}
