"""Which rows a job's options name: files, folders, the hub, and TRL's mixture."""

import gzip
import json
import logging

import datasets
import pytest
import trl

from mnlaunch.data.paths import local_files
from mnlaunch.data.splits import DataSplit, RowOrigin
from mnlaunch.findings import Failure
from tests.support.data import load, write_rows


def texts(name, count):
    return [{"text": f"{name}{number}"} for number in range(count)]


def column(rows):
    return [row["text"] for row in rows]


def test_a_backup_stays_out_of_the_training_split(tmp_path, caplog):
    for name in ("train", "train_old", "test"):
        write_rows(tmp_path / f"data/{name}.jsonl", texts(name, 1))
    with caplog.at_level(logging.INFO, "mnlaunch"):
        assert [*map(column, load(tmp_path / "data", evaluates=True))] == [["train0"], ["test0"]]
    assert "Left out: train_old.jsonl" in caplog.text
    assert [file.name for file in local_files({"dataset_name": str(tmp_path / "data")})] == [
        "train.jsonl",
        "test.jsonl",
    ]


def test_text_stays_text_beside_other_files(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.csv").write_text("prompt,completion\nBond,007\n")
    (tmp_path / "data/notes.csv").write_text("a\n1\n")
    assert load(tmp_path / "data")[0].to_list() == [{"prompt": "Bond", "completion": "007"}]


@pytest.mark.parametrize(
    "names",
    [
        ["train-2", "train-10", "train-1", "my_test"],
        ["train/b", "train/a", "test/a"],
        ["data/train-00001-of-00002", "data/train-00000-of-00002", "data/test-00000-of-00001"],
        ["web_train", "train_books", "test"],
    ],
)
def test_a_folder_has_the_rows_that_datasets_finds_in_it(tmp_path, names):
    for name in names:
        write_rows(tmp_path / f"folder/{name}.jsonl", texts(name, 2))
    stock = datasets.load_dataset(str(tmp_path / "folder"))
    assert [*map(column, load(tmp_path / "folder", evaluates=True))] == [column(stock["train"]), column(stock["test"])]


def test_one_split_in_two_forms_is_refused(tmp_path):
    write_rows(tmp_path / "data/train.jsonl", texts("a", 1))
    write_rows(tmp_path / "data/train.json", texts("b", 1))
    with pytest.raises(Failure, match=r"train\.json, train\.jsonl"):
        load(tmp_path / "data")


def test_a_pattern_takes_several_files_and_each_row_keeps_its_place(tmp_path):
    write_rows(tmp_path / "a.jsonl", texts("a", 2))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'\n{"text": "b0"}\n'))
    rows = load(tmp_path / "*.jsonl*")[0]
    assert column(rows) == ["a0", "a1", "b0"]
    assert DataSplit.of(rows).origin(2) == RowOrigin(str(tmp_path / "b.jsonl.gz"), line=2, row=1)


def test_parquet_saved_and_hub_style_folders(tmp_path):
    rows = datasets.Dataset.from_list(texts("a", 2))
    rows.to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    datasets.DatasetDict(train=rows, validation=rows.select([1])).save_to_disk(tmp_path / "saved")
    assert column(load(tmp_path / "hub/data/train-00000-of-00001.parquet")[0]) == ["a0", "a1"]
    assert column(load(tmp_path / "hub")[0]) == ["a0", "a1"]
    assert [*map(column, load(tmp_path / "saved", evaluates=True))] == [["a0", "a1"], ["a1"]]


@pytest.mark.parametrize(("size", "stock_size"), [(None, 0.05), (0.3, 0.3), (7.0, 7)])
def test_held_out_rows_are_those_of_train_test_split(tmp_path, size, stock_size):
    ours = load(write_rows(tmp_path / "a.jsonl", texts("a", 45)), evaluates=True, test_split_size=size)
    stock = datasets.Dataset.from_list(texts("a", 45)).train_test_split(test_size=stock_size, seed=0)
    assert [*map(column, ours)] == [column(stock["train"]), column(stock["test"])]
    assert f"a{DataSplit.of(ours[1]).origin(0).line - 1}" == ours[1][0]["text"]


