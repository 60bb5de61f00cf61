"""A transformers script as people write them: its own model, the model's own loss, and `save_pretrained`."""

from dataclasses import dataclass

from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class Paths:
    model_name_or_path: str
    dataset_name: str


paths, args = HfArgumentParser((Paths, TrainingArguments)).parse_args_into_dataclasses()
model = AutoModelForCausalLM.from_pretrained(paths.model_name_or_path)
tokenizer = AutoTokenizer.from_pretrained(paths.model_name_or_path)
rows = load_dataset(paths.dataset_name)["train"].map(lambda row: tokenizer(row["text"] + tokenizer.eos_token))
Trainer(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows).train()
model.save_pretrained(args.output_dir)
