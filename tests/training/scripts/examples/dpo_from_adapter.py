"""After TRL's guide to DPO with PEFT: an adapter from SFT trains on, against a frozen copy of itself."""

from example_setup import report, start
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

name, args, data, tokenizer = start(DPOConfig)
shared = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_steps", "learning_rate", "adam_epsilon")
shared += ("use_cpu", "bf16", "report_to", "save_strategy")
first = SFTConfig(f"{args.output_dir}/sft", **{key: getattr(args, key) for key in shared})
rows = data["train"].remove_columns("rejected").rename_column("chosen", "completion")
trainer = SFTTrainer(name, first, train_dataset=rows, peft_config=LoraConfig(r=4, task_type="CAUSAL_LM"))
trainer.train()
trainer.save_model()

model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(name), first.output_dir, is_trainable=True)
trainer = DPOTrainer(model, args=args, train_dataset=data["train"], processing_class=tokenizer)
trainer.train()
trainer.save_model()
report(trainer)
