"""A user's plain TRL script, whose rank 1 takes half a second to load each batch."""

import os
import time

from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser

data, args, model = TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
rows = load_dataset(data.dataset_name, split="train")
trainer = SFTTrainer(model.model_name_or_path, args, train_dataset=rows)
collate = trainer.data_collator


def collate_slowly(examples):
    time.sleep(0.5)
    return collate(examples)


if os.environ["RANK"] == "1":
    trainer.data_collator = collate_slowly
trainer.train()
