"""What a run leaves in output_dir is whole, is its own, and resumes. What it finds there is not lost."""

import json
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import MODEL_RECORD, checkpoints_in, manifest_of
from mnlaunch.findings import Failure
from mnlaunch.supervision.lease import Lease
from tests.support.interruptions import stop_after

ENGINES = ["deepspeed", "fsdp2"]


def kept(out, name):
    return [path.read_bytes() for path in out.glob(f"mnlaunch/replaced-*/{name}")]


def on_machines(argv, machines, step):
    """Each node's output_dir is on the machine that `machines` names for it."""
    machine = machines[int(os.environ["GROUP_RANK"])]
    stop_after([f"{flag}-{machine}" if flag.startswith("--output_dir") else flag for flag in argv], step)


def test_shards_of_two_runs_never_load_as_one_checkpoint(pool, workload, tmp_path):
    job = workload.data_of_job(tmp_path, train={"save_steps": 1})
    pool.run(job, on_machines, machines="AB", step=1)
    shutil.rmtree(tmp_path / "out-A")  # as after --overwrite
    pool.run(job, on_machines, machines="AC", step=1)
    with pytest.raises(Failure, match="checkpoint-1 were not saved together"):
        pool.run(job, on_machines, machines="AB", step=2)


def launched_plainly(argv, **config):
    from mnlaunch.training import sft
    from mnlaunch.training.checkpoint import earlier_results
    from mnlaunch.training.process import this_rank

    this_rank.job_config = this_rank.job_config.model_copy(update=config)
    with mock.patch.object(earlier_results, "_trained_in", set()):  # as in a new process
        trainer = sft.prepare(argv)
        trainer.train(trainer.args.resume_from_checkpoint)
        trainer.save_model()


def test_a_plain_launch_loses_neither_a_finished_run_nor_the_users_files(pool, workload, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "README.md").write_text("my notes")
    (out / "config.json").write_text("my config")
    pool.run(workload.data_of_job(tmp_path, train={"max_steps": 2}))
    assert (out / "README.md").read_text() == "my notes" and kept(out, "config.json") == [b"my config"]
    assert manifest_of(out, MODEL_RECORD).inputs == manifest_of(out / "checkpoint-2").inputs
    assert "rope_theta" in json.loads((out / "config.json").read_text())  # which transformers 4 reads
    finished = {name: (out / name).read_bytes() for name in ("model.safetensors", "metrics.jsonl")}

    other = workload.data_of_job(tmp_path, train={"max_steps": 3, "learning_rate": 0.5})
    with pytest.raises(Failure, match=r"(?s)output-taken.*learning_rate was"):  # from the files of `generate`
        pool.run(other, launched_plainly, resumes_changed_job=False)

    pool.run(workload.data_of_job(tmp_path, train={"max_steps": 1}), launched_plainly, world_size=None)
    assert list(checkpoints_in(out)) == [1] and kept(out, "checkpoint-2/mnlaunch.json")
    assert all(kept(out, name) == [content] for name, content in finished.items())


def files_that_a_push_uploads(trainer):
    from huggingface_hub import HfApi, hf_api

    trainer.hub_model_id = "someone/model"
    with (
        mock.patch.object(hf_api, "is_xet_available", lambda: False),
        mock.patch.object(HfApi, "_validate_yaml"),
        mock.patch.object(HfApi, "create_commit") as commit,
    ):
        trainer.push_to_hub()
    return {operation.path_in_repo for operation in commit.call_args.kwargs["operations"]}


def one_process(workload, out, *flags):
    inputs = [f"--model_name_or_path={workload.model}", f"--dataset_name={workload.data}"]
    return [*inputs, f"--output_dir={out}", "--use_cpu=true", "--bf16=false", *flags]


@pytest.mark.slow
def test_one_process_keeps_them_too_and_publishes_none(workload, tmp_path):
    from mnlaunch.training import sft

    out = tmp_path / "out"
    (out / "checkpoint-1").mkdir(parents=True)
    for name in ("README.md", "model.safetensors", "checkpoint-1/optimizer.pt"):
        (out / name).write_text("earlier")
    trainer = sft.prepare(one_process(workload, out, "--max_steps=1"))
    trainer.train()
    trainer.save_model()
    assert kept(out, "model.safetensors") == kept(out, "checkpoint-1/optimizer.pt") == [b"earlier"]
    assert (out / "README.md").read_text() == "earlier" and results.final_model(out)

    uploaded = files_that_a_push_uploads(trainer)
    assert "model.safetensors" in uploaded and not [path for path in uploaded if path.startswith("mnlaunch/")]


@pytest.mark.slow
def test_neither_metrics_nor_a_push_in_training_replace_a_users_file(workload, tmp_path):
    from huggingface_hub import HfApi

    from mnlaunch.training import sft

    out = tmp_path / "out"
    out.mkdir()
    for name in ("config.json", "metrics.jsonl"):
        (out / name).write_text("mine")
    trainer = sft.prepare(one_process(workload, out, "--max_steps=2", "--save_steps=1"))
    trainer.args.push_to_hub = True
    with mock.patch.object(HfApi, "create_repo"), mock.patch.object(HfApi, "upload_folder") as upload:
        trainer.init_hf_repo()
        trainer.train()
    trainer.args.push_to_hub = False
    trainer.save_model()

    assert upload.call_count == 2
    assert kept(out, "config.json") == kept(out, "metrics.jsonl") == [b"mine"]
    assert not kept(out, "model.safetensors")  # the pushed ones were this run's


