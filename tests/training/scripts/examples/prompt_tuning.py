"""After PEFT's prompt tuning, with a prompt that starts from a text."""

from example_setup import report, start
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, Trainer, TrainingArguments

name, args, data, tokenizer = start(TrainingArguments)
data = data.map(lambda row: tokenizer(row["text"]), remove_columns="text")
config = PromptTuningConfig(
    task_type="CAUSAL_LM",
    prompt_tuning_init="TEXT",
    num_virtual_tokens=4,
    prompt_tuning_init_text="w20 w21 w22 w23",
    tokenizer_name_or_path=name,
)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
trainer = Trainer(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), data["train"])
trainer.train()
trainer.save_model()
inputs = tokenizer("w11 w12", return_tensors="pt").to(model.device)
report(trainer, tokens=model.eval().generate(**inputs, max_new_tokens=4).tolist())
