"""`mnlaunch init --from`: generating from the result gives back the same effective settings."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from mnlaunch.check.importing.job_file import import_job
from mnlaunch.cli.app import app
from mnlaunch.job.load import load_job
from tests.support.configs import DEEPSPEED, write_files

ROOT = Path(__file__).parents[3]
TRL = Path(find_spec("trl").origin).parent / "accelerate_configs"
A, D, S = "accelerate.yaml", "ds.json", "train.sbatch"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def imported(*files):
    text, notes = import_job(list(map(str, files)))
    Path("job.yaml").write_text(text)
    return load_job("job.yaml"), [(note.file, note.line) for note in notes if note.code == "not-imported"]


def effective(config):
    """What DeepSpeed's own parser makes of a config, with its defaults and aliases resolved."""
    from deepspeed.runtime.config import DeepSpeedConfig

    config = {key: value for key, value in config.items() if value != "auto" and key != "train_batch_size"}
    parsed = DeepSpeedConfig(config)
    zero = parsed.zero_config.model_dump(
        exclude={"gather_16bit_weights_on_model_save", "cpu_offload", "cpu_offload_param"}
    )
    for name in ("offload_optimizer", "offload_param"):
        zero[name] = zero[name] if zero[name] and zero[name]["device"] != "none" else None
    names = "train_micro_batch_size_per_gpu gradient_accumulation_steps steps_per_print optimizer_name optimizer_params"
    names += " scheduler_params wall_clock_breakdown communication_data_type float16_config bfloat16_config"
    tp = max(parsed.tensor_parallel_config.autotp_size, 1)
    return {"zero": zero, "tp": tp, **{name: getattr(parsed, name) for name in names.split()}}


ZERO = json.loads(DEEPSPEED)["zero_optimization"]
CONFIGS = {
    "plain": {},
    "stage 0": {"zero_optimization": {"stage": 0}},
    "fp32": {"bf16": {"enabled": False}},
    "fp16": {"bf16": {}, "fp16": {"enabled": True, "initial_scale_power": 12, "loss_scale": 0}},
    "tp": {"tensor_parallel": {"autotp_size": 2}, "zero_optimization": {"stage": 1, "allgather_bucket_size": 2e8}},
    "offload": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": False}}},
    "old offload": {"zero_optimization": {"stage": 2, "cpu_offload": True}},
    "offload off": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none", "pin_memory": True}}},
    "nvme": {
        "zero_optimization": ZERO
        | {"offload_optimizer": {"device": "nvme", "nvme_path": "/nvme"}, "offload_param": {"device": "cpu"}}
    },
    "aliases": {"zero_optimization": {"stage": 3, "prefetch_bucket_size": 1e6, "max_live_parameters": 1e9}},
    "optimizer": {
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-5, "betas": [0.9, 0.95], "eps": 1e-8}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
        "communication_data_type": "fp32",
        "steps_per_print": 2000,
    },
}


@pytest.mark.parametrize("changes", CONFIGS.values(), ids=CONFIGS)
def test_generating_gives_back_the_same_settings(tmp_path, changes):
    old = json.loads(DEEPSPEED) | changes | {"gradient_clipping": 0.5}
    write_files(tmp_path, (D, "", old))
    _, left = imported(A)
    result = run("generate", "job.yaml", "--out", "new")
    assert (left, result.exit_code) == ([], 0)
    assert effective(json.loads(Path("new/ds_config.json").read_text())) == effective(old)
    assert "--max_grad_norm=0.5" in result.stdout
    before, after = (yaml.safe_load(Path(file).read_text()) for file in (A, "new/accelerate.yaml"))
    for key in ("num_machines", "num_processes", "main_process_ip", "main_process_port"):
        assert after[key] == before[key]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_trl_s_configs_come_back_as_accelerate_would_build_them(stage):
    from accelerate.utils import DeepSpeedPlugin

    job, left = imported(TRL / f"zero{stage}.yaml")
    assert (left, job.cluster.procs_per_node, job.precision) == ([], 8, "bf16")
    plugin = DeepSpeedPlugin(zero_stage=stage, gradient_accumulation_steps=1)
    plugin.set_mixed_precision("bf16")
    old = plugin.deepspeed_config | {"train_micro_batch_size_per_gpu": 1}
    del old["steps_per_print"]
    run("generate", "job.yaml", "--out", "new")
    assert effective(json.loads(Path("new/ds_config.json").read_text())) == effective(old)


def test_a_mistyped_kind_of_distribution_keeps_its_stage(tmp_path):
    write_files(tmp_path, (A, "DEEPSPEED", "deepspeed"))
    assert imported(A)[0].parallel.zero_stage == 3


