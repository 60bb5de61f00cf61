"""What was written for a release, and by one, still works."""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.hosts import MNLAUNCH, Process
from tests.support.interface import interface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)

JOBS = [job for release in RELEASES for job in sorted(release.glob("*.yaml"))]
each_job = pytest.mark.parametrize("job", JOBS, ids=lambda job: f"{job.parent.name}-{job.stem}")


def output_of(job):
    return yaml.safe_load(job.read_text())["train"]["output_dir"]


@each_release
@pytest.mark.parametrize("kind", ["flags", "job_keys", "finding_codes"])
def test_every_released_name_is_still_there(release, kind):
    released = set(json.loads((release / "interface.json").read_text())[kind])
    assert released
    assert released - set(interface()[kind]) == set()


def test_the_python_api_takes_its_released_arguments():
    from mnlaunch.training import sft

    inspect.signature(sft.parse_options).bind(argv=[])
    inspect.signature(sft.parse_options).bind()
    inspect.signature(sft.load_splits).bind(options=None, args=None)
    inspect.signature(sft.make_trainer).bind(args=None, model_args=None, train_dataset=None, callbacks=[])
    with sft.reporting() as given:
        assert given is None


@each_job
def test_a_released_job_and_report_still_plan(job):
    report = f"--report={output_of(job)}/mnlaunch/preflight.json"
    result = Process([*MNLAUNCH, "plan", job.name, report, "--json"], cwd=job.parent).wait()
    assert result.returncode == 0, result.output
    assert json.loads(result.stdout)["recommended"]


@pytest.mark.parametrize(
    "record", sorted(Path(__file__).parent.glob("*/*/mnlaunch/status.json")), ids=lambda p: p.parts[-3]
)
def test_a_released_status_is_still_read(record):
    result = Process([*MNLAUNCH, "status", record.parents[1], "--json"]).wait()
    shown, stored = json.loads(result.stdout), json.loads(record.read_text())
    assert (shown["step"], shown["total_steps"]) == (stored["step"], stored["total_steps"])


def test_a_run_whose_options_are_now_refused_is_still_shown_and_exported(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "3696d8e", tmp_path / "job")
    for name in ("deepspeed.yaml", "deepspeed/mnlaunch/job.yaml"):
        with open(folder / name, "a") as job:
            job.write("  lora_r: 8\n  eval_steps: 2\n  enable_jit_checkpoint: true\n")

    def said_by(command, *flags):
        return Process([*MNLAUNCH, command, "deepspeed.yaml", *flags], cwd=folder).wait().output

    assert "3 errors" in said_by("check")
    assert "finished, step 6/6" in said_by("status")
    assert "Exported deepspeed/checkpoint-3" in said_by("export", "--out=exported")


@each_job
@pytest.mark.parametrize("same_layout", [True, False], ids=["same-layout", "another-layout"])
@pytest.mark.slow
def test_a_released_checkpoint_resumes_to_the_uninterrupted_result(job, tmp_path, same_layout):
    from mnlaunch.verify.parity import Differences

    layout = ["--set=cluster.procs_per_node=1", "--set=parallel.tp=1", "--set=parallel.zero_stage=2"]
    folder = shutil.copytree(job.parent, tmp_path / "job")
    command = [*MNLAUNCH, "run", job.name, "--local", "--resume", *([] if same_layout else layout)]
    result = Process(command, cwd=folder).wait(600)

    assert result.returncode == 0, result.output
    assert "at step 3 of 6" in result.stdout
    assert ("from tp 2 x dp 2" in result.stdout) != same_layout
    expected = folder / "expected" / job.stem
    if not expected.exists():  # the release has one job
        expected = folder / "expected"
    differences = Differences.between(folder / output_of(job), expected)
    assert not differences.beyond_limits(), differences
