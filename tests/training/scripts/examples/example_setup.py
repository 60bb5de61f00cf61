"""What the example scripts share: their arguments, and the file in which they report what they have seen."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from datasets import load_dataset
from transformers import AutoTokenizer, HfArgumentParser, set_seed


@dataclass
class Setup:
    model_name_or_path: str
    dataset_name: str


def start(config_class):
    """Returns the model's name, the trainer's arguments, the data and the tokenizer."""
    setup, args = HfArgumentParser((Setup, config_class)).parse_args_into_dataclasses()
    set_seed(args.seed)
    name = setup.model_name_or_path
    return name, args, load_dataset(setup.dataset_name), AutoTokenizer.from_pretrained(name)


def report(trainer, **seen):
    if int(os.environ.get("RANK", "0")) == 0:
        folder = Path(trainer.args.output_dir)
        (folder / "history.json").write_text(json.dumps(trainer.state.log_history))
        (folder / "seen.json").write_text(json.dumps(seen))