def test_a_plain_launch_stays_out_of_a_folder_that_another_run_is_writing_to(pool, workload, tmp_path):
    out = tmp_path / "out"
    (out / "checkpoint-9").mkdir(parents=True)
    other_run = Lease(out / "mnlaunch", node=1)
    assert other_run.take()
    try:
        with pytest.raises(Failure, match="output-in-use"):
            pool.run(workload.data_of_job(tmp_path), launched_plainly, world_size=None)
    finally:
        other_run.release()
    assert list(checkpoints_in(out)) == [9] and not list(out.glob("mnlaunch/*"))


class StoppedError(Exception):
    pass


def stop_as_on_a_signal(argv, step):
    from transformers import TrainerCallback

    from mnlaunch.training import sft

    class Supervision(TrainerCallback):
        """What the agent's callback does once the ranks have agreed on a step."""

        must_save = False

        def move_to_end(self, handler):
            pass

        def on_step_end(self, args, state, control, **_):
            self.must_save = state.global_step >= step
            control.should_save |= self.must_save

        def on_save(self, args, state, control, **_):
            if self.must_save:
                raise StoppedError

    trainer = sft.prepare(argv)
    trainer._supervision = Supervision()
    trainer.add_callback(trainer._supervision)
    with pytest.raises(StoppedError):
        trainer.train()


NEVER_BEST = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}
NEVER_BEST |= {"eval_strategy": "steps", "eval_steps": 1}


@pytest.mark.parametrize(
    ("engine", "train"),
    [("fsdp2", NEVER_BEST), ("deepspeed", {"save_only_model": True, "save_steps": 2, "save_total_limit": 1})],
    ids=["best", "only-model"],
)
@pytest.mark.sample(1)
def test_a_stop_leaves_a_checkpoint_that_resumes(pool, workload, tmp_path, engine, train):
    job = workload.data_of_job(tmp_path, parallel={"engine": engine}, train=train)
    pool.run(job, stop_as_on_a_signal, step=3)
    pool.run(job)
    assert "checkpoint-3, at step 3 of 6" in pool.log
    workload.assert_matches(tmp_path / "out", **{key: train[key] for key in train if key.startswith("eval")})


def train_with_long_steps(argv, minutes):
    """A step takes this long by rank 1's clock, and a little less by the others'. Returns the steps that were saved."""
    from transformers import TrainerCallback

    from mnlaunch.training import sft
    from mnlaunch.training.checkpoint import timer

    trainer, saved = sft.prepare(argv), []

    class Note(TrainerCallback):
        def on_save(self, args, state, control, **_):
            saved.append(state.global_step)

    trainer.add_callback(Note)
    seconds = 60 * minutes * (1 if trainer.mesh.rank == 1 else 0.7)
    with mock.patch.object(timer, "time", mock.Mock(monotonic=lambda: trainer.state.global_step * seconds)):
        trainer.train()
    return saved


@pytest.mark.parametrize(
    ("train", "saved", "left"),
    [
        ({"save_strategy": "no"}, [], {}),
        ({"save_steps": 3, "save_only_model": True, "save_total_limit": 1}, [2, 3, 4, 5], {4: True, 5: False}),
        ({}, [2, 4, 5], {5: True}),
    ],
    ids=["off", "only-model", "default"],
)
@pytest.mark.sample(1)
def test_no_half_hour_of_training_is_unsaved(pool, workload, tmp_path, train, saved, left):
    job = workload.data_of_job(tmp_path, train=train | {"max_steps": 5})
    assert pool.run(job, train_with_long_steps, minutes=8) == [saved] * 4
    assert {step: manifest_of(path).resumable for step, path in checkpoints_in(tmp_path / "out").items()} == left


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "saved", "left"),
    [([], [3, 6, 7], [7]), (["--save_steps=4", "--save_total_limit=2"], [3, 4, 7], [7, 4])],
    ids=["default", "with a limit"],
)
def test_nor_is_it_in_one_process(workload, tmp_path, flags, saved, left):
    assert train_with_long_steps(one_process(workload, tmp_path, "--max_steps=7", *flags), minutes=8) == saved
    assert list(checkpoints_in(tmp_path)) == left


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("engine", ENGINES)
def test_no_code_from_a_checkpoint_is_run(pool, workload, tmp_path, engine):
    import torch

    checkpoint, trace = tmp_path / "out/checkpoint-1", tmp_path / "code-ran"
    job = workload.data_of_job(tmp_path, parallel={"engine": engine}, train={"save_steps": 1})
    pool.run(job, stop_after, step=1)
    for path in checkpoint.glob("global_step1/*.pt"):
        torch.save({"state": MakesFolder(trace)}, path)
    for path in checkpoint.glob("fsdp2/.metadata"):
        path.write_bytes(pickle.dumps(MakesFolder(trace)))
    manifest = json.loads((checkpoint / "mnlaunch.json").read_text())
    (checkpoint / "mnlaunch.json").write_text(json.dumps(manifest | {"files": {}}))

    for layout in ({}, {"tp": 2})[: 2 if engine == "deepspeed" else 1]:  # FSDP2 reads both alike
        messages = pool.run(job | {"parallel": {"engine": engine, **layout}}, refusal_of_a_resume)
        assert all("mkdir, and loading that could run code" in message for message in messages)
        assert not trace.exists()


def refusal_of_a_resume(argv):
    """Each rank names its own file."""
    from mnlaunch.training import sft

    with pytest.raises(Failure) as failure:
        sft.prepare(argv).train()
    assert Path(failure.value.findings[0].file).exists()
    return failure.value.findings[0].message
