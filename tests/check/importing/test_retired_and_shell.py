"""Options that the libraries have renamed, and shell that always runs."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.check.report import check_files
from mnlaunch.cli.app import app
from mnlaunch.findings import UsageError
from mnlaunch.job import train
from mnlaunch.job.load import job_from
from mnlaunch.job.retired import RETIRED
from tests.support.imports import imported

TRAINER = "from transformers import HfArgumentParser, TrainingArguments\n"
TORCHRUN = "torchrun --nnodes 1 --nproc_per_node 4"


def script(body, code=TRAINER):
    Path("tune.py").write_text(code)
    Path("old.sbatch").write_text(f"#!/bin/bash\n#SBATCH --nodes=1\n#SBATCH --gres=gpu:4\n{body}\n")
    return "old.sbatch"


def test_the_table_agrees_with_the_installed_libraries():
    options = train.options()
    assert not RETIRED.keys() & options.keys()
    assert {retired.successor for retired in RETIRED.values()} - {None} <= options.keys()


@pytest.mark.parametrize("entry", ["tune.py", "-m trl.scripts.sft --model_name_or_path m --dataset_name d"])
def test_renamed_flags_are_converted(entry):
    flags = "--warmup_ratio 0.04 --evaluation_strategy epoch --group_by_length --overwrite_output_dir --logging_dir tb"
    result = imported(script(f"{TORCHRUN} {entry} {flags} --per_gpu_train_batch_size 3"))
    expected = {"warmup_steps": 0.04, "eval_strategy": "epoch", "train_sampling_strategy": "group_by_length"}
    job = result.job
    assert job.train.items() >= expected.items()
    assert (job.script_args, job.env, job.batch.micro) == ([], {"TENSORBOARD_LOGGING_DIR": "tb"}, 3)
    assert result.left == ["--overwrite_output_dir"]
    assert "warmup_ratio" in result.output


def test_a_file_of_options_is_converted_and_warmup_steps_comes_first():
    Path("old.yaml").write_text("model_name_or_path: m\ndataset_name: d\nwarmup_ratio: 0.1\nmax_seq_length: 64\n")
    assert imported("old.yaml").job.train.items() >= {"warmup_steps": 0.1, "max_length": 64}.items()
    assert imported(script(f"{TORCHRUN} tune.py --warmup_ratio 0.1 --warmup_steps 7")).job.train == {"warmup_steps": 7}


def test_a_scripts_own_option_is_left_alone():
    file = script(f"{TORCHRUN} tune.py --warmup_ratio 0.1", f"{TRAINER}class Own:\n    warmup_ratio: float = 0\n")
    assert imported(file).job.train == {"warmup_ratio": 0.1}
    assert check_files([file]).findings == []


def test_check_warns_of_a_retired_option():
    file = script(f"{TORCHRUN} tune.py --warmup_ratio 0.1")
    Path("mine.yaml").write_text("script: tune.py\ntrain: {warmup_ratio: 0.1}\n")
    for name in (file, "mine.yaml"):
        assert [finding.code for finding in check_files([name]).findings] == ["option-retired"]


@pytest.mark.parametrize(
    "launcher", [f"{TORCHRUN} --", f"srun -- {TORCHRUN}", "accelerate launch --num_processes 4 --"]
)
def test_two_dashes_end_the_flags(launcher):
    job = imported(script(f"{launcher} tune.py --per_device_train_batch_size 2 --gradient_accumulation_steps 3")).job
    assert (job.script, job.batch.global_, job.slurm.get("srun")) == ("tune.py", 24, None)


@pytest.mark.parametrize(
    ("shape", "is_kept"),
    [
        ("{\nSETUP\nLAUNCH\n}", True),
        ("{\nSETUP\n} > log\nLAUNCH", True),
        ("main() {\nSETUP\nLAUNCH\n}\nmain", True),
        ("if [ -d x ]; then\nSETUP\nLAUNCH\nfi", True),
        ("if [ -d x ]; then\nSETUP\nelse\nLAUNCH\nfi", False),
        ("[ -d x ] && {\nSETUP\n}\nLAUNCH", False),
        ("unused() {\nSETUP\n}\nLAUNCH", False),
    ],
)
def test_set_up_is_kept_if_it_has_run_whenever_the_launch_does(shape, is_kept):
    body = shape.replace("SETUP", "export NCCL_IB_HCA=mlx5_2\nmodule load cuda").replace(
        "LAUNCH", f"{TORCHRUN} tune.py"
    )
    job = imported(script(body)).job
    assert ("NCCL_IB_HCA" in job.env, "setup" in job.slurm) == (is_kept, is_kept)


@pytest.mark.parametrize(
    ("key", "fix"),
    [
        ("lora_rank", "did you mean lora_r?"),
        ("stage", "`method`"),
        ("learning_rte", "did you mean learning_rate?"),
        ("sede", "did you mean seed?"),
        ("warmup_ratio", "fraction below 1"),
        ("global_rank", "remove it"),
        ("adam_beta3", "remove it"),
        ("lora_layers", "remove it"),
    ],
)
def test_a_job_file_gets_no_guess_by_likeness(key, fix):
    with pytest.raises(UsageError) as refusal:
        job_from({"train": {key: 1}}, trains=False)
    assert fix in refusal.value.findings[0].fix


def test_check_takes_set():
    def check(*words):
        return CliRunner().invoke(app, ["check", *words], catch_exceptions=False)

    Path("job.yaml").write_text("cluster: {nodes: 1, procs_per_node: 4}\ntrain: {model_name_or_path: m}\n")
    assert check("job.yaml").exit_code == 2
    assert check("job.yaml", "--set", "train.dataset_name=d").exit_code == 0
    result = check("job.yaml", "--set", "train.dataset_name=d", "--set", "parallel.tp=3")
    assert (result.exit_code, "command line" in result.output) == (2, True)
    assert check(script(f"{TORCHRUN} tune.py"), "--set", "parallel.tp=2").exit_code == 2
