"""Jobs for Llama 8B on 2 x 8 GPUs, with its config.json as their model."""

import json
from pathlib import Path

from mnlaunch.job.load import job_from, layout_of
from mnlaunch.planning.fit import setup_at_hand
from tests.support.workload import merged

CONFIG = json.loads((Path(__file__).parent / "configs/llama-8b.json").read_text())


def job_data(folder, config=None, **sections):
    (folder / "config.json").write_text(json.dumps(CONFIG | (config or {})))
    train = {"model_name_or_path": str(folder), "dataset_name": "rows.jsonl", "max_length": 4096}
    job = {"cluster": {"nodes": 2, "procs_per_node": 8}, "batch": {"global": 128}, "train": train}
    return merged(job, sections)


def setup_of(folder, config=None, **sections):
    job = job_from(job_data(folder, config, **sections))
    return setup_at_hand(job, layout_of(job, 2, 8), cuda=True)