def test_an_edited_file_is_read_again(tmp_path):
    for name in "ab":
        assert column(load(write_rows(tmp_path / "a.jsonl", texts(name, 1)))[0]) == [f"{name}0"]


@pytest.mark.parametrize(
    ("first", "second"),
    [({}, {}), ({"fraction": 0.7}, {"fraction": 0.3}), ({"fraction": 1, "split": "train[25%:90%]"}, {"fraction": 3})],
)
def test_a_mixture_has_trls_shares_and_a_stored_run_keeps_trls_rows(tmp_path, first, second):
    files = [write_rows(tmp_path / f"{name}.jsonl", texts(name, count)) for name, count in (("a", 20), ("b", 31))]
    entries = [{"path": "json", "data_files": files[0], **first}, {"path": "json", "data_files": files[1], **second}]
    stock = trl.get_dataset(trl.DatasetMixtureConfig(list(entries)))["train"]
    assert [text[0] for text in column(load(datasets=entries)[0])] == [text[0] for text in column(stock)]
    assert column(load(datasets=entries, dataset_rules=1)[0]) == column(stock)


def test_a_mixture_renames_and_evaluates_on_its_entries_splits(tmp_path):
    datasets.Dataset.from_list([{"q": "Q", "a": "A", "prompt": "id", "x": 1}]).to_parquet(tmp_path / "a.parquet")
    splits = {name: write_rows(tmp_path / f"{name}.jsonl", texts(name, 1)) for name in ("train", "validation")}
    renamed = {"path": str(tmp_path / "a.parquet"), "rename": {"q": "prompt", "a": "completion"}, "columns": ["q", "a"]}
    train, evaluation = load(datasets=[json.dumps(renamed), {"path": "json", "data_files": splits}], evaluates=True)
    assert train.to_list() == [
        {"prompt": "Q", "completion": "A", "text": None},
        {"prompt": None, "completion": None, "text": "train0"},
    ]
    assert column(evaluation) == ["validation0"]


@pytest.mark.parametrize("rename", [{"bdy": "text"}, {"body": "text", "bdy": "tools"}])
def test_renaming_a_column_that_is_not_there(tmp_path, rename):
    with pytest.raises(Failure, match=r"(?s)no column bdy.*did you mean body"):
        load(datasets=[{"path": write_rows(tmp_path / "a.jsonl", [{"body": "a"}]), "rename": rename}])


@pytest.mark.parametrize(
    ("shards", "said"),
    [
        (["00000-of-00003", "00002-of-00003"], "lacks train-00001-of-00003"),
        (["1-of-3", "3-of-3"], "lacks train-2-of-3"),
        (["0-of-999999999"], "train-5-of-999999999 and more"),
        (["0-of-1", "0-of-2", "1-of-2"], "more than one set"),
        (["0-of-1-ab12", "0-of-1-cd34"], "more than one set"),
    ],
)
@pytest.mark.parametrize("pattern", ["", "*.jsonl"])
def test_numbered_shards_must_make_a_whole(tmp_path, shards, said, pattern):
    files = [write_rows(tmp_path / f"data/train-{shard}.jsonl", texts("a", 1)) for shard in shards]
    with pytest.raises(Failure, match=said):
        load(tmp_path / "data" / pattern)
    assert len(load(datasets=[{"path": "json", "data_files": files}])[0]) == len(shards)


def test_shards_under_a_card_and_a_pattern_that_picks_some(tmp_path):
    for index in (0, 1):
        write_rows(tmp_path / f"set/data/part-{index}-of-2.jsonl", texts("a", 1))
    assert len(load(tmp_path / "set/data/part-1*")[0]) == 1
    (tmp_path / "set/data/part-0-of-2.jsonl").unlink()
    (tmp_path / "set/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: data/*\n---\n")
    with pytest.raises(Failure, match="lacks part-0-of-2"):
        load(tmp_path / "set")
