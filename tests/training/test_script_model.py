"""A script that reads, edits, runs, saves or merges its model gets what one process gets, or is stopped at its line."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mnlaunch.findings import Failure
from tests.support.scripts import SCRIPTS, as_script, as_script_of_large_models, run_in_one_process, short_epochs_in

USING = str(SCRIPTS / "using.py")
LAYOUTS = {
    "zero2": {"zero_stage": 2},
    "zero3": {"zero_stage": 3},
    "tp": {"tp": 2},
    "tp-zero1": {"tp": 2, "zero_stage": 1, "sequence_parallel": True},
    "fsdp2": {"engine": "fsdp2"},
    "tp-fsdp2": {"tp": 2, "engine": "fsdp2"},
}
KINDS = ("reads", "reads_lora", "reads_built", "edits", "merges", "merges_alone", "pickles")
KINDS += ("saves_before_gathering",)
IN_CI = (
    *("reads-tp", "reads_lora-fsdp2", "reads_built-zero3", "edits-tp-fsdp2", "edits-zero2"),
    *("merges-tp", "merges_alone-zero3", "pickles-tp-fsdp2", "saves_before_gathering-tp"),
)
CASES = [
    pytest.param(kind, parallel, id=f"{kind}-{name}", marks=() if f"{kind}-{name}" in IN_CI else pytest.mark.sweep)
    for kind in KINDS
    for name, parallel in LAYOUTS.items()
]
CASES += [
    pytest.param("reads_large", LAYOUTS["zero3"], id="reads_large-zero3"),
    pytest.param("hooks_a_layer", LAYOUTS["tp"], id="hooks_a_layer-tp"),
]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return short_epochs_in(tmp_path_factory.mktemp("using"))


def run(pool, work, folder, kind, parallel, **train):
    train = {"kind": kind, "save_strategy": "no", "per_device_eval_batch_size": 3, **train}
    function = as_script_of_large_models if kind.endswith("_large") else as_script
    pool.run(work.data_of_job(folder, script=USING, train=train, parallel=parallel), function, timeout=120, path=USING)


def assert_as_in_one_process(work, out, kind):
    stock = work.folder / kind
    if not (stock / "seen-0.safetensors").exists():
        train = {"kind": kind, "save_strategy": "no", "per_device_eval_batch_size": 3}
        run_in_one_process(work.train | train, stock, USING)
    files = [str(file.relative_to(stock)) for file in stock.rglob("*.safetensors")]
    expected = {file: load_file(stock / file) for file in files}
    torch.testing.assert_close({file: load_file(out / file) for file in files}, expected, atol=1e-4, rtol=0)

    on_last_rank = load_file(out / "seen-3.safetensors")
    on_first_rank = {name: expected["seen-0.safetensors"][name] for name in on_last_rank}
    torch.testing.assert_close(on_last_rank, on_first_rank, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "parallel"), CASES)
def test_the_script_sees_and_saves_what_one_process_does(pool, work, tmp_path, kind, parallel):
    run(pool, work, tmp_path, kind, parallel)
    assert_as_in_one_process(work, tmp_path / "out", kind)


@pytest.mark.parametrize(("kind", "layout"), [("merges", "tp-fsdp2"), ("twice", "zero3")])
def test_a_restart_goes_on_in_the_second_training(pool, work, tmp_path, kind, layout):
    second = tmp_path / "out/training-2"
    run(pool, work, tmp_path, kind, LAYOUTS[layout], save_strategy="steps", save_steps=1)
    for name in ("aligned", "final", "training-2/checkpoint-2", "training-2/checkpoint-3"):
        shutil.rmtree(tmp_path / "out" / name, ignore_errors=True)
    written = (second / "checkpoint-1").stat().st_ino

    run(pool, work, tmp_path, kind, LAYOUTS[layout], save_strategy="steps", save_steps=1)

    assert (second / "checkpoint-1").stat().st_ino == written
    assert_as_in_one_process(work, tmp_path / "out", kind)


def test_a_node_holds_the_weights_once_and_only_if_they_are_used(pool, work, tmp_path):
    run(pool, work, tmp_path, "memory", LAYOUTS["tp"])
    first, second = (json.loads((tmp_path / f"out/mappings-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and not first["any_before"]
    for inode, own_kilobytes in (first["merged"], first["frozen"]):
        assert inode and not own_kilobytes


@pytest.mark.parametrize(
    ("kind", "layout", "words"),
    [
        ("edits_in_callback", "zero2", "edits model.norm.weight"),
        ("edits_in_callback", "tp-fsdp2", "edits model.norm.weight"),
        ("freezes_in_callback", "tp", "freezes or thaws"),
        ("reads_gradients", "fsdp2", "a parameter's gradient"),
        ("edits_between_trainings", "fsdp2", "its optimizer cannot go on"),
        ("reads_in_loss", "tp-zero1", "only a shard"),
        ("reduces_over_ranks", "tp", "counts every rank"),
        ("hooks_activations", "tp-fsdp2", "part of the activations"),
        ("hooks_accumulation", "zero2", "the summed gradient"),
        ("adafactor", "fsdp2", "Adafactor"),
        ("own_optimizer", "zero3", "other steps on shards"),
        ("stepped_optimizer", "fsdp2", "a state from earlier steps"),
        ("edits_large", "zero3", "only a Trainer can gather"),
        ("runs_large", "zero3", "only a Trainer can gather"),
        ("saves_large", "zero3", "an empty tensor"),
        ("saves_own_engine", "zero3", "an empty tensor"),
    ],
)
def test_what_the_engine_would_miss_is_stopped_at_its_line(pool, work, tmp_path, kind, layout, words):
    with pytest.raises(Failure, match=words) as failure:
        run(pool, work, tmp_path, kind, LAYOUTS[layout])
    (finding,) = failure.value.findings
    assert finding.file == USING
    assert Path(USING).read_text().splitlines()[finding.line - 1].endswith(f"# stopped: {kind}")
