"""After PEFT's guide to IA3, through SFTTrainer."""

from example_setup import report, start
from peft import IA3Config
from trl import SFTConfig, SFTTrainer

name, args, data, tokenizer = start(SFTConfig)
config = IA3Config(
    task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"]
)
trainer = SFTTrainer(name, args, train_dataset=data["train"], peft_config=config)
trainer.train()
trainer.save_model()
report(trainer)
