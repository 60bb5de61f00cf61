"""`plan` knows checkpointing of every n-th layer and the tiled MLP, and chooses them where they help."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.job.load import load_job

CONFIG = Path(__file__).parent / "configs/llama-8b.json"
ONE_GPU = "cluster: {nodes: 1, procs_per_node: 1}\nbatch: {global: 1}\n"


def plan(folder, text, *flags, config=CONFIG):
    if text:
        (folder / "job.yaml").write_text(text)
    command = ["plan", str(folder / "job.yaml"), f"--model-config={config}", "--json", "--device-memory=80GB", *flags]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)


def lora_job(tokens, more=""):
    return f"{ONE_GPU}train:\n  use_peft: true\n  max_length: {tokens}\n{more}"


@pytest.mark.parametrize(
    ("tokens", "checkpointing", "interval", "tiles"),
    [(4096, False, 1, 1), (20480, True, 3, 1), (65536, True, 1, 1), (163840, True, 1, 1), (393216, True, 1, 2)],
)
def test_it_recomputes_as_little_as_fits_and_writes_that(tmp_path, tokens, checkpointing, interval, tiles):
    report = plan(tmp_path, lora_job(tokens), "--write")
    best = report["recommended"]
    assert f"train.activation_checkpointing to {str(checkpointing).lower()}" in report["findings"][-1]["message"]
    chosen = (best["activation_checkpointing"], best["every_n_layers"], best["mlp_tiles"])

    assert chosen == (checkpointing, interval, tiles)
    assert plan(tmp_path, None)["current"] == best
    written = (tmp_path / "job.yaml").read_text()
    assert ("every_n_layers" in written, "mlp_tiles" in written) == (interval > 1, tiles > 1)
    assert best["offloads_activations"] == ("offload: true" in written) == (tokens > 100_000)


@pytest.mark.parametrize("key", ["activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"])
def test_write_keeps_the_other_checkpointing_options(tmp_path, key):
    options = f"  {key}:\n    use_reentrant: false  # kept\n    every_n_layers: 7\n"
    before = plan(tmp_path, lora_job(20480, options), "--write")

    assert before["current"]["every_n_layers"] == 7
    assert load_job(tmp_path / "job.yaml", trains=False).train[key] == {"use_reentrant": False, "every_n_layers": 3}
    assert "# kept" in (tmp_path / "job.yaml").read_text()


@pytest.mark.parametrize("interval", ["0", "-2", "1.5", "often", "null"])
def test_an_interval_must_be_a_whole_number(tmp_path, interval):
    options = f"  activation_checkpointing_kwargs: {{every_n_layers: {interval}}}\n"
    (finding,) = plan(tmp_path, lora_job(4096, options))["findings"]
    assert (finding["code"], finding["line"]) == ("invalid-value", 6)


def test_a_mixture_of_experts_is_never_tiled(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(CONFIG.read_text()), "model_type": "mixtral", "num_local_experts": 2}))

    assert {
        row["mlp_tiles"]
        for row in plan(tmp_path, lora_job(163840, "  lora_target_modules: [q_proj]\n"), config=config)["layouts"]
    } == {1}
    (refusal,) = plan(tmp_path, None, "--set=parallel.mlp_tiles=2", config=config)["findings"]
    assert "cannot be tiled" in refusal["message"]


def test_dpo_holds_a_reference_and_two_sequences_a_row(tmp_path):
    sft, dpo = (plan(tmp_path, f"{ONE_GPU}method: {method}\n")["current"]["device_bytes"] for method in ("sft", "dpo"))
    assert (dpo["weights"], dpo["activations"]) == (2 * sft["weights"], 2 * sft["activations"])
    assert dpo["optimizer"] == sft["optimizer"]
