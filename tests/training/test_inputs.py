"""Nodes that hold different inputs stop before step 1, and say which."""

import os
import shutil
from pathlib import Path

import pytest

from mnlaunch.configs.rank import RankConfig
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


def test_a_hole_that_no_sample_meets_is_found(pool, workload, tmp_path):
    """The file is larger than one piece, and all of it but the weights is a hole, which takes no room."""
    from mnlaunch.artifacts.fingerprints import Fingerprint

    for copy in ("good", "stale"):
        shutil.copytree(workload.model, tmp_path / copy)
        os.truncate(tmp_path / copy / "model.safetensors", 2_300_000_000)
    with open(tmp_path / "stale/model.safetensors", "r+b") as file:
        file.seek(2_200_000_000)
        file.write(b"x" * 1000)
    good, stale = (Fingerprint.of_file(tmp_path / copy / "model.safetensors", False) for copy in ("good", "stale"))
    assert good == stale

    with pytest.raises(Failure, match="safetensors is not the same on every node"):
        pool.run(workload.data_of_job(tmp_path), compare_models, folders=[f"{tmp_path}/good", f"{tmp_path}/stale"])


def mesh_of(argv):
    from mnlaunch.training import sft
    from mnlaunch.training.launch import EngineSettings, launched_layout
    from mnlaunch.training.mesh import Mesh

    _, args, _ = sft.parse_options(argv)
    return Mesh(args.device, launched_layout(args, EngineSettings.of_arguments(args), RankConfig()), args.process_index)


def compare_models(argv, folders):
    from mnlaunch.training.inputs import comparing, files

    mesh = mesh_of(argv)
    comparing.fingerprint_files(files.of_model(Path(folders[mesh.node])), mesh)


def count_reads(argv, folder):
    """Each node has a cache of its own, a copy of one file, and sees another on shared storage."""
    import datasets

    from mnlaunch.artifacts import fingerprints, known_hashes
    from mnlaunch.training.inputs import hashing

    mesh = mesh_of(argv)
    paths = {"model/shared": Path(folder, "shared"), "model/copy": Path(folder, f"copy-{mesh.node}")}
    read = []

    def counted(path, start):
        if path.parent == Path(folder):
            read.append([path.name, start])
        return fingerprints.piece_hash(path, start)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprints, "PIECE_BYTES", 1 << 20)
        patch.setattr(known_hashes, "SETTLED_SECONDS", 0)
        patch.setattr(hashing, "piece_hash", counted)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", Path(folder, f"cache-{mesh.node}"))
        expected = [{name: fingerprints.full_hash(path) for name, path in paths.items()}] * 2

        hashing.Hashing(paths, mesh)  # as before the model loads
        assert hashing.Hashing(paths | {"data/rows": Path(folder, "none")}, mesh).result() == expected
        by_rank = mesh.gather(read)
        assert [len(pieces) for pieces in by_rank] == [3, 3, 3, 3]
        assert len({tuple(piece) for pieces in by_rank for piece in pieces}) == 12

        read.clear()
        assert hashing.Hashing(paths, mesh).result() == expected  # as on a restart
        assert not read


def test_each_piece_is_read_once_for_each_storage_and_not_again_on_a_restart(pool, workload, tmp_path):
    for names in (["shared"], ["copy-0", "copy-1"]):
        content = os.urandom(4 << 20)
        for name in names:
            (tmp_path / name).write_bytes(content)
    pool.run(workload.data_of_job(tmp_path), count_reads, folder=str(tmp_path))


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


def test_every_row_of_a_large_set_counts_and_is_read_once(tmp_path, data_cache, monkeypatch):
    import datasets

    from mnlaunch.artifacts import known_hashes
    from mnlaunch.training.inputs import rows

    monkeypatch.setattr(known_hashes, "SETTLED_SECONDS", 0)
    ids = [[index] for index in range(100_001)]
    datasets.Dataset.from_dict({"input_ids": ids}).save_to_disk(tmp_path / "first")
    ids[100] = [0]
    datasets.Dataset.from_dict({"input_ids": ids}).save_to_disk(tmp_path / "edited")

    def fingerprint(name, change=lambda table: table):
        table = change(datasets.load_from_disk(tmp_path / name))
        return rows.of_rows(table, thorough=True)["rows/input_ids"].fingerprint

    first = fingerprint("first")
    assert not first.matches(fingerprint("edited"))
    assert fingerprint("first", lambda table: table.select(range(20_000))).whole != first.whole
    monkeypatch.delattr(rows, "_full_checksums")
    assert fingerprint("first") == first


def test_a_renamed_file_is_the_same_input():
    from mnlaunch.artifacts.fingerprints import Fingerprint
    from mnlaunch.artifacts.inputs import RunInput, changed_since

    one, two = Fingerprint.of_bytes(b"1"), Fingerprint.of_bytes(b"2")
    assert not changed_since({"data/a": vars(one)}, {"data/b": RunInput("b", one)})
    assert changed_since({"data/a": vars(one)}, {"data/b": RunInput("b", two)}) == {
        "data/b": "b is new.",
        "data/a": "data/a is gone.",
    }
