"""A user's plain TRL script, whose rank 1 spins for ever in step 4, the first time only."""

import os
from pathlib import Path

from datasets import load_dataset
from transformers import TrainerCallback
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser


class SpinOnce(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if os.environ["RANK"] == "1" and state.global_step == 3 and not Path("spun").exists():
            Path("spun").touch()
            while True:
                pass


data, args, model = TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
rows = load_dataset(data.dataset_name, split="train")
trainer = SFTTrainer(model.model_name_or_path, args, train_dataset=rows, callbacks=[SpinOnce()])
trainer.train()
trainer.save_model()
