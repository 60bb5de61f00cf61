"""Trains, and then saves the model in each of the usual ways, to a folder of its own."""

from dataclasses import dataclass
from pathlib import Path

import datasets
import peft
import transformers as hf
import trl
from safetensors.torch import save_file


@dataclass
class Setup:
    model_name_or_path: str
    dataset_name: str
    kind: str


def keep_last_rows(gradient):
    gradient = gradient.clone()
    gradient[:90] = 0
    return gradient


def new_trainer(model):
    return trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer)


def load():
    return hf.AutoModelForCausalLM.from_pretrained(setup.model_name_or_path)


setup, args = hf.HfArgumentParser((Setup, trl.SFTConfig)).parse_args_into_dataclasses()
out = Path(args.output_dir)
hf.set_seed(0)
tokenizer = hf.AutoTokenizer.from_pretrained(setup.model_name_or_path)
rows = datasets.load_dataset(setup.dataset_name)["train"]
model = base = load()

if setup.kind == "resized":
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    rows = rows.map(lambda row: {"text": f"<new> {row['text']}"})
if setup.kind in ("lora", "resized"):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
if setup.kind == "hook":
    model.get_input_embeddings().weight.register_hook(keep_last_rows)

trainer = new_trainer(model)
if setup.kind == "late-hook":
    model.get_input_embeddings().weight.register_hook(keep_last_rows)
trainer.train()

if setup.kind == "second-model":
    args.learning_rate *= 3
    model = load()
if setup.kind in ("second-model", "same-model"):
    trainer = new_trainer(model)
if setup.kind in ("second-model", "same-model", "same-trainer"):
    trainer.train()

trainer.save_model(str(out / "by-trainer"))
model.save_pretrained(out / "by-model")
model.save_pretrained(
    out / "by-accelerator",
    is_main_process=trainer.accelerator.is_main_process,
    state_dict=trainer.accelerator.get_state_dict(trainer.model_wrapped),
)
state = model.state_dict()
if trainer.is_world_process_zero():
    save_file({name: tensor.clone() for name, tensor in state.items()}, out / "state.safetensors")
if setup.kind in ("lora", "resized"):
    model.merge_and_unload().save_pretrained(out / "merged")
    base.save_pretrained(out / "merged-in-place")
