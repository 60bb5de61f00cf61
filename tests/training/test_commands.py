"""Training through the commands that people type, in fresh processes."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.data import write_rows
from tests.support.hosts import MNLAUNCH, Network, Process
from tests.support.interruptions import stop_after
from tests.support.workload import Workload

ROOT = Path(__file__).parents[2]
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}


def run_on_two_hosts(job, *flags, cwd=None):
    with Network(2) as network:
        command = [*MNLAUNCH, "run", job, "--main_process_ip=node-0", *flags]
        results = network.everywhere(lambda rank: [*command, f"--node-rank={rank}"], OFFLINE, cwd, timeout=900)
        assert [result.returncode for result in results] == [0, 0], [result.output for result in results]
        assert not any(host.pids() for host in network.hosts)
    return results


@pytest.mark.slow
def test_tp2_dp2_zero3_matches_one_process(workload, tmp_path):
    job = workload.job(tmp_path, cluster={"nodes": 2, "procs_per_node": 2}, parallel={"tp": 2})
    first, second = run_on_two_hosts(job)

    workload.assert_matches(tmp_path / "out")
    assert (first.output.count("  grad "), second.output.count("  grad ")) == (6, 0)
    assert len(list((tmp_path / "out/mnlaunch/logs").glob("rank-?.log"))) == 4


@pytest.mark.slow
def test_a_script_with_a_tp_group_across_hosts(workload, tmp_path):
    script = str(Path(__file__).parent / "scripts/trl_sft.py")
    job = workload.job(tmp_path, cluster={"nodes": 2, "procs_per_node": 1}, parallel={"tp": 2}, script=script)
    first, _ = run_on_two_hosts(job)
    assert "tp-spans-nodes" in first.output
    workload.assert_matches(tmp_path / "out")


@pytest.mark.slow
def test_resumes_on_half_the_ranks_and_back(pool, workload, tmp_path):
    out, train = tmp_path / "out", {"save_steps": 2}
    tp2_dp2 = workload.data_of_job(tmp_path, parallel={"tp": 2}, train=train)
    pool.run(tp2_dp2, stop_after, step=2)

    dp2 = workload.job(tmp_path, cluster={"nodes": 2, "procs_per_node": 1}, train=train)
    first, _ = run_on_two_hosts(dp2, "--resume")
    assert "from tp 2 x dp 2" in first.output
    workload.assert_matches(out)

    shutil.rmtree(out / "checkpoint-6")
    (out / "model.safetensors").unlink()
    pool.run(tp2_dp2)
    assert "checkpoint-4 from tp 1 x dp 2" in pool.log
    workload.assert_matches(out)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "steps"), [("deepspeed_zero3", 3), ("deepspeed_zero3_tp", 6)])
@pytest.mark.sample(1)
def test_plain_accelerate_launch(tmp_path, config, steps):
    from transformers import AutoModelForCausalLM

    from mnlaunch.verify.parity import read_metrics

    work, out = Workload(tmp_path, rows=4), tmp_path / "out"
    with Network(2) as network:

        def command(rank):
            return f"""{Path(sys.executable).with_name("accelerate")} launch
                --config_file=accelerate_configs/{config}.yaml --num_machines 2 --machine_rank {rank} --num_processes 4
                --main_process_ip {network[0].address} --main_process_port 9686 sft/sft.py
                --model_name_or_path={work.model} --dataset_name={work.data} --per_device_train_batch_size=1
                --output_dir={out} --bf16 --save_total_limit=5 --warmup_steps=500 --save_steps=1000
                --max_seq_length=2048 --neftune_noise_alpha=5""".split()

        results = network.everywhere(command, OFFLINE, ROOT)
    assert [result.returncode for result in results] == [0, 0], [result.output for result in results]
    assert read_metrics(out)[-1]["step"] == steps
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert str(model.dtype) == "torch.bfloat16"


@pytest.mark.slow
def test_the_demo_from_a_wheel_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "mnlaunch", source / "mnlaunch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", f"--target={site}", source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, timeout=300)
    files = [{path.relative_to(top) for path in (top / "mnlaunch").rglob("*")} for top in (source, site)]
    assert files[0] <= files[1], "a file is missing from the wheel"

    result = Process([site / "bin/mnlaunch", "demo"], {"PYTHONPATH": str(site)}, tmp_path).wait()
    assert result.returncode == 0, result.output
    losses = [float(loss) for loss in re.findall(r"\bloss[ =]([\d.]+)", result.stdout)]
    assert losses[-1] < losses[0] / 2


def train_and_time_the_guard(argv):
    """The seconds of a step, and of the guard's work for one, without the wait for slower ranks."""
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    step = 1 / trainer.train().metrics["train_steps_per_second"]
    trainer.save_model()
    batches = [next(iter(trainer.get_train_dataloader()))]
    trainer.mesh.barrier()
    began = time.monotonic()
    for number in range(50):
        trainer.guard.check_batches(batches, number)
        trainer.guard.check_step(number, 1.0, thorough=False)
    return step, (time.monotonic() - began) / 50


