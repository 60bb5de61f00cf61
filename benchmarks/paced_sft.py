"""A plain TRL script whose steps last STEP_SECONDS each, mostly idle, as a host is while its GPUs compute."""

import os
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from datasets import load_dataset
from transformers import TrainerCallback
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser


class Pace(TrainerCallback):
    """Sleeps for what is left of each step's time."""

    def on_step_begin(self, args, state, control, **_):
        self.end = time.monotonic() + float(os.environ["STEP_SECONDS"])

    def on_step_end(self, args, state, control, **_):
        time.sleep(max(self.end - time.monotonic(), 0))


def newest_checkpoint(output_dir):
    """The last complete checkpoint, or None. Trainer writes its state last."""
    complete = [str(state.parent) for state in Path(output_dir).glob("checkpoint-*/trainer_state.json")]
    return max(complete, key=lambda name: int(name.rpartition("-")[2]), default=None)


under_torchrun = "MNLAUNCH_WORLD_SIZE" not in os.environ
if under_torchrun:  # on CPUs, ddp_timeout does not reach gloo
    dist.init_process_group("gloo", timeout=timedelta(seconds=float(os.environ["TIMEOUT"])))
data, args, model = TrlParser((ScriptArguments, SFTConfig, ModelConfig)).parse_args_and_config()
rows = load_dataset(data.dataset_name, split="train")
trainer = SFTTrainer(model.model_name_or_path, args, train_dataset=rows, callbacks=[Pace()])
trainer.train(newest_checkpoint(args.output_dir) if under_torchrun else None)  # mnlaunch finds it by itself
trainer.save_model()
