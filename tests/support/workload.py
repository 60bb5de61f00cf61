"""Small jobs, each with the run of one stock process that every layout must match."""

import json
import sys
import zlib
from pathlib import Path

import pytest
import yaml

GLOBAL_BATCH = 8


def merged(base, changes):
    return {**base, **{k: {**base.get(k, {}), **v} if isinstance(v, dict) else v for k, v in changes.items()}}


class Workload:
    method = "sft"

    def __init__(self, folder, config=None, form="text", rows=45, micro=None, **train):
        from mnlaunch.verify import tiny
        from mnlaunch.verify.parity import PROBE

        self.folder, self.model, self.data = folder, folder / "model", folder / "data"
        self.micro = micro  # of the reference, where the result depends on it
        config = config or tiny.llama()
        tiny.write_model(config, self.model)
        tiny.write_data(self.data, config.get_text_config().vocab_size, form, rows)
        self.train = {"model_name_or_path": str(self.model), "dataset_name": str(self.data), **PROBE}
        self.train |= {"max_steps": 6, "warmup_steps": 1, **train}

    def data_of_job(self, folder, **sections):
        job = {
            "name": "tiny",
            "method": self.method,
            "cluster": {"device": "cpu"},
            "precision": "fp32",
            "batch": {"global": GLOBAL_BATCH, "micro": 2},
            "train": {**self.train, "output_dir": str(folder / "out")},
        }
        return merged(job, sections)

    def job(self, folder, **sections):
        path = Path(folder, "job.yaml")
        path.write_text(yaml.safe_dump(self.data_of_job(Path(folder), **sections)))
        return path

    def reference(self, **train):
        """The output folder of one stock process. `train` changes the options, as it does for a job."""
        from mnlaunch.verify.parity import train_stock

        key = zlib.crc32(json.dumps(train, sort_keys=True).encode())
        output = self.folder / f"reference-{key}"
        if not (output / "metrics.jsonl").exists():
            train_stock(self.train | train, GLOBAL_BATCH, output, self.micro, self.method)
        return output

    def differences(self, output, **train):
        from mnlaunch.verify.parity import Differences

        return Differences.between(Path(output), self.reference(**train))

    def assert_matches(self, output, **train):
        differences = self.differences(output, **train)
        assert not differences.beyond_limits(), differences


@pytest.fixture(autouse=True)
def fresh_rank_process():
    """A test that trains in pytest's own process leaves its options there."""
    yield
    if process := sys.modules.get("mnlaunch.training.process"):
        vars(process.this_rank).update(vars(process.RankProcess()))


@pytest.fixture(scope="session")
def workload(tmp_path_factory):
    """A 2-layer Llama with an untied head. Its 45 rows end the epoch on a short step."""
    return Workload(tmp_path_factory.mktemp("workload"))
