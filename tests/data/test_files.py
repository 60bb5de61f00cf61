"""Data files as people save them."""

import csv
import gzip
import itertools
import json
import lzma
import tracemalloc
from unittest import mock

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mnlaunch.artifacts import fingerprints
from mnlaunch.data import files, reading
from mnlaunch.data.table import Columns, rows_of, write_table
from mnlaunch.findings import Failure
from tests.support.data import TOOLS, assistant, chat, load, tool_chat, user, write_rows

ROWS = [{"prompt": 'Say "é",\ntwice', "completion": "007"}, {"prompt": "NA", "completion": " null"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"Say ""é"",\ntwice",007\nNA, null\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.JSONL", ("\n" + JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", JSONL.replace("prompt", "Prompt").encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.json", JSONL.encode()),
        ("a.jsonl.gz", gzip.compress(JSONL.encode("utf-8-sig"), mtime=0)),
        ("a.json.xz", lzma.compress(json.dumps(ROWS).encode())),
        ("a.csv.GZ", gzip.compress(CSV.encode(), mtime=0)),
        ("a.csv", CSV.encode()),
        ("a.csv", ("sep=;\n" + CSV.replace(",c", ";C").replace(",0", ";0").replace("A,", "A;") + ";\n").encode()),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
    ],
)
def test_a_file_reads_like_a_clean_one(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert load(tmp_path / name)[0].to_list() == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSONL), ("a.csv", CSV)], ids=["jsonl", "csv"])
def test_a_file_in_another_encoding_is_refused_with_the_fix(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    with pytest.raises(Failure) as failure:
        load(tmp_path / name)
    [finding] = failure.value.findings
    assert "not UTF-8 text" in finding.message
    assert "as UTF-8" in finding.fix


def test_every_column_of_every_row_is_kept(tmp_path):
    rows = [chat(number) | {"meta": None} for number in range(1500)]
    rows[1] = tool_chat(1, "", dict)
    rows[1499] = {"messages": [user("Hi"), assistant("Ho") | {"reasoning": "Hm"}], "meta": {"score": 1}, "id": "007"}
    read = load(write_rows(tmp_path / "a.jsonl", rows))[0]
    assert list(rows_of(read, range(1500))) == [dict.fromkeys(("tools", "meta", "id")) | row for row in rows]
    assert read[1]["tools"] == TOOLS
    assert read[1499]["meta"] == {"score": 1}


def test_tools_on_the_first_row_only(tmp_path):
    read = load(write_rows(tmp_path / "a.jsonl", [tool_chat(0), chat(1)]))[0]
    assert [row["tools"] for row in read] == [TOOLS, None]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'prompt, completion\nq1, "a, b"\nq2, c\n', [("q1", "a, b"), ("q2", "c")]),
        ("a.tsv", 'prompt\tcompletion\nq1\t"a\nb"\nq2\tit is 12"\n', [("q1", "a\nb"), ("q2", 'it is 12"')]),
        ("a.csv", 'prompt,completion\nq,"a\nb,c"\n', [("q", "a\nb,c")]),
        ("a.csv", "prompt,completion\n[1],[2]\n", [("[1]", "[2]")]),
    ],
)
def test_cells(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert [tuple(row.values()) for row in load(tmp_path / name)[0]] == expected


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_cells_of_messages_are_read_as_messages(tmp_path, spell):
    rows = [{"prompt": [user("it's")], "completion": [assistant("yo")]}]
    with open(tmp_path / "a.csv", "w") as file:
        csv.writer(file).writerows([["prompt", "completion"], map(spell, rows[0].values())])
    assert load(tmp_path / "a.csv")[0].to_list() == rows


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
JSON_ROWS = st.lists(st.dictionaries(st.sampled_from("abc"), JSON_VALUES, min_size=1), min_size=1, max_size=4)


@settings(max_examples=40)
@given(JSON_ROWS, st.booleans(), st.sampled_from([None, 1]), st.integers(1, 40))
def test_json_is_read_alike_wherever_the_window_ends(tmp_path_factory, rows, as_list, indent, window):
    texts = [json.dumps(row, indent=indent) for row in rows]
    path = tmp_path_factory.getbasetemp() / "window.json"
    path.write_text("[" + ",\n".join(texts) + "]" if as_list else "\n".join(texts))
    lines = itertools.accumulate((text.count("\n") + 1 for text in texts[:-1]), initial=1)
    with mock.patch.object(files, "_CHUNK", window):
        assert list(files.read_rows(path, lambda _: None)) == list(zip(lines, rows, strict=True))


@settings(max_examples=40)
@given(JSON_ROWS)
def test_a_table_gives_back_any_rows(tmp_path_factory, rows):
    columns, path = Columns(), tmp_path_factory.getbasetemp() / "any.arrow"
    for row in rows:
        columns.add(row)
    path.unlink(missing_ok=True)
    write_table(path, columns.features(), [rows])
    read = rows_of(datasets.Dataset.from_file(str(path)), range(len(rows)))
    assert repr(list(read)) == repr([dict.fromkeys(columns.features()) | row for row in rows])


def test_memory_does_not_grow_with_a_json_array(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK", 1 << 16)
    monkeypatch.setattr(reading, "BATCH_BYTES", 1 << 16)
    monkeypatch.setattr(fingerprints, "_BUFFER", 1 << 16)
    (tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 4000}] * 600))
    tracemalloc.start()
    try:
        assert len(load(tmp_path / "a.json")[0]) == 600
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "a.json").stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW", 1 << 20)
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "word " * 1000}] * 1000}))
    with pytest.raises(Failure, match="longer than the limit of 1 Mi"):
        load(tmp_path / "a.json")