def downloaded(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(
        name, allow_patterns=["*.json", "model.safetensors", "*.txt", "*.model"], ignore_patterns="*/*"
    )


@pytest.mark.slow
@pytest.mark.sweep
def test_smollm2_learns_the_example_and_generates(tmp_path):
    from transformers import pipeline

    from mnlaunch.verify.parity import read_metrics

    downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    out = tmp_path / "out"
    run_on_two_hosts("sft/smollm2-135m.yaml", f"--set=train.output_dir={out}", cwd=ROOT)

    lines = read_metrics(out)
    chat = [{"role": "user", "content": "What is the capital of Russia?"}]
    answer = pipeline("text-generation", out)(chat, max_new_tokens=16, do_sample=False)[0]["generated_text"][-1]
    print(lines[0]["initial_eval_loss"], "->", lines[-1]["eval_loss"], answer)
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] / 2
    assert "Moscow" in answer["content"]


@pytest.mark.slow
@pytest.mark.sweep
def test_smollm2_goes_through_sft_then_dpo_then_export(tmp_path):
    from transformers import AutoModelForCausalLM

    from mnlaunch.verify.parity import read_metrics, read_weights

    downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    sft, dpo, exported = (tmp_path / name for name in ("sft", "dpo", "exported"))
    short = ["train.max_steps=2", "train.eval_strategy=no", "train.eval_on_start=false", f"train.output_dir={sft}"]
    run_on_two_hosts("sft/smollm2-135m.yaml", *(f"--set={setting}" for setting in short), cwd=ROOT)
    stage = [f"--set=train.model_name_or_path={sft}", f"--set=train.output_dir={dpo}"]
    run_on_two_hosts("sft/smollm2-135m-dpo.yaml", *stage, cwd=ROOT)
    export = [*MNLAUNCH, "export", "sft/smollm2-135m-dpo.yaml", *stage, f"--out={exported}"]
    subprocess.run(export, cwd=ROOT, check=True, timeout=300)

    margins = [line["rewards/margins"] for line in read_metrics(dpo)]
    print("SFT's loss", [line["loss"] for line in read_metrics(sft)], "DPO's margins", margins)
    assert margins[0] == 0 < margins[1] < margins[2]
    name = "model.layers.0.mlp.up_proj.weight"
    weight = AutoModelForCausalLM.from_pretrained(exported).get_parameter(name)
    assert weight.equal(read_weights(dpo)[name]) and not weight.equal(read_weights(sft)[name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "no_dropout"),
    [
        ("openai-community/gpt2", {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
        ("google-t5/t5-small", {"dropout_rate": 0.0}),
    ],
    ids=["gpt2", "t5-small"],
)
@pytest.mark.sample(1)
def test_a_real_model_matches_one_process(pool, workload, tmp_path, name, no_dropout):
    train = {"model_name_or_path": downloaded(name), "dataset_name": str(ROOT / "sft/data/completion")}
    train |= {"model_init_kwargs": no_dropout, "max_steps": 2, "warmup_steps": 0, "learning_rate": 3e-4}
    train |= {"save_strategy": "no"}
    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, batch={"micro": 4}, train=train)
    step, guard = pool.run(job, train_and_time_the_guard)[0]

    print(workload.differences(tmp_path / "out", **train), f"a step {step:.2f} s, the guard {guard * 1e3:.1f} ms")
    workload.assert_matches(tmp_path / "out", **train)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_row_of_8192_tokens_at_cp_4_matches_one_process(workload, tmp_path):
    """SmolLM2's 9 heads do not divide by 4, so the ranks divide the queries. The text is the manual's."""
    from mnlaunch.verify.parity import Differences, read_metrics, train_stock

    text = "\n".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))[:60_000]
    write_rows(tmp_path / "rows/train.jsonl", [{"text": text}])
    train = {"model_name_or_path": downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), "max_length": 8192}
    train |= {"dataset_name": str(tmp_path / "rows"), "max_steps": 1, "warmup_steps": 0, "learning_rate": 3e-4}
    train |= {"save_strategy": "no", "model_init_kwargs": {"dtype": "float32"}}
    cluster = {"nodes": 2, "procs_per_node": 2}
    job = workload.job(tmp_path, cluster=cluster, parallel={"cp": 4}, batch={"global": 1, "micro": 1}, train=train)
    first, _ = run_on_two_hosts(job)
    train_stock(workload.train | train, 1, tmp_path / "stock")

    differences = Differences.between(tmp_path / "out", tmp_path / "stock")
    print(differences, read_metrics(tmp_path / "out"))
    assert "tp 1 x cp 4 x dp 1" in first.output
    assert read_metrics(tmp_path / "out")[0]["num_tokens"] == 8192
    assert not differences.beyond_limits(), differences
