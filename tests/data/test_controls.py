"""`fraction`, `repeat` and `dataset_skip_invalid`."""

from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.data.mixing import copies_of_rows
from mnlaunch.data.splits import DataSplit
from mnlaunch.findings import Failure
from mnlaunch.job.mixture import DataSource
from tests.support.data import chat, load, write_rows


def entry(folder, name, count, **keys):
    return {"path": write_rows(folder / f"{name}.jsonl", [{"text": f"{name}{n}"} for n in range(count)]), **keys}


def test_a_fraction_is_a_sample_that_the_seed_decides(tmp_path):
    entries = [entry(tmp_path, "a", 3, fraction=1), entry(tmp_path, "b", 100, fraction=1)]
    rows = load(datasets=entries)[0]
    # A resumed run needs the same rows from every later release.
    assert list(rows["text"]) == ["a0", "a1", "a2", "b52", "b72", "b76"]
    assert f"b{DataSplit.of(rows).origin(5).line - 1}" == rows[5]["text"]
    assert list(load(datasets=entries, seed=1)[0]["text"]) != list(rows["text"])


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 4), st.integers(1, 9)), min_size=1, max_size=4))
def test_a_mixture_is_the_largest_with_its_shares_and_repeats_rows_evenly(entries):
    sources = [DataSource("a", repeat=repeat, fraction=fraction) for _, repeat, fraction in entries]
    copies = copies_of_rows(sources, [count for count, _, _ in entries], seed=0)
    unit = min(count * repeat / fraction for count, repeat, fraction in entries)
    for (_, repeat, fraction), of_rows in zip(entries, copies, strict=True):
        assert abs(of_rows.sum() - unit * fraction) < 0.51
        assert of_rows.max() <= min(repeat, of_rows.min() + 1)


def test_repeat_comes_after_rows_are_held_out(tmp_path):
    entries = [entry(tmp_path, "a", 10, repeat=3), entry(tmp_path, "b", 10)]
    train, evaluation = load(datasets=entries, evaluates=True, test_split_size=6)
    held_out = set(evaluation["text"])
    expected = {f"{name}{n}": copies for name, copies in (("a", 3), ("b", 1)) for n in range(10)}
    assert len(held_out) == len(evaluation) == 6
    assert Counter(train["text"]) == {text: copies for text, copies in expected.items() if text not in held_out}
    last = DataSplit.of(train).origin(len(train) - 1)
    assert train[-1]["text"] == f"a{last.line - 1}"


def test_repeat_of_a_saved_table_and_of_a_stream(tmp_path, monkeypatch):
    table = datasets.Dataset.from_list([{"text": "a"}, {"text": "b"}])
    table.save_to_disk(tmp_path / "saved")
    assert list(load(datasets=[{"path": str(tmp_path / "saved"), "repeat": 2}])[0]["text"]) == list("abab")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": table.to_iterable_dataset()})
    stream = load(datasets=[{"path": "some/stream", "repeat": 2}], dataset_streaming=True)[0]
    assert [row["text"] for row in stream] == list("abab")
    with pytest.raises(Failure, match="cannot be counted"):
        load("some/stream", dataset_streaming=True, dataset_skip_invalid=1)


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", '{"text": "cut\n{"text": "a"}\n{"text": null}\n{"text": "x"\n{"text": "b"}\n', [1, 3, 4]),
        ("a.json", '{\n "text": "a"\n}\n{\n "in": [,\n  {"text": "x"}\n ]\n}\n{\n "text": "b"\n}', [5]),
        ("a.csv", "text\na\nx,y\ncaf\udce9\nb\n", [3, 4]),
    ],
    ids=["jsonl", "indented", "csv"],
)
def test_bad_lines_are_left_out_and_listed_up_to_the_bound(data, tmp_path, name, content, lines):
    path = tmp_path / name
    path.write_text(content, errors="surrogateescape")
    result = data.preview(dataset_name=str(path), dataset_skip_invalid=len(lines))
    assert list(result.splits["train"].split.rows["text"]) == ["a", "b"]
    [finding] = result.findings
    assert (finding.code, finding.severity) == ("data-rows-skipped", "warning")
    assert [text.split(",")[0].strip() for text in finding.message.splitlines()[1:]] == [f"{path}:{n}" for n in lines]
    with pytest.raises(Failure, match="dataset_skip_invalid"):
        load(path, dataset_skip_invalid=len(lines) - 1)


def test_rows_that_cannot_be_read_or_trained_share_the_bound(data, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [chat(0), {"messages": 1}, chat(1) | {"label": False}, chat(2)])
    entries = [{"path": path, "repeat": 2}]
    result = data.preview(datasets=entries, dataset_skip_invalid=2)
    assert len(result.splits["train"].rows) == 4
    listed = [finding.message for finding in result.findings if finding.severity != "info"]
    assert [message.splitlines()[1].split(": ")[0].strip() for message in listed] == [
        f"{path}:2, row 2",
        f"{path}:3, row 3",
    ]
    refused = data.preview(datasets=entries, dataset_skip_invalid=1).findings
    assert "more bad rows than dataset_skip_invalid (1)" in "".join(f.message for f in refused if f.severity == "error")


def test_a_saved_table_may_start_with_a_bad_row(data, tmp_path):
    datasets.Dataset.from_list([{"text": None}, {"text": "a"}]).save_to_disk(tmp_path / "saved")
    result = data.preview(dataset_name=str(tmp_path / "saved"), dataset_skip_invalid=1)
    assert ([finding.code for finding in result.findings], len(result.splits["train"].rows)) == (
        ["data-rows-skipped"],
        1,
    )