def test_several_bad_rows_are_reported_at_once(tmp_path):
    rows = [{"text": "a"}, {"text": None}, {"text": "b"}, {"text": ["c"]}]
    with pytest.raises(Failure) as caught:
        load(write_rows(tmp_path / "a.jsonl", rows))
    assert [finding.line for finding in caught.value.findings] == [2, 4]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", JSONL + '{"prompt": "cut', "a.jsonl:3\n.*not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "alone"}', "a.jsonl:3\n.*has no completion"),
        ("a.jsonl", '{"text": "a"\n' + JSONL, "a.jsonl:1\n.*does not end"),
        ("a.jsonl", JSONL + '{"prompt": "c", "completion": NaN}', "a.jsonl:3\n.*completion is NaN"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": NaN}]}', "a.jsonl:1\n.*content is NaN"),
        ("a.jsonl", '{"messages": []}', "a.jsonl:1\n.*list of messages"),
        ("a.json", '[{"text": "a"}, {"prompt": "b", "completion": "c"}]', "Row 2: .*the first row has text"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "a.json:2\n.*comma is missing"),
        ("a.json", '[{"text": "a"}', "list does not end"),
        ("a.jsonl.gz", JSONL, "a.jsonl.gz\n.*Not a gzipped file"),
        ("a.tsv", 'prompt\tcompletion\nq1\t"Well, no\nq2\ta2\nq3\tit is 12"\nq4\ta4\n', "a.tsv:2\n.*a quote opens"),
        ("a.csv", 'text\nyes\n"no\nmaybe\n', "a.csv:3\n.*quotes do not match"),
        ("a.csv", "text,text\na,b\n", "a.csv:1\n.*two columns named text"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": null}]}', "a.jsonl:1\n.*a role and a content"),
        ("a.jsonl", '{"messages": [{"role": "user", "body": "Hi"}]}', "a.jsonl:1\n.*a role and a content"),
        ("a.jsonl", "```json\n" + JSONL, "a.jsonl:1\n.*code fence"),
        ("a.jsonl", JSONL + "// checked\n", "a.jsonl:3\n.*a comment"),
        ("a.json", '[\n{"text": "a"},\n]', "a.json:3\n.*trailing comma"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", '{"question": "?"}', "has the columns: question"),
        ("a.csv", "text\nyes\nno, and more\n", "a.csv:3\n.*2 cells"),
        ("a.csv", "text\ncaf\udce9\n", "a.csv:2\n.*not UTF-8"),
        ("a.json", '[{"instruction": "Q", "output": "A"}, {"input": "Q", "output": "A"}]', "Row 2: .*the first row"),
        ("a.txt", JSONL, "a.txt:1\n.*holds JSON"),
        ("a.parquet", "text", "a.parquet"),
        ("a.xlsx", "text", "no folder, and no .jsonl"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, said):
    (tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(Failure, match=said):
        load(tmp_path / name)


@pytest.mark.parametrize(
    ("sample_by", "expected"),
    [(None, ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("document", ["a\n b\n\n\nc"])],
)
def test_a_text_file(tmp_path, sample_by, expected):
    (tmp_path / "a.txt").write_bytes("\r\na\r\n b\r\n\r\n\r\nc\r\n".encode("utf-8-sig"))
    assert list(load(datasets=[{"path": str(tmp_path / "a.txt"), "sample_by": sample_by}])[0]["text"]) == expected


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Bern lies on a bend of the Aare, which\nis cold in summer and colder still in\nwinter.\n", 1),
        ("ANNA:\nWhich river?\n\nBEN:\nThe Aare.\n\nANNA:\nThanks.\n", 3),
        ("One.\nTwo.\n\nThree.\nFour.\n", 4),
        ("bern lies on a bend of the cold aare\n" * 4, 4),
        (("Bern lies on the Aare.\n" * 100 + "\n") * 3, 300),
    ],
    ids=["wrapped", "paragraphs", "a stray empty line", "small letters", "chapters"],
)
def test_lines_that_belong_together_stay_one_row(tmp_path, content, rows):
    (tmp_path / "a.txt").write_text(content)
    assert len(load(tmp_path / "a.txt")[0]) == rows


CHATS = [chat(0)["messages"], chat(1)["messages"]]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, CHATS)),
        json.dumps(CHATS, indent=1),
        json.dumps({"version": 1, "data": [{"messages": messages} for messages in CHATS]}),
    ],
    ids=["a list on each line", "a list of lists", "a list inside an object"],
)
def test_conversations_in_lists(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    assert list(load(tmp_path / "a.json")[0]["messages"]) == CHATS


def test_a_csv_file_that_datasets_wrote(tmp_path):
    rows = [{"prompt": [*tool_chat(1, "", dict)["messages"], user('It\'s "so".')], "completion": [assistant("Yes")]}]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    assert list(rows_of(load(tmp_path / "a.csv")[0], range(1))) == rows


def test_files_that_were_joined_have_one_header(tmp_path):
    (tmp_path / "a.csv").write_bytes(CSV.encode("utf-8-sig") * 2)
    assert load(tmp_path / "a.csv")[0].to_list() == ROWS * 2
    (tmp_path / "b.csv").write_text(CSV + "completion,prompt\nA,Q\n")
    with pytest.raises(Failure, match=r"b\.csv:5\n.*second header"):
        load(tmp_path / "b.csv")


@pytest.mark.parametrize("answer", [["A", "B"], {"text": ["A"]}])
def test_a_list_that_to_csv_has_printed_is_no_text(tmp_path, answer):
    datasets.Dataset.from_list([{"question": "Q", "answer": answer}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(Failure, match="must be text"):
        load(tmp_path / "a.csv")


def test_messages_that_to_csv_has_printed_stay_messages_beside_a_text(tmp_path):
    question, answer = chat(0)["messages"]
    datasets.Dataset.from_list([{"prompt": question["content"], "completion": [answer]}]).to_csv(tmp_path / "a.csv")
    assert load(tmp_path / "a.csv")[0].to_list() == [{"prompt": [question], "completion": [answer]}]


@pytest.mark.parametrize(
    ("numbers", "is_whole"), [("0 1 2", True), ("1 100", True), ("2021 2023", True), ("0 2", False)]
)
def test_shards_without_a_total_skip_no_number(tmp_path, numbers, is_whole):
    for number in numbers.split():
        (tmp_path / f"part-{number}.jsonl").write_text('{"text": "a"}')
    if is_whole:
        assert len(load(tmp_path / "part-*.jsonl")[0]) == len(numbers.split())
    else:
        with pytest.raises(Failure, match=r"lacks part-1\.jsonl"):
            load(tmp_path / "part-*.jsonl")


def test_a_fraction_on_the_only_entry_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    with pytest.raises(Failure, match=r"fraction is 0\.5"):
        load(datasets=[{"path": str(tmp_path / "a.txt"), "fraction": 0.5}])


def lines_and_rows(path, content):
    """A bad row is None."""
    path.write_text(content)
    return [(line, row if isinstance(row, dict) else None) for line, row in files.read_rows(path, lambda _: None)]


@pytest.mark.parametrize("broken", ['{"text": "cut', '{"text": "cut",', '{"text": "cut", "tags": ['])
@pytest.mark.parametrize("indent", ["", " "])
def test_a_broken_line_takes_no_other_row_with_it(tmp_path, broken, indent):
    following = [{"text": name} for name in "abc"]
    content = broken + "\n" + "".join(f"{indent}{json.dumps(row)}\n" for row in following)
    assert lines_and_rows(tmp_path / "a.jsonl", content) == list(enumerate([None, *following], 1))


def test_an_unquoted_comma_before_an_empty_cell_is_noticed(tmp_path):
    header, good, shifted = "question,answer,notes\n", "Which?,A,\n", "Which is it, A or B?,A,\n"
    assert lines_and_rows(tmp_path / "a.csv", header + good + shifted)[1] == (3, None)
    with pytest.raises(Failure, match=r"a.csv:2\n.*it has 4 cells"):
        lines_and_rows(tmp_path / "a.csv", header + shifted + good)
    assert lines_and_rows(tmp_path / "a.csv", "a,b\n1,2,\n3,4,\n")[1] == (3, {"a": "3", "b": "4"})
