"""Measures how much of a small LoRA update survives `mnlaunch export`: DPO at its default rate, on a bf16 model.

python -m benchmarks.export    # downloads SmolLM2-135M-Instruct
"""

import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from huggingface_hub import snapshot_download
from peft import LoraConfig
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from mnlaunch.export.model import write_model
from mnlaunch.export.request import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 10


def train(base: str, folder: Path) -> nn.Module:
    """Saves an adapter of stock TRL in `folder`, and returns the unmerged model."""
    pairs = [{"prompt": f"{n} + 3 =", "chosen": f" {n + 3}", "rejected": " no idea"} for n in range(2 * STEPS)]
    args = DPOConfig(
        str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    trainer = DPOTrainer(load(base), args=args, train_dataset=Dataset.from_list(pairs), peft_config=lora)
    trainer.train()
    trainer.save_model()
    return trainer.model


def load(folder: str | Path) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits(model: nn.Module, tokens: Tensor) -> Tensor:
    return model.eval()(input_ids=tokens).logits


def main(folder: Path) -> None:
    base = snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    tokens = AutoTokenizer.from_pretrained(base)("25 + 3 = 28\n31 + 3 =", return_tensors="pt").input_ids
    trained = logits(train(base, folder / "adapter"), tokens)
    change = trained - logits(load(base), tokens)
    for dtype in ("auto", "bfloat16", "float16"):
        report = write_model(Request.of(folder / "adapter", folder / dtype, dtype), lambda _: None)
        error = logits(load(folder / dtype), tokens) - trained
        print(
            f"--dtype {dtype}: {report.bytes / 1e6:.0f} MB of {report.dtype} keep {report.update_kept:.1%} of the "
            f"update. The logits miss the trained model's by {error.norm() / change.norm():.1%} of their change."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
