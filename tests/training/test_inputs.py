"""Nodes that hold different inputs stop before step 1, and say which."""

import os
import shutil

import pytest

from mnlaunch.findings import Failure


def on_copies(argv, stale):
    """Node 1 reads its inputs from another folder, as if each node had a disk of its own."""
    from mnlaunch.training.process import this_rank
    from tests.support.pool_rank import train

    if os.environ["GROUP_RANK"] == "1":
        paths = {"--model_name_or_path": f"{stale}/model", "--dataset_name": f"{stale}/data"}
        argv = [f"{name}={paths[name]}" if (name := flag.partition("=")[0]) in paths else flag for flag in argv]
    this_rank.job_config = None  # as under plain `accelerate launch`
    train(argv)


@pytest.mark.parametrize("file", ["model/model.safetensors", "data/train.jsonl", "model/chat_template.jinja"])
def test_a_stale_file_on_one_node_is_named(pool, workload, tmp_path, file):
    for folder in (workload.model, workload.data):
        shutil.copytree(folder, tmp_path / "stale" / folder.name)
    (tmp_path / "stale/model/README.md").write_text("decides nothing")
    content = bytearray((tmp_path / "stale" / file).read_bytes())
    content[-6] ^= 1
    (tmp_path / "stale" / file).write_bytes(content)

    with pytest.raises(Failure) as refusal:
        pool.run(workload.data_of_job(tmp_path, parallel={"tp": 4}), on_copies, stale=str(tmp_path / "stale"))

    (finding,) = refusal.value.findings
    assert finding.code == "input-mismatch" and finding.file.endswith(file)
    assert finding.nodes == ("node-0", "node-1")
    assert not (tmp_path / "out/metrics.jsonl").exists()


def shuffled_on_each_rank(argv):
    from mnlaunch.training import sft

    data, args, model = sft.parse_options(argv)
    rows, _ = sft.load_splits(data, args)
    rows = rows.shuffle(seed=args.process_index // 3, keep_in_memory=True)
    sft.make_trainer(args, model, train_dataset=rows).train()


@pytest.mark.slow
def test_rows_that_a_script_made_differ(pool, workload, tmp_path):
    with pytest.raises(Failure, match=r"(?s)column input_ids is not the same on every rank.*rank 3 \(node-1\)"):
        pool.run(workload.data_of_job(tmp_path), shuffled_on_each_rank)


def test_rows_are_compared_by_value():
    import datasets

    from mnlaunch.training.inputs import changed_since
    from mnlaunch.training.inputs.rows import of_rows

    def recorded(rows):
        return {name: vars(found.fingerprint) for name, found in of_rows(rows, thorough=True).items()}

    ids = [[index, index + 1] for index in range(5000)]
    rows = datasets.Dataset.from_dict({"input_ids": ids, "path": ["/here"] * 5000})
    narrow = rows.remove_columns("path").cast_column("input_ids", datasets.Sequence(datasets.Value("int32")))
    assert list(recorded(rows)) == ["rows/input_ids"]
    assert not changed_since(recorded(rows), of_rows(narrow.select(list(range(5000)))))
    for other in (rows.select(range(4999)), rows.shuffle(seed=0)):
        assert list(changed_since(recorded(rows), of_rows(other))) == ["rows/input_ids"]
    edited = datasets.Dataset.from_dict({"input_ids": [*ids[:100], [0, 0], *ids[101:]]})  # between two runs
    assert changed_since(recorded(rows), of_rows(edited, thorough=True))


def test_a_renamed_file_is_the_same_input():
    from mnlaunch.artifacts.fingerprints import Fingerprint
    from mnlaunch.training.inputs import changed_since
    from mnlaunch.training.inputs.comparing import RunInput

    one, two = Fingerprint.of_bytes(b"1"), Fingerprint.of_bytes(b"2")
    assert not changed_since({"data/a": vars(one)}, {"data/b": RunInput("b", one)})
    assert changed_since({"data/a": vars(one)}, {"data/b": RunInput("b", two)}) == {
        "data/b": "b is new.",
        "data/a": "data/a is gone.",
    }
