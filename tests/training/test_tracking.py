"""A run that is killed and restarted stays one run in TensorBoard and in Weights & Biases, which is offline here."""

import pytest

from tests.support import runs
from tests.support.hosts import Network

pytest.importorskip("tensorboard")
pytest.importorskip("wandb")


@pytest.fixture
def two():
    with Network(2) as network:
        yield network


def test_a_restart_continues_the_run(two, workload, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from mnlaunch.verify.parity import read_metrics

    train = {"report_to": ["tensorboard", "wandb"], "max_steps": 24, "save_strategy": "steps", "save_steps": 8}
    train |= {"eval_strategy": "steps", "eval_steps": 24, "sample_prompts": ["w5"], "sample_max_new_tokens": 2}
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MNLAUNCH_SAVES": "blocking"}
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        env[name] = str(tmp_path)
    cluster = {"nodes": 2, "procs_per_node": 1, "master_addr": "node-0"}
    job = workload.job(tmp_path, cluster=cluster, train=train, env=env, supervise={"max_restarts": 1})

    nodes = runs.start(two, job)
    metrics = tmp_path / "out/metrics.jsonl"
    runs.await_condition(lambda: metrics.exists() and metrics.read_text().count("\n") >= 10, nodes)
    runs.rank_process(two[1], 1).kill()
    results = [node.wait(180) for node in nodes]

    assert [result.returncode for result in results] == [0, 0], results[0].output
    assert "Restart " in results[0].output
    (board,) = (tmp_path / "out/runs").iterdir()
    events = EventAccumulator(str(board)).Reload()
    logged = [(event.step, event.value) for event in events.Scalars("train/loss")]
    assert logged == [(line["step"], pytest.approx(line["loss"])) for line in read_metrics(tmp_path / "out")]
    assert "samples/1/text_summary" in events.Tags()["tensors"]

    attempts = sorted((tmp_path / "wandb").glob("offline-run-*"))
    assert [attempt.name.rpartition("-")[2] for attempt in attempts] == [board.name] * 2
    first, second = [(attempt / f"run-{board.name}.wandb").read_bytes() for attempt in attempts]
    assert b"train/loss" in first
    assert b"train/loss" in second and b"train_runtime" in second
    assert list(attempts[1].glob("files/media/table/samples*"))
    assert runs.processes_left(two.hosts) == []