def test_plain_data_parallelism_is_stage_0():
    assert imported(TRL / "multi_gpu.yaml")[0].parallel.zero_stage == 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("accelerate_configs/*")), ids=lambda path: path.name)
def test_our_own_files_need_no_deepspeed_section(path):
    job, left = imported(path)
    assert (job.deepspeed, left, job.parallel.tp) == ({}, [], 2 if "tp" in path.name else 1)


def test_a_batch_script_is_carried_over(tmp_path):
    more = "export HF_HOME=$SCRATCH/hf\nsource .venv/bin/activate\nGPUS=4"
    srun = "srun --container-image=x.sqsh -K "
    write_files(tmp_path, (S, "GPUS=4", more), (S, "--bf16", "--bf16 --run_name 1.10 --tags a b"), (S, "srun ", srun))
    job, left = imported(S)
    assert (job.name, job.script, job.cluster.nodes, job.cluster.procs_per_node, left) == ("tune", "train.py", 2, 4, [])
    assert (job.batch.micro, job.batch.global_, job.cluster.master_addr) == (2, 64, None)
    assert job.train == {"run_name": "1.10", "tags": ["a", "b"], "learning_rate": 2e-5, "max_grad_norm": 1.0}
    assert job.env == {"NCCL_SOCKET_IFNAME": "^docker,lo"}
    assert job.slurm == {
        "gres": "gpu:4",
        "output": "logs/%x-%j.out",
        "setup": ["module load cuda", "export HF_HOME=$SCRATCH/hf", "source .venv/bin/activate"],
        "srun": {"container-image": "x.sqsh"},
    }


def test_trl_s_own_script_becomes_the_built_in_one(tmp_path):
    recipe = "model_name_or_path: m\ndataset_name: d\nmax_seq_length: 512\nlearning_rate: 1.0e-4\nnot_an_option: 1\n"
    write_files(tmp_path, (S, "train.py", "trl/scripts/sft.py --config recipe.yaml"), ("recipe.yaml", "", recipe))
    job, left = imported(S)
    assert (job.script, job.train["max_length"], job.train["learning_rate"]) == (None, 512, 2e-5)
    assert left == [("recipe.yaml", 5)]


def test_what_cannot_be_carried_over_is_listed_with_its_line(tmp_path):
    write_files(
        tmp_path,
        (S, "logs/", "$LOGS/"),
        (S, "GPUS=4", "GPUS=4; python prepare.py"),
        (S, "--bf16", "--bf16 --seed $RANDOM"),
        (A, "machine_rank: 0", "enable_cpu_affinity: true"),
        (D, "reduce_bucket_size", "reduce_buckets"),
    )
    assert imported(S)[1] == [(A, 9), (D, 10), (S, 6), (S, 9), (S, 16)]
    assert "# ds.json:10: zero_optimization.reduce_buckets was not carried over" in Path("job.yaml").read_text()


def test_secrets_reach_neither_the_job_nor_the_screen(tmp_path):
    exports = "export WANDB_API_KEY=0123abcd\nexport URL=https://me:0123abcd@host/x\nlogin --token 0123abcd\nGPUS=4"
    write_files(tmp_path, (S, "GPUS=4", exports), (S, "--bf16", "--bf16 --hub_token 0123abcd"))
    result = run("init", "--from", S)
    assert result.output.count("not-imported") == 4
    assert "0123abcd" not in result.output + Path("job.yaml").read_text()


def test_loose_json_and_quoted_numbers_are_read_as_meant(tmp_path):
    Path(D).write_text('{"zero_optimization": {"stage": "2", /* c */ "reduce_bucket_size": "2e8",},}', "utf-8-sig")
    job, _ = imported(D)
    assert (job.parallel.zero_stage, job.deepspeed["zero_optimization"]["reduce_bucket_size"]) == (2, 2 * 10**8)


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        (["--from", A, D, S], "job.yaml"),
        (["new.yaml", "--from", D, A], "new.yaml"),
        ([f"--from={D}", "--from", A, "--out", "new.yaml"], "new.yaml"),
    ],
)
def test_the_command_takes_several_files(tmp_path, arguments, written):
    write_files(tmp_path)
    assert run("init", *arguments).exit_code == 0
    assert load_job(written).batch.global_ == 64


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--from", "absent.json"], "file-unreadable"),
        (["--from", D, "other.json"], "more than one run"),
        ([A, "--force", "--from", A], "file-exists"),
        (["other.json", "--from", A], "file-exists"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, arguments, complaint):
    write_files(tmp_path, ("other.json", "", DEEPSPEED))
    before = {path: path.read_text() for path in Path().iterdir()}
    result = run("init", *arguments)
    assert result.exit_code == 2 and complaint in result.output
    assert {path: path.read_text() for path in Path().iterdir()} == before
