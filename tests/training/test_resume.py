"""Checkpoints appear whole or not at all, and resume on any layout with the result of an uninterrupted run."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from mnlaunch.findings import Failure
from tests.support.interruptions import stop_after
from tests.support.workload import Workload

# Two epochs of 6 steps, so that a resume has to find both the epoch and the place in it.
LONG = {"max_steps": 9}
SAVING = {**LONG, "save_steps": 2}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def layout(tp, stage):
    return {"tp": tp, "zero_stage": stage}


@pytest.mark.parametrize(
    "layouts",
    [
        [(2, 3), (2, 3), (2, 3)],
        [(2, 3), (1, 3), (2, 3)],
        [(1, 3), (4, 1), (1, 2)],
        [(2, 1), (2, 1), (4, 3)],
        [(2, 0), (1, 0), (2, 3)],
        [(2, 2), (2, 0), (2, 0)],
    ],
    ids=lambda layouts: "-".join(f"tp{tp}z{stage}" for tp, stage in layouts),
)
@pytest.mark.slow
@pytest.mark.sample(3)
def test_resumes_across_layouts(pool, workload, tmp_path, layouts):
    first, second, last = (workload.data_of_job(tmp_path, parallel=layout(*each), train=SAVING) for each in layouts)
    pool.run(first, stop_after, step=4)
    pool.run(second, stop_after, step=8)
    assert "checkpoint-4, at step 4 of 9" in pool.log
    pool.run(last)

    assert "checkpoint-8, at step 8 of 9" in pool.log
    assert ("Resharding" in pool.log) == (layouts[1] != layouts[2])
    workload.assert_matches(tmp_path / "out", **LONG)
    assert not (tmp_path / "out" / ".partial").exists()


@pytest.mark.slow
def test_lora_on_fused_projections_resumes(pool, tmp_path):
    from transformers import GPT2Config

    config = GPT2Config(n_embd=24, n_head=3, n_layer=2, vocab_size=101, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    lora = {"use_peft": True, "lora_dropout": 0.0, "lora_target_modules": ["all-linear"], "save_steps": 2}
    work = Workload(tmp_path, config, **lora)
    pool.run(work.data_of_job(tmp_path, parallel=layout(2, 3)), stop_after, step=2)
    pool.run(work.data_of_job(tmp_path, parallel=layout(2, 3)), stop_after, step=4)
    pool.run(work.data_of_job(tmp_path, parallel=layout(2, 2)))
    work.assert_matches(tmp_path / "out")


@pytest.mark.slow
def test_dropout_resumes_with_the_same_masks(pool, tmp_path):
    from mnlaunch.verify import tiny
    from mnlaunch.verify.parity import Differences

    work = Workload(tmp_path, tiny.llama(attention_dropout=0.3), neftune_noise_alpha=5, save_steps=3)
    whole, resumed = (work.data_of_job(tmp_path / name, parallel={"tp": 2}) for name in ("whole", "resumed"))
    pool.run(whole)
    pool.run(resumed, stop_after, step=3)
    pool.run(resumed)
    assert not Differences.between(tmp_path / "resumed/out", tmp_path / "whole/out").beyond_limits()


def test_rotation_the_last_step_and_another_batch(pool, workload, tmp_path):
    out, train = tmp_path / "out", {"max_steps": 5, "save_steps": 1, "save_total_limit": 2}
    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, train=train)
    pool.run(job, stop_after, step=5)
    assert checkpoints(out) == ["checkpoint-4", "checkpoint-5"]
    assert json.loads((out / "checkpoint-5/mnlaunch.json").read_text())["format"] == 1

    with pytest.raises(Failure, match=r"set batch\.global to 8"):
        pool.run(workload.data_of_job(tmp_path, parallel={"tp": 2}, train=train, batch={"global": 16}))
    fewer = Workload(tmp_path / "fewer", rows=44)
    with pytest.raises(Failure, match=r"(?s)other inputs:.*fewer/data/train\.jsonl has changed"):
        pool.run(job | {"train": job["train"] | {"dataset_name": str(fewer.data)}})
    pool.run(job)  # died before the final model: no step may be added
    workload.assert_matches(out, max_steps=5)


@pytest.mark.slow
def test_best_model_is_kept_and_loaded(pool, workload, tmp_path):
    from mnlaunch.verify.parity import read_metrics, read_weights

    out = tmp_path / "out"
    train = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 2, "eval_on_start": True}
    train |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # the first
    pool.run(workload.data_of_job(tmp_path, parallel={"tp": 2}, train=train))

    assert checkpoints(out) == ["checkpoint-2", "checkpoint-6"]
    best = read_weights(out / "checkpoint-2")
    assert all(tensor.equal(best[name]) for name, tensor in read_weights(out).items())
    assert json.loads((out / "mnlaunch-model.json").read_text())["step"] == 2  # which the exported card states
    lines = read_metrics(out)
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert lines[0]["initial_eval_loss"] > lines[5]["eval_loss"]


BEFORE = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "warmup_steps": 0}
AFTER = {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 4, "weight_decay": 0.9}
AFTER |= {"adam_beta1": 0.6, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "max_grad_norm": 1.5, "max_steps": 7}


@pytest.fixture(scope="module")
def switching_reference(workload, tmp_path_factory):
    """One stock process with the options of AFTER, whose first three steps are taken with those of BEFORE."""
    import transformers

    from mnlaunch.verify.parity import train_stock

    class Switch(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, optimizer, **_):
            early = state.global_step < 3
            now = {"adam_beta1": 0.9, "adam_beta2": 0.999, **workload.train, **BEFORE} if early else AFTER
            args.max_grad_norm = now["max_grad_norm"]
            optimizer.param_groups[0]["weight_decay"] = now["weight_decay"]
            for group in optimizer.param_groups:
                group |= {"betas": (now["adam_beta1"], now["adam_beta2"]), "eps": now["adam_epsilon"]}
                group["lr"] = now["learning_rate"] if early else group["lr"]

    output = tmp_path_factory.mktemp("switching")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.trainer.DEFAULT_CALLBACKS", [transformers.DefaultFlowCallback, Switch])
        train_stock(workload.train | AFTER, 8, output)
    return output


@pytest.mark.parametrize(("first", "then"), [((2, 1), [(2, 1), (1, 3)]), ((2, 3), [(2, 3)])], ids=["zero1", "zero3"])
@pytest.mark.slow
def test_changed_options_take_effect_and_are_recorded(pool, workload, switching_reference, tmp_path, first, then):
    from mnlaunch.verify.parity import Differences, read_metrics

    pool.run(
        workload.data_of_job(tmp_path, parallel=layout(*first), train=BEFORE | {"save_steps": 3}), stop_after, step=3
    )
    for index, each in enumerate(then):
        out = shutil.copytree(tmp_path / "out", tmp_path / f"{index}/out")
        pool.run(workload.data_of_job(out.parent, parallel=layout(*each), train=AFTER | {"save_steps": 5}))

        differences = Differences.between(out, switching_reference)
        assert not differences.beyond_limits(), differences
        rates = [[line["learning_rate"] for line in read_metrics(run)[3:]] for run in (out, switching_reference)]
        assert rates[0] == pytest.approx(rates[1])
        assert checkpoints(out) == ["checkpoint-3", "checkpoint-5", "checkpoint-7"]
        changes = json.loads((out / "checkpoint-7/mnlaunch.json").read_text())["changes"]
        assert {change["option"]: change["now"] for change in changes} == AFTER
        assert {change["from_step"] for change in changes} == {4}


@pytest.mark.slow
def test_what_cannot_take_effect_is_refused_and_a_finished_model_is_kept(pool, tmp_path):
    from mnlaunch.verify import tiny

    work, out = Workload(tmp_path, max_steps=2, save_steps=1), tmp_path / "out"
    pool.run(work.data_of_job(tmp_path))
    finished = (out / "model.safetensors").read_bytes()
    for change, words in [
        ({"seed": 7, "optim": "sgd"}, r"optim was adamw.*\s+seed was 42, and is 7"),
        ({"max_steps": 1}, "ends at step 1"),
        ({"resume_from_checkpoint": str(out / "checkpoint-1")}, "holds checkpoint-2, which did not start from it"),
    ]:
        with pytest.raises(Failure, match=words):
            pool.run(work.data_of_job(tmp_path, train=change))
    other = tmp_path / "other"
    tiny.write_model(tiny.llama(initializer_range=0.1), other)
    with pytest.raises(Failure, match=r"other/model\.safetensors has changed"):
        pool.run(work.data_of_job(tmp_path, train={"model_name_or_path": str(other)}))
    assert (out / "model.safetensors").read_bytes() == finished

    moved = work.model.rename(tmp_path / "moved")
    pool.run(work.data_of_job(tmp_path, train={"model_name_or_path": str(moved), "max_steps": 3, "max_length": 9}))
    (kept,) = out.glob("mnlaunch/replaced-*/model.safetensors")
    assert kept.read_bytes() == finished != (out / "model.safetensors").read_bytes()


def with_umask(argv, mask):
    from tests.support.pool_rank import train

    before = os.umask(mask)
    try:
        train(argv)
    finally:
        os.umask(before)


@pytest.mark.slow
def test_damaged_checkpoints_are_named_and_passed_over(pool, workload, tmp_path):
    out = tmp_path / "out"
    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, train={"save_steps": 1})
    pool.run(job, stop_after, step=3)
    zeroed, cut = (next(out.glob(f"checkpoint-{step}/*/*rank_1_mp_rank_01_optim_states.pt")) for step in (3, 2))
    with zeroed.open("r+b") as file:
        file.seek(40_000)
        file.write(bytes(4096))
    os.truncate(cut, 50_000)
    manifest = out / "checkpoint-1/mnlaunch.json"
    intact = manifest.read_bytes()
    manifest.write_bytes(intact[:100])
    with pytest.raises(Failure, match=r"(?s)No checkpoint is intact.*checkpoint-1/mnlaunch\.json cannot be read"):
        pool.run(job)

    manifest.write_bytes(intact)
    pool.run(job, with_umask, mask=0o027)
    assert f"{zeroed} does not match its checksum" in pool.log and f"{cut} has 50,000 bytes" in pool.log
    assert "checkpoint-1, at step 1" in pool.log
    workload.assert_matches(out)
    saved = [*(out / "checkpoint-6").rglob("*.*"), out / "model.safetensors"]
    assert {path.stat().st_mode & 0o666 for path in saved} == {0o640}


@pytest.mark.slow
def test_a_stream_resumes_after_its_first_pass(pool, tmp_path):
    work = Workload(tmp_path, rows=24, max_steps=8, save_steps=1, dataset_streaming=True)  # 3 steps a pass
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}), stop_after, step=4)
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 2}), stop_after, step=6)  # the very end of a pass
    pool.run(work.data_of_job(tmp_path, parallel={"tp": 1}))
    work.assert_matches(tmp_path / "out")


def on_own_storage(argv, step):
    from tests.support.pool_rank import train

    argv = [f"{flag}-{os.environ['GROUP_RANK']}" if flag.startswith("--output_dir") else flag for flag in argv]
    return stop_after(argv, step) if step else train(argv)


@pytest.mark.parametrize(
    ("engine", "tp", "stage"),
    [
        ("deepspeed", 2, 3),
        ("deepspeed", 2, 1),
        ("deepspeed", 4, 2),
        pytest.param("fsdp2", 2, 3, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.slow
def test_storage_that_is_not_shared(pool, workload, tmp_path, engine, tp, stage):
    background = {"MNLAUNCH_SAVES": "background"}  # for the run that is not stopped by a callback
    parallel = layout(tp, stage) | {"engine": engine}
    job = workload.data_of_job(tmp_path, parallel=parallel, train={"save_steps": 2}, env=background)
    pool.run(job, on_own_storage, step=4)
    shutil.rmtree(tmp_path / "out-1/checkpoint-4")  # as if node 1 had died just before it got its name
    with pytest.raises(Failure, match="storage that all nodes share"):
        pool.run(job | {"parallel": {"engine": engine}}, on_own_storage, step=None)
    pool.run(job, on_own_storage, step=None)

    assert "checkpoint-2, at step 2" in pool.log
    assert checkpoints(tmp_path / "out-0") == checkpoints(tmp_path / "out-1") == [f"checkpoint-{n}" for n in (2, 4, 6)]
    workload.assert_matches(tmp_path / "out-0")
    workload.assert_matches(tmp_path / "out-1")

    shutil.rmtree(tmp_path / "out-1")  # a replaced node must not make the run start again unnoticed
    with pytest.raises(Failure, match="the storage of ranks 2, 3 lacks"):
        pool.run(job, on_own_storage, step=None)


def die_while_saving(argv):
    from mnlaunch.training import sft

    trainer = sft.prepare(argv)
    save = trainer._save_rng_state

    def save_or_die(folder):
        if trainer.state.global_step == 4 and trainer.mesh.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        save(folder)

    trainer._save_rng_state = save_or_die
    trainer.train()


@pytest.mark.slow
def test_a_kill_during_a_save_keeps_the_last_checkpoint(pool, workload, tmp_path):
    out = tmp_path / "out"
    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, train={"save_steps": 2, "save_total_limit": 1})
    with pytest.raises(pytest.fail.Exception, match="a rank died"):
        pool.run(job, die_while_saving)
    assert checkpoints(out) == ["checkpoint-2"]
    assert list(out.glob(".partial/*/rank-0/model.safetensors"))

    pool.run(job)
    workload.assert_matches(out)
    assert checkpoints(out) == ["checkpoint-6"]


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(workload, tmp_path):
    from tests.support.hosts import MNLAUNCH, Process, require_namespaces

    require_namespaces()
    out = tmp_path / "out"
    out.mkdir()
    job = workload.job(tmp_path, train={"save_steps": 2, "save_total_limit": 1})
    # Room for one checkpoint of 0.5 MB, and not for two.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=850k", "tmpfs", out], check=True, timeout=30)
    try:
        result = Process([*MNLAUNCH, "run", job]).wait()
        assert result.returncode == 1
        assert "disk-full" in result.output, result.output
        assert checkpoints(out) == ["checkpoint-2"]

        subprocess.run(["mount", "-o", "remount,size=20m", out], check=True, timeout=30)
        result = Process([*MNLAUNCH, "run", job]).wait()
        assert result.returncode == 0, result.output
        workload.assert_matches(out)
    finally:
        subprocess.run(["umount", out], check=True, timeout=30)
