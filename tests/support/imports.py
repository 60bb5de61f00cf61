"""Imports model-written Axolotl and LLaMA-Factory jobs through the real command."""

import json
from pathlib import Path
from typing import NamedTuple

import yaml
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.job.load import load_job
from mnlaunch.job.schema import Job

AXOLOTL = {
    "base_model": "acme/small",
    "datasets": [{"path": "rows.jsonl", "type": "alpaca"}],
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "learning_rate": "2e-4",
}
LLAMA_FACTORY = {"model_name_or_path": "acme/small", "stage": "sft", "do_train": True, "dataset": "rows"}
DATASET_INFO = {"rows": {"file_name": "rows.jsonl"}}


class Imported(NamedTuple):
    """The job, its file's text, the names of what was not carried over, and all that `init` printed."""

    job: Job
    text: str
    left: list[str]
    output: str


def init(*files):
    return CliRunner().invoke(app, ["init", "--force", "--from", *files], catch_exceptions=False)


def imported(*files):
    result = init(*files)
    assert result.exit_code == 0, result.output
    checked = CliRunner().invoke(app, ["check", "job.yaml"], catch_exceptions=False)
    assert checked.exit_code == 0, checked.output
    text = Path("job.yaml").read_text()
    lines = [line for line in text.splitlines() if " was not carried over" in line]
    left = [line.split(": ", 1)[1].partition(" was not")[0] for line in lines]
    return Imported(load_job("job.yaml"), text, left, result.output)


def write_axolotl(**keys):
    Path("old.yml").write_text(yaml.safe_dump(AXOLOTL | keys, sort_keys=False))
    return "old.yml"


def write_llama_factory(info=DATASET_INFO, **keys):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps(info, indent=2))
    Path("old.yaml").write_text(yaml.safe_dump(LLAMA_FACTORY | keys, sort_keys=False))
    return "old.yaml"
