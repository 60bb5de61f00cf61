"""`mnlaunch verify` runs a job's own script, names its first difference, and changes nothing outside its folder."""

import json
import socket

import pytest

from mnlaunch.verify import tiny
from tests.support.hosts import MNLAUNCH, Process
from tests.support.scripts import SCRIPTS

pytestmark = pytest.mark.slow

HARD_CODED = SCRIPTS.parents[1] / "verify/hard_coded.py"
START = """
import os, shutil, torch, datasets, transformers, trl
parser = trl.TrlParser((trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig))
data_args, args, model_args = parser.parse_args_and_config()
model, rows = model_args.model_name_or_path, datasets.load_dataset(data_args.dataset_name)["train"]
"""
TWO_BY_TWO = {"cluster": {"nodes": 1, "procs_per_node": 4, "device": "cpu"}, "parallel": {"tp": 2}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A folder with a model that has no weights, its rows, and what the real job has written so far."""
    folder = tmp_path / "project"
    tiny.write_model(tiny.llama(num_hidden_layers=3), folder / "model")
    (folder / "model/model.safetensors").unlink()
    tiny.write_data(folder / "data", 101, "completion", rows=120)
    (folder / "runs/real/checkpoint-500").mkdir(parents=True)
    for name in ("results.json", "adapter_model.safetensors", "checkpoint-500/trainer_state.json"):
        (folder / "runs/real" / name).write_text("the real job's")
    monkeypatch.chdir(folder)
    return folder


def content_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def verify(project, script, train=None, **sections):
    """The report. The project's files must be as they were, and its hub and tracker must have had no connection."""
    if "\n" in script:
        (project / "train.py").write_text(script)
        script = "train.py"
    job = {
        "script": script,
        "cluster": {"nodes": 1, "procs_per_node": 2, "device": "cpu"},
        "parallel": {"zero_stage": 2},
        "batch": {"micro": 4},
        "train": {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "runs/real", **(train or {})},
    }
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        job["env"] = {"HF_ENDPOINT": address, "WANDB_BASE_URL": address, "HF_HUB_OFFLINE": "0"}
        (project / "job.yaml").write_text(json.dumps(job | sections))
        before = content_of(project)
        result = Process([*MNLAUNCH, "verify", "job.yaml", "--json"], {}).wait(230)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert content_of(project) == before
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1), result.output
    return report | {"said": result.output}


def codes(report):
    return [finding["code"] for finding in report["findings"] if finding["severity"] != "info"]


def test_a_script_that_hard_codes_everything_is_verified_and_touches_nothing(project):
    report = verify(project, str(HARD_CODED), trainer_flags=False, parallel={"tp": 2, "zero_stage": 1})
    assert codes(report) == [], report
    assert report["models"] == ["team/merged on the hub", "merged", "reports/today/head.pt", "runs/real"]
    assert report["differences"].keys() == {"loss", "grad_norm", "weights", "learning_rate", "evaluation"}


@pytest.mark.sweep
def test_a_script_that_logs_saves_twice_and_merges_matches(project):
    script = f"""{START}
class Logging(trl.SFTTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if self.is_world_process_zero():
            self.log({{"rows": len(inputs["input_ids"])}})
        return super().compute_loss(model, inputs, *args, **kwargs)
trainer = Logging(model, args, train_dataset=rows, eval_dataset=rows, peft_config=trl.get_peft_config(model_args))
trainer.train()
trainer.model.save_pretrained(args.output_dir)
trainer.save_model()
trainer.model.merge_and_unload().save_pretrained(os.path.join(args.output_dir, "merged"))
"""
    report = verify(project, script, {"use_peft": True, "eval_strategy": "epoch"}, **TWO_BY_TWO)
    assert codes(report) == [], report["said"]
    assert report["models"] == ["runs/real", "runs/real/merged"]


@pytest.mark.sweep
def test_trls_grpo_script_matches_with_a_reward_function(project):
    (project / "rewards.py").write_text(
        "def as_long(prompts, completions, **_):\n"
        "    return [-abs(len(prompt) - len(answer)) / 10 for prompt, answer in zip(prompts, completions)]\n"
    )
    train = {"reward_funcs": ["rewards.as_long"], "beta": 0.1, "eval_strategy": "epoch"}
    report = verify(project, "trl.scripts.grpo", train, **TWO_BY_TWO)
    assert codes(report) == [], report
    assert report["differences"].keys() >= {"rewards", "loss", "weights", "evaluation"}


@pytest.mark.sweep
def test_a_script_that_saves_the_untrained_model_on_the_layout_is_caught(project):
    script = f"""{START}
trainer = trl.SFTTrainer(model, args, train_dataset=rows)
trainer.train()
saved = transformers.AutoModelForCausalLM.from_pretrained(model) if args.world_size > 1 else trainer.model
saved.save_pretrained(args.output_dir)
"""
    report = verify(project, script, {"learning_rate": 1e-7})
    assert codes(report) == ["verify-mismatch"], report
    assert report["first_difference"].startswith("lm_head.weight in runs/real differs by")


@pytest.mark.sweep
def test_a_loss_that_depends_on_the_micro_batch_is_named(project):
    script = f"""{START}
class Mean(trl.SFTTrainer):
    def compute_loss(self, model, inputs, **_):
        loss = model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss
        return loss / self.args.gradient_accumulation_steps
trainer = Mean(model, args, train_dataset=rows)
trainer.train()
trainer.save_model()
"""
    report = verify(project, script)
    assert (report["ok"], codes(report)) == (True, ["verify-micro-batch"]), report


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("shutil.rmtree('runs/real')", "runs/real with shutil.rmtree"),
        ("transformers.AutoModel.from_pretrained('team/absent')", "hf download team/absent"),
        ("transformers.LlamaForCausalLM(transformers.LlamaConfig())", "a config of its own"),
        ("torch.ones(1, requires_grad=True).backward()", "outside a Trainer"),
        ("import huggingface_hub; huggingface_hub.create_repo('team/new')", "needs the hub"),
    ],
)
def test_what_it_cannot_shrink_or_redirect_is_stopped_at_its_line(project, line, said):
    report = verify(project, f"{START}{line}\n")
    finding = report["findings"][0]
    assert (finding["code"], finding["file"], finding["line"]) == ("verify-unsupported", "train.py", 6), report
    assert said in finding["message"] + finding["fix"]
    assert "Running it with" not in report["said"]


@pytest.mark.sweep
def test_a_model_that_cannot_be_shrunk_runs_nothing(project):
    (project / "model/config.json").write_text('{"model_type": "unheard-of"}')
    report = verify(project, "raise SystemExit('the script ran')\n")
    assert codes(report) == ["verify-unsupported"] and "cannot shrink model" in report["findings"][0]["message"]
