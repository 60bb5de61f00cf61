"""`run`'s warning of a slow layout."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mnlaunch.job.load import layout_of, load_job
from mnlaunch.planning.faster import faster_layout_findings
from mnlaunch.planning.fit import setup_at_hand
from mnlaunch.planning.hardware import GIB, Measured, hardware_of
from mnlaunch.planning.search import estimate
from tests.planning.jobs import job_data

SLOW_NETWORK = Measured(cuda=True, device_bytes=40 * GIB, host_bytes=512 * GIB, network=10e9 / 8)
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 300, "head_dim": 2}


def warnings(folder, measured=SLOW_NETWORK, overrides=(), **sections):
    if not overrides:
        (folder / "job.yaml").write_text(json.dumps(job_data(folder, **sections)))
    job = load_job(folder / "job.yaml", overrides)
    layout = layout_of(job, 2, 8)
    cost = estimate(setup_at_hand(job, layout, measured.cuda), hardware_of(measured.cuda, 8, measured))
    return faster_layout_findings(job, layout, measured), cost


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"batch": {"micro": 1, "balance": "off"}},
        {"batch": {"global": None, "micro": 2}},
        {"parallel": {"engine": "fsdp2", "tp": 16}},
        {"deepspeed": {"steps_per_print": 5}},
        {"train": {"max_length": None}, "config": {"max_position_embeddings": 2048}},
    ],
)
def test_its_flags_give_a_layout_that_fits_and_is_that_much_faster(tmp_path, sections):
    (warning,), before = warnings(tmp_path, **sections)
    assert (warning.code, warning.severity) == ("layout-slow", "warning")
    assert "10 Gbit/s" in warning.message

    flags = shlex.split(re.search(r"(--set \S+ ?)+", warning.fix)[0].rstrip(",. "))
    again, after = warnings(tmp_path, overrides=flags[1::2])
    ratio = before.seconds.total / after.seconds.total
    assert ratio >= 1.5
    assert f"{ratio:.1f} times as fast" in warning.message
    assert after.fits
    assert after.layout.global_batch == before.layout.global_batch
    assert ("checkpoints" in warning.fix) == (after.choice.engine != before.choice.engine)
    assert again == []


def test_rows_of_unknown_length_keep_their_recomputation(tmp_path):
    data = job_data(tmp_path)
    del data["train"]["max_length"]
    (tmp_path / "job.yaml").write_text(json.dumps(data))
    (warning,), _ = warnings(tmp_path, overrides=["name=job"])
    assert "checkpointing=" not in warning.fix
    assert "every_n_layers" not in warning.fix


@pytest.mark.parametrize(
    ("measured", "sections"),
    [
        (Measured(cuda=True, device_bytes=80 * GIB, network=400e9), {}),
        (SLOW_NETWORK, {"train": {"max_steps": 2}}),
        (SLOW_NETWORK, {"script": "train.py"}),
        (SLOW_NETWORK, {"config": {"model_type": "unheard-of"}}),
        (Measured(cuda=False, host_bytes=64 * GIB, network=1e8), {"config": TINY, "train": {"max_length": 64}}),
    ],
    ids=["fast-network", "short-run", "script", "unknown-model", "tiny-model"],
)
def test_it_is_silent_where_little_would_be_gained_or_little_is_known(tmp_path, measured, sections):
    assert warnings(tmp_path, measured, **sections)[0] == []


@pytest.mark.slow
@pytest.mark.sweep
def test_run_says_it_once_and_starts_the_ranks(tmp_path):
    from mnlaunch.measure.placeholders import write_model

    write_model(Path(__file__).parent / "configs/smol-135m.json", tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text('{"colour": 1}\n')  # so that the ranks stop before they train
    job = {
        "cluster": {"nodes": 1, "procs_per_node": 2, "device": "cpu"},
        "precision": "fp32",
        "batch": {"global": 64, "micro": 1},
        "train": {"model_name_or_path": "model", "dataset_name": "rows.jsonl", "max_length": 16},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    command = [sys.executable, "-m", "mnlaunch", "run", "job.yaml"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=False)

    output = ended.stdout + ended.stderr
    assert output.count("layout-slow") == 1, output
    assert "--set batch.micro=null" in output
    assert (tmp_path / "runs/job/mnlaunch/logs/rank-0.log").exists()
