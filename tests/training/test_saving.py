"""Saves in the background: training goes on meanwhile, and each checkpoint still appears whole or not at all."""

import errno
import json
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
from transformers import TrainerCallback

from mnlaunch.artifacts import results
from mnlaunch.findings import Failure
from mnlaunch.training import sft
from mnlaunch.training.checkpoint import saver as saving

BACKGROUND = {"MNLAUNCH_SAVES": "background"}


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def train_on_held_storage(argv, fails=False):
    """On rank 3, the storage holds the files of step 2 until step 4 has begun, and then may fail.

    Returns the checkpoints that step 4 saw, and the bytes that this rank was expected to write.
    """
    trainer, released, seen = sft.prepare(argv), threading.Event(), []
    sync = results.sync

    def held_sync(*paths):
        if trainer.mesh.rank == 3:
            assert released.wait(200), "training waited for the save"
            if fails:
                raise OSError(errno.EIO, "Input/output error")
        sync(*paths)

    class Release(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == trainer.args.save_steps + 1:
                seen.append(checkpoints(Path(args.output_dir)))
                trainer.mesh.barrier()
                released.set()

    trainer.add_callback(Release)
    with mock.patch.object(results, "sync", held_sync):
        trainer.train()
    trainer.save_model()
    return seen[0], saving.bytes_of_rank(
        trainer.model, trainer.checkpoint_manager.store, trainer.engine.zero_stage, only_model=False
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "parallel",
    [{"zero_stage": 0}, {"tp": 2, "zero_stage": 1}, {"engine": "fsdp2", "tp": 2}, {"tp": 2, "zero_stage": 3}],
    ids=["zero0", "zero1", "fsdp2", "zero3"],
)
@pytest.mark.sample(1)
def test_training_goes_on_and_the_checkpoint_holds_its_own_step(pool, workload, tmp_path, parallel):
    out = tmp_path / "out"
    env = BACKGROUND | {"MNLAUNCH_WARNING_SECONDS": "0"}
    job = workload.data_of_job(tmp_path, parallel=parallel, train={"save_steps": 2}, env=env)
    seen, sizes = zip(*pool.run(job, train_on_held_storage), strict=True)
    assert seen == ([],) * 4
    assert checkpoints(out) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"] and not (out / ".partial").exists()
    assert pool.log.count("save-too-slow") == 1
    files = json.loads((out / "checkpoint-2/mnlaunch.json").read_text())["files"]
    written = sum(entry["size"] for name, entry in files.items() if name.endswith((".pt", ".safetensors", ".distcp")))
    assert written * 0.5 < sum(sizes) < written * 4  # of so small a model, much is the files' own overhead

    for later in ("checkpoint-4", "checkpoint-6"):
        shutil.rmtree(out / later)
    pool.run(job)
    assert "checkpoint-2, at step 2" in pool.log
    workload.assert_matches(out)


@pytest.mark.slow
def test_a_failed_write_is_a_finding_on_every_rank(pool, workload, tmp_path):
    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, train={"save_steps": 2}, env=BACKGROUND)
    with pytest.raises(Failure, match=r"save-failed   node-1\s+The save of step 2 failed: .*Input/output error"):
        pool.run(job, train_on_held_storage, fails=True)
    assert not checkpoints(tmp_path / "out")


def train_without_memory(argv):
    with mock.patch.object(saving, "free_memory", lambda: 1000 if os.environ["RANK"] == "2" else 1 << 40):
        trainer = sft.prepare(argv)
        with mock.patch.object(saving.snapshots, "Snapshot", None):
            trainer.train()


@pytest.mark.slow
def test_a_node_with_too_little_memory_makes_saves_block_and_the_run_says_so(pool, workload, tmp_path):
    job = workload.data_of_job(tmp_path, train={"save_steps": 1, "max_steps": 3}, env=BACKGROUND)
    pool.run(job, train_without_memory)
    assert pool.log.count("save-blocking   node-1") == 1 and "can spare 0.00 GB" in pool.log
    assert len(checkpoints(tmp_path / "out")) == 3


def die_in_mid_write(argv):
    """Rank 3 has written half of a file of step 4's save."""
    trainer, copy = sft.prepare(argv), shutil.copyfileobj

    def copy_or_die(source, target, length):
        if trainer.mesh.rank == 3 and trainer.checkpoint_manager.store.path(2).exists():
            target.write(source.read(os.fstat(source.fileno()).st_size // 2))
            target.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        copy(source, target, length)

    with mock.patch.object(shutil, "copyfileobj", copy_or_die):
        trainer.train()


@pytest.mark.slow
def test_a_kill_in_mid_write_keeps_the_last_checkpoint(pool, workload, tmp_path):
    out, train = tmp_path / "out", {"save_steps": 2, "save_total_limit": 1}
    job = workload.data_of_job(tmp_path, parallel={"tp": 2}, train=train, env=BACKGROUND)
    with pytest.raises(pytest.fail.Exception, match="a rank died"):
        pool.run(job, die_in_mid_write)
    assert checkpoints(out) == ["checkpoint-2"] and list(out.glob(".partial/*/rank-3/**/*.*"))

    pool.run(job)
    assert "checkpoint-2, at step 2" in pool.log
    workload.assert_matches(out)
    assert checkpoints(out) == ["checkpoint-6"]


def test_callbacks_that_may_read_the_checkpoint_are_found(monkeypatch):
    from transformers.integrations import WandbCallback

    class Upload(TrainerCallback):
        def on_save(self, *_, **__): ...

    callbacks = [TrainerCallback(), Upload(), object.__new__(WandbCallback)]
    assert saving.readers_of_checkpoints(callbacks) == ["Upload"]
    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    assert saving.readers_of_checkpoints(callbacks) == ["Upload", "WandbCallback"]


@pytest.mark.parametrize(
    ("save", "step", "background", "advice"),
    [(200, 100, False, None), (200, 101, False, "USR1@480"), (150, 10, True, None), (200, 10, True, "USR1@660")],
)
def test_a_save_that_would_not_fit_before_the_time_limit_is_a_warning(save, step, background, advice):
    warning = saving.window_warning(save, step, 300, background)
    assert (advice in warning.fix) if advice else warning is None
