"""What `plan` counts for a vision tower that runs."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from
from mnlaunch.planning import images, memory
from mnlaunch.planning.fit import setup_at_hand
from mnlaunch.planning.lengths import Lengths

TEXT = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "image_size": 896, "patch_size": 14}
GEMMA3_4B = {"model_type": "gemma3", "mm_tokens_per_image": 256, "text_config": TEXT, "vision_config": TOWER}


def setup_of(folder, image_tokens, precision="bf16", **train):
    train |= {"model_name_or_path": str(folder), "dataset_name": "rows.jsonl"}
    setup = setup_at_hand(job_from({"precision": precision, "train": train}), Layout(1, 8), cuda=True)
    return replace(setup, seen_lengths=Lengths(1024, 1024, 0, image_tokens, image_tokens))


def test_a_trained_tower_has_an_optimizer_and_activations_and_a_frozen_one_has_neither(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GEMMA3_4B))
    setups = setup_of(tmp_path, 0), setup_of(tmp_path, 256, freeze_vision_tower=True), setup_of(tmp_path, 256)
    text, frozen, trained = map(memory.device_memory, setups)
    assert frozen.optimizer == text.optimizer
    assert trained.optimizer - text.optimizer == pytest.approx(12 * setups[0].model.tower_parameters / 8)
    assert frozen.activations - text.activations == 4 * 3 * 896 * 896
    assert trained.activations - frozen.activations > 27 * 4096 * 1152 * 2
    assert [setup.balances for setup in setups] == [True, False, False]
    assert 0 == images.flops(setups[0]) < images.flops(setups[1]) == images.flops(setups[2]) / 4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_towers_activations_are_those_that_autograd_saves(tmp_path, family):
    import torch
    import transformers as hf

    from tests.support.images import CONFIGS

    config = CONFIGS[family]()
    sizes = {"hidden_size": 128, "intermediate_size": 480, "patch_size": 4, "image_size": 64}
    config.vision_config.update(sizes | {"depth" if family == "qwen3_5" else "num_hidden_layers": 8})
    config.vision_config.update({"vision_use_head": False, "out_hidden_size": 48})
    config.mm_tokens_per_image = 64
    config.save_pretrained(tmp_path)
    backbone = hf.AutoModel.from_config(config)
    pixels = [torch.randn(1, 3, 64, 64)] if family == "gemma3" else [torch.randn(256, 96), torch.tensor([[1, 16, 16]])]

    weights = {parameter.data_ptr() for parameter in backbone.parameters()}
    saved = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backbone.get_image_features(*pixels)
    estimate = images.saved(setup_of(tmp_path, 64, "fp32", activation_checkpointing=False))
    assert estimate == pytest.approx(sum(storage.nbytes() for storage in saved.values()), rel=0.05)


@pytest.mark.slow
def test_plan_finds_the_images_in_the_data_and_then_uses_what_data_has_counted(data):
    from tests.support.data import chat
    from tests.support.images import png, write_model

    (data.folder / "a.png").write_bytes(png())
    model = str(write_model("gemma3", data.folder / "model"))
    job = [data.job_file([chat(1), chat(2) | {"image": "a.png"}], model, max_length=512)]
    job += ["--set", "cluster.nodes=1", "--set", "cluster.procs_per_node=2"]
    environment = {"HF_DATASETS_CACHE": str(data.folder / "cache")}

    def output_of(*words):
        result = CliRunner().invoke(app, [*words, *job], env=environment, catch_exceptions=False)
        return " ".join(result.output.split())

    assert "images take up to 6 in one" in output_of("plan", "--gpu", "h100")
    output_of("data")
    planned = output_of("plan", "--gpu", "h100")
    assert "in trained towers" in planned
    assert "others may have more" not in planned
