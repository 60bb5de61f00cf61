"""A model is fetched once for each storage, and a warm cache needs no network."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors import safe_open

from tests.support.hosts import MNLAUNCH, Process, require_namespaces
from tests.support.hub import NAME, Hub

JOB = Path(__file__).parent / "released/0fc37e3"
NEEDED = sorted(file.name for file in (JOB / "model").iterdir())
RANK_START = """
import os, sys
from mnlaunch.training import hub_access
hub_access.before_imports(sys.argv[2:], built_in=sys.argv[1] == "built-in")
print(os.environ.get("HF_HUB_OFFLINE"))
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    folder = shutil.copytree(JOB / "model", tmp_path / "served")
    (folder / "original").mkdir()
    for unneeded in ("pytorch_model.bin", "consolidated.safetensors", "original/params.json"):
        (folder / unneeded).write_text("the same model in another format")
    with Hub(folder, tmp_path / "home") as server:
        yield server


def start_rank(hub, *flags, trainer="built-in"):
    return Process([sys.executable, "-c", RANK_START, trainer, f"--model_name_or_path={NAME}", *flags], hub.env)


def goes_offline(rank):
    result = rank.wait(60)
    assert result.returncode == 0, result.output
    return result.stdout.strip() == "1"


def command(hub, folder, *words, name=NAME, wrap=()):
    train = {"model_name_or_path": name, "dataset_name": str(JOB / "data"), "output_dir": str(folder / "out")}
    job = {"cluster": {"nodes": 1, "procs_per_node": 1, "device": "cpu"}, "precision": "fp32", "train": train}
    (folder / "job.yaml").write_text(json.dumps(job))
    return Process([*wrap, *MNLAUNCH, words[0], "job.yaml", *words[1:]], hub.env, folder).wait()


def preflight_errors(hub, folder, **job):
    result = command(hub, folder, "preflight", "--local", "--no-collective", "--json", **job)
    return [finding for finding in json.loads(result.stdout)["findings"] if finding["severity"] == "error"]


def test_ranks_that_share_a_cache_fetch_each_needed_file_once_and_then_ask_nothing(hub, tmp_path):
    assert all(map(goes_offline, [start_rank(hub) for _ in range(4)]))
    assert hub.downloads() == NEEDED
    assert sum("/api/models/" in path for _, path in hub.requests) == 1

    hub.requests.clear()
    hub.silent = True
    assert goes_offline(start_rank(hub))
    assert preflight_errors(hub, tmp_path) == []
    assert hub.requests == []


def test_a_download_that_was_cut_short_is_completed(hub, tmp_path):
    assert goes_offline(start_rank(hub))
    (weights,) = (tmp_path / "home").rglob("model.safetensors")
    weights.resolve().unlink()
    assert goes_offline(start_rank(hub))
    assert weights.read_bytes() == (JOB / "model/model.safetensors").read_bytes()


def test_ranks_stay_online_for_what_needs_the_hub_while_it_answers(hub):
    cases = [(["--dataset_name=lab/rows"], "built-in"), ([], "script")]
    assert not any(goes_offline(start_rank(hub, *flags, trainer=trainer)) for flags, trainer in cases)
    hub.silent = True
    assert all(map(goes_offline, [start_rank(hub, *flags, trainer=trainer) for flags, trainer in cases]))
    assert not goes_offline(start_rank(hub, "--push_to_hub=true"))


@pytest.mark.parametrize(
    ("name", "refusal", "reason"),
    [
        ("lab/tinny", None, "does not have it"),
        (NAME, (403, "GatedRepo"), "it is gated"),
        (NAME, (404, "RevisionNotFound"), "that revision"),
    ],
)
def test_preflight_names_a_model_that_cannot_be_fetched(hub, tmp_path, name, refusal, reason):
    hub.refusal = refusal
    (error,) = preflight_errors(hub, tmp_path, name=name)
    assert error["code"] == "hub-unavailable" and reason in error["message"] and error["nodes"]


def test_preflight_names_a_gated_model_whose_files_anyone_may_list(hub, tmp_path):
    hub.is_gated = True
    (error,) = preflight_errors(hub, tmp_path)
    assert error["code"] == "hub-unavailable" and "it is gated" in error["message"]


def shard(folder):
    with safe_open(folder / "model.safetensors", "numpy") as weights:
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights.keys(), "part-1.safetensors")}
    (folder / "model.safetensors").rename(folder / "part-1.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.sample(1)
@pytest.mark.parametrize("words", [["run", "--set=train.max_steps=1"], ["preflight", "--no-collective"]])
def test_a_user_with_no_home_needs_no_setting(hub, words):
    """As in a pod that is not root's. The user may read everything, since the checkout may lie in root's home."""
    require_namespaces()
    shard(hub.folder)
    user = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    user += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    user += ["env", "-uHF_HOME", "-uXDG_CACHE_HOME", "-uUSER", "-uLOGNAME", "HOME=/"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o777)
        shutil.copytree(JOB / "data", folder / "data")
        hub.env["TMPDIR"] = name
        result = command(hub, folder, *words, "--local", "--set=train.dataset_name=data", wrap=user)
        assert result.returncode == 0, result.output
        assert list(folder.glob("mnlaunch-cache-54321/home/huggingface/hub/**/model.safetensors.index.json"))


def test_shards_are_those_that_the_index_names(hub):
    shard(hub.folder)
    assert goes_offline(start_rank(hub))
    assert [name for name in hub.downloads() if name.endswith((".safetensors", ".bin"))] == ["part-1.safetensors"]


@pytest.mark.parametrize(("status", "reason"), [(403, "refused access (status 403)"), (451, "with status 451")])
def test_a_hub_that_refuses_a_file_is_not_called_silent(hub, tmp_path, status, reason):
    hub.refusal = status, ""
    result = command(hub, tmp_path, "plan")
    assert result.returncode == 1 and reason in result.output, result.output


def test_submit_fetches_on_request_and_otherwise_says_that_it_could(hub, tmp_path):
    hub.env["PATH"] = str(tmp_path)  # no sbatch
    assert "model-not-cached" in command(hub, tmp_path, "submit", "--dry-run", "--no-data-check").stderr
    assert "model.safetensors" not in hub.downloads()

    result = command(hub, tmp_path, "submit", "--fetch", "--no-data-check")
    assert hub.downloads() == NEEDED
    assert "model-not-cached" not in result.output and "sbatch is not installed" in result.output


def test_submit_fetches_no_weights_for_a_job_that_the_config_rules_out(hub, tmp_path):
    hub.env["PATH"] = str(tmp_path)  # no sbatch
    (hub.folder / "config.json").write_text('{"model_type": "bart"}')
    assert "model-unsupported" in command(hub, tmp_path, "submit", "--fetch").output
    assert "model.safetensors" not in hub.downloads()


@pytest.mark.slow
def test_a_whole_run_asks_the_hub_only_while_it_fetches(hub, tmp_path):
    result = command(hub, tmp_path, "run", "--local", "--set=train.max_steps=1", "--set=train.use_peft=true")
    assert result.returncode == 0, result.output
    assert f"Fetching {NAME}" in result.stdout
    assert hub.requests[-1] == ("GET", f"/{NAME}/resolve/main/model.safetensors")
    assert json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"] == NAME
