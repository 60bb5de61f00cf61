"""Tiny models, adapters and checkpoints to export, and the command."""

import json
import shutil

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from mnlaunch.artifacts.fingerprints import Fingerprint, model_files, tokenizer_files
from mnlaunch.artifacts.manifest import describe
from mnlaunch.cli.app import app
from mnlaunch.verify import tiny
from tests.support.experts import FURTHER_CONFIGS
from tests.support.families import CONFIGS, UNEVEN

EXPERTS = {**UNEVEN, "intermediate_size": 24, "num_local_experts": 11, "num_experts_per_tok": 2}
MODELS = {
    "llama": CONFIGS["llama"],
    "tied": lambda: tiny.llama(tie_word_embeddings=True),
    "gpt2": CONFIGS["gpt2-small-vocabulary"],
    "t5": CONFIGS["t5"],
    "flan-t5": CONFIGS["t5-gated"],
    "mixtral": lambda: hf.MixtralConfig(**EXPERTS),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**EXPERTS, moe_intermediate_size=8),
    "gpt_oss": lambda: hf.GptOssConfig(**EXPERTS, head_dim=8),
    **FURTHER_CONFIGS,
}
EVERY = {"target_modules": "all-linear"}
TOKENS = torch.arange(5, 101).view(4, -1)


def export(*arguments, status=0):
    result = CliRunner().invoke(app, ["export", *map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def codes(report):
    return [finding["code"] for finding in report["findings"]]


def load(folder):
    is_t5 = hf.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = hf.AutoModelForSeq2SeqLM if is_t5 else hf.AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=TOKENS, **decoder).logits.float()


def write_base(family, folder):
    tiny.write_model(MODELS[family](), folder)
    weights = load_file(folder / "model.safetensors")
    if family == "gpt2":  # as on the hub
        weights = {name.removeprefix("transformer."): tensor for name, tensor in weights.items()}
    if family == "flan-t5":
        weights["lm_head.weight"] = torch.randn_like(weights["shared.weight"])
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").rename(folder / "model.safetensors")
    return folder


def write_adapter(model, folder, **options):
    """Returns the unmerged model's logits."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=12, **options))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return logits(model)


def write_checkpoint(folder, base, **manifest):
    shutil.copytree(base, folder, dirs_exist_ok=True)
    (folder / "global_step").mkdir()
    (folder / "global_step/optim_states.pt").write_text("moments")
    (folder / "training_args.bin").write_text("arguments")
    (folder / "mnlaunch.json").write_text(json.dumps({"format": 1, "files": describe(folder), **manifest}))


def inputs_of(base):
    """What a run on this model records."""
    paths = {f"model/{path.name}": path for path in model_files(base)}
    paths |= {f"tokenizer/{path.name}": path for path in tokenizer_files(base)}
    return {name: vars(Fingerprint.of_file(path, whole=True)) for name, path in paths.items()}


def edit_weights(file, change):
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(weights)
    save_file(weights, file.with_name("new"), {"format": "pt"})
    file.with_name("new").rename(file)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def refusal(source, *flags, status=1):
    """The one finding of an export that fails, and so leaves nothing."""
    (finding,) = export(source, "--out", source.parent / "exports/out", *flags, status=status)["findings"]
    assert not list(source.parent.glob("exports/*"))
    return finding
