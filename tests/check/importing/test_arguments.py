"""An imported script gets what it got, and what stood around its launcher is carried over or listed."""

import json
import shlex
from pathlib import Path

import pytest

from mnlaunch.check.importing.job_file import import_job
from mnlaunch.check.report import check_files
from mnlaunch.configs.accelerate import script_flags
from mnlaunch.configs.sbatch_options import srun_words
from mnlaunch.job.load import layout_of, load_job

HEAD = "#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --gres=gpu:4\n"
TORCHRUN = "torchrun --nnodes=2 --nproc_per_node=4 --rdzv_backend=c10d --rdzv_endpoint=$H:29400"
PLAIN = "import argparse\nargparse.ArgumentParser().parse_args()\n"
TRAINER = "from transformers import HfArgumentParser, TrainingArguments\n"


def imported(body, code=PLAIN, head=HEAD):
    Path("fit.py").write_text(code)
    Path("job.sbatch").write_text(f"{head}{body}\n")
    text, notes = import_job(["job.sbatch"])
    Path("job.yaml").write_text(text)
    left = [note.message.partition(" was not")[0] for note in notes if note.code == "not-imported"]
    return load_job("job.yaml"), left


def flags(job):
    return script_flags(job, layout_of(job, 2, 4))


@pytest.mark.parametrize(
    "words",
    [
        "--loader-threads 6",
        "--rounds=3 --deepspeed_config ds.json",
        "fit -c a.toml --fast --tag a --tag b --shift -1 --id 007 --on True --name ''",
        "model.lr=1e-5 +trainer=big",
        "--per_device_train_batch_size 2 --bf16",
        "",
    ],
)
def test_a_plain_script_gets_the_same_words(words):
    Path("ds.json").write_text('{"train_batch_size": 32, "gradient_clipping": 1.0}')
    job, left = imported(f"srun {TORCHRUN} fit.py {words}")
    assert (flags(job), left) == (shlex.split(words), [])


def test_a_trainer_script_keeps_its_own_spelling_and_switches():
    job, left = imported(f"srun {TORCHRUN} fit.py go --loader-threads 06 --no_cache --max_steps 5", TRAINER)
    assert flags(job)[:5] == ["go", "--no_cache", "--loader-threads=06", "--max_steps=5", "--output_dir=runs/job"]
    assert left == []


def test_words_that_cannot_travel_are_listed():
    job, left = imported("deepspeed --num_nodes 2 fit.py --seed $RANDOM --api-key 0123abcd -v")
    assert flags(job) == ["-v"]
    assert left == ["--seed", "--api-key", "The --local_rank that this launcher adds"]


@pytest.mark.parametrize(
    ("between", "words", "listed"),
    [
        ("numactl --interleave=all", "numactl --interleave=all", []),
        ("--mpi=pmix apptainer exec --nv i.sif", "--mpi=pmix apptainer exec --nv i.sif", []),
        ("--container-writable ./bind.sh", "--container-writable ./bind.sh", []),
        ("apptainer exec $IMAGE", "", ["The command around the launcher (apptainer)"]),
        ("--export=NONE -W 60", "", ["srun --export"]),
    ],
)
def test_what_stands_between_srun_and_the_launcher(between, words, listed):
    job, left = imported(f"srun {between} {TORCHRUN} fit.py")
    assert (srun_words(job), left) == (words.split(), listed)


def test_commands_in_srun_s_shell_and_the_launcher_s_folder_are_listed():
    job, left = imported(f"srun nice bash -c 'source env.sh; exec /opt/env/bin/{TORCHRUN} fit.py'")
    assert (srun_words(job), left) == (["nice"], ["The command source", "The folder of torchrun"])


def test_only_what_the_launcher_inherits_is_a_variable_of_the_job():
    before = "IFS=' ' read -ra MORE <<< \"$3\"\nA=1 true\nexport B=1 C=1\nB=2\nunset C"
    job, left = imported(f"{before}\nD=4 srun {TORCHRUN} fit.py\nexport E=5")
    assert (job.env, left) == ({"B": "2", "D": "4"}, [])


@pytest.mark.parametrize(
    ("launcher", "nodes", "total"),
    [
        ("deepspeed --include localhost:0,1,2,3,4,5,6,7", 1, 64),
        ("deepspeed --include a:0,1@b:0,1", 2, 32),
        ("deepspeed --hostfile hosts", 2, 48),
        ("CUDA_VISIBLE_DEVICES=2,3 deepspeed", 1, 16),
        ("torchrun", 1, 8),
    ],
)
def test_the_global_batch_follows_from_the_processes(launcher, nodes, total):
    Path("hosts").write_text("a slots=3\nb slots=3\n")
    words = "--per_device_train_batch_size 2 --gradient_accumulation_steps 4"
    job, _ = imported(f"{launcher} fit.py {words}", TRAINER, "#!/bin/bash\n")
    assert (job.cluster.nodes, job.batch.global_) == (nodes, total)


RANK_LAUNCH = f"srun {TORCHRUN} -m mnlaunch.training.rank --rank_config=rank.json"


@pytest.mark.parametrize("script", [None, "fit.py"])
def test_rank_config_is_mnlaunch_s_own_argument_and_its_settings_are_carried_over(script):
    settings = {"engine": "deepspeed", "world_size": 8, "sequence_parallel": False, "mlp_tiles": 4, "kernels": "off"}
    Path("rank.json").write_text(json.dumps(settings))
    script_flag = f"--script={script}" if script else ""
    job, left = imported(f"{RANK_LAUNCH} {script_flag} --max_steps=5", TRAINER)
    assert (job.script, job.parallel.mlp_tiles, job.kernels, left) == (script, 4, "off", [])
    assert job.train["max_steps"] == 5
    assert not any("rank_config" in flag for flag in flags(job))
    report = check_files(["job.sbatch", "rank.json"])
    assert (report.files["rank.json"], report.findings) == ("rank", [])


def test_a_rank_config_that_is_not_here_is_listed():
    job, left = imported(f"{RANK_LAUNCH} --max_steps=5")
    assert ("rank_config" in job.train, left) == (False, ["--rank_config"])
