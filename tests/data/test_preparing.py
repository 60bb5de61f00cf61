"""The trainer gets the tokens that stock TRL would make, and what is wrong with them is said."""

import shutil

import datasets
import pytest
import trl
from trl import chat_template_utils

from mnlaunch.data import preparing
from mnlaunch.data.report import Counts
from mnlaunch.findings import Failure
from tests.support import data as rows
from tests.support.data import assistant, chat, tool_chat, user, write_rows

NUMBERS = range(9)
TEXT = [{"text": "word " * number + "end" + "<|end|>" * (number == 2)} for number in NUMBERS]
PAIRS = [{"prompt": "Say it. " * number + "Now:", "completion": f" {number} it is"} for number in NUMBERS]
CHATS = [chat(number) for number in NUMBERS]
CHAT_PAIRS = [
    {"prompt": rows.sharegpt_converted(n)["messages"][:-1], "completion": [assistant("Yes.")]} for n in NUMBERS
]
IDS = [{"input_ids": [5, 6, 7, 8 + number], "completion_mask": [0, 0, 1, 1]} for number in NUMBERS]
ASSISTANT = {"assistant_only_loss": True}


def tokens(dataset):
    return [{key: row[key] for key in ("input_ids", "labels", "seq_lengths") if key in row} for row in dataset]


def stock_tokens(model, given, tmp_path, dataset_streaming=False, **options):
    dataset = datasets.Dataset.from_list(given, on_mixed_types="use_json")
    args = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=1, **options)
    dataset = dataset.to_iterable_dataset() if dataset_streaming else dataset
    return tokens(trl.SFTTrainer(model, args, train_dataset=dataset).train_dataset)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (TEXT, {"max_length": 20, "shuffle_dataset": True}),
        (TEXT, {"max_length": 20, "packing": True, "packing_strategy": "wrapped", "shuffle_dataset": True}),
        (TEXT, {"max_length": 20, "packing": True, "packing_strategy": "bfd_split"}),
        (PAIRS, {"max_length": 30, "packing": True, "shuffle_dataset": True, "dataset_streaming": True}),
        (PAIRS, {"max_length": 50}),
        (PAIRS, {"max_length": 50, "packing": True}),
        (CHATS, {"max_length": 200, "packing": True, "dataset_num_proc": 2}),
        (PAIRS, {"max_length": 9, "truncation_mode": "keep_end", "completion_only_loss": False, "eos_token": "<pad>"}),
        (CHATS, {"max_length": None}),
        (CHATS, ASSISTANT),
        (CHAT_PAIRS, {}),
        (CHAT_PAIRS, {"completion_only_loss": False, **ASSISTANT}),
        (IDS, {"completion_only_loss": True}),
    ],
    ids=lambda value: ",".join(value if isinstance(value, dict) else value[0]),
)
def test_tokens_are_stock_trls(data, tmp_path, given, options):
    ours = data.preview(given, **options).splits["train"].rows
    assert tokens(ours) == stock_tokens(data.models["marked"], given, tmp_path, **options)


def test_a_stream_of_datasets_gives_stock_trls_tokens_and_stops_at_a_bad_row(data, tmp_path, monkeypatch):
    streams = {"train": datasets.Dataset.from_list(PAIRS).to_iterable_dataset()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: streams)
    monkeypatch.setattr(preparing, "SAMPLE_ROWS", 2)
    options = {"max_length": 50, "dataset_streaming": True, "shuffle_dataset": True}
    ours = data.preview(dataset_name="some/stream", **options).splits["train"].rows
    assert tokens(ours) == stock_tokens(data.models["marked"], PAIRS, tmp_path, **options)

    mixed = data.preview(datasets=["some/stream", write_rows(tmp_path / "b.jsonl", CHATS)], dataset_streaming=True)
    assert len(tokens(mixed.splits["train"].rows)) == 18

    streams["train"] = datasets.Dataset.from_list([*PAIRS, {"prompt": "alone"}]).to_iterable_dataset()
    late = data.preview(dataset_name="some/stream", **options).splits["train"].rows
    with pytest.raises(Failure, match="Row 10: it has no completion"):
        tokens(late)


@pytest.mark.parametrize("model", ["marked", "unmarked", "smollm2"])
def test_assistant_only_loss_on_every_chat_form(data, model):
    end = "<|im_end|>\n" if model == "smollm2" else "<|end|>\n"  # this tokenizer spells out SmolLM2's
    forms = [
        (rows.sharegpt(0), ["It is 3.", "Yes."]),
        (rows.alpaca(0), ["It is 3."]),
        (chat(0), ["It is 3."]),
        (CHAT_PAIRS[0], ["Yes."]),
        ({"messages": [user("Q"), assistant([{"type": "text", "text": "In parts."}])]}, ["In parts."]),
    ]
    for row, expected in forms:
        spans = data.preview([row], model, **ASSISTANT).rows[0].spans
        assert [span.text for span in spans if span.trained] == [text + end for text in expected]


@pytest.mark.parametrize("model", ["marked", "unmarked"])
def test_tool_calls_with_null_content_keep_their_own_arguments(data, model):
    assert [trained[0] for trained in data.trained([tool_chat(0), tool_chat(1)], model, **ASSISTANT)] == [
        '<call>{"name": "add", "arguments": {"sum": "0+3"}}</call><|end|>\n',
        '<call>{"name": "add", "arguments": {"a": 1, "b": 0.3}}</call><|end|>\n',
    ]


def test_tool_calls_in_parquet_do_not_get_each_others_arguments(data, tmp_path):
    datasets.Dataset.from_list([tool_chat(0, spell=dict), tool_chat(1, spell=dict)]).to_parquet(tmp_path / "a.parquet")
    assert '{"sum": "0+3"}' in data.trained(dataset_name=str(tmp_path / "a.parquet"), **ASSISTANT)[0][0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "deepseekv3", "gptoss"])
def test_real_templates_that_render_tool_calls_are_not_blamed(data, tmp_path, name):
    (tmp_path / "t.jinja").write_text(getattr(chat_template_utils, f"{name}_chat_template"))
    row = tool_chat(1) | {"tools": None} if name == "deepseekv3" else tool_chat(1)  # which has no place for them
    result = data.preview([row], chat_template_path=str(tmp_path / "t.jinja"))
    assert [finding.message for finding in result.findings if finding.severity == "error"] == []
    assert '"b": 0.3' in "".join(span.text for span in result.rows[0].spans)


@pytest.mark.parametrize("content", ["", None])
def test_a_template_that_ignores_tool_calls(data, content):
    given = [chat(0), tool_chat(1, content), tool_chat(2, content)]
    errors = [finding for finding in data.preview(given, "smollm2").findings if finding.severity == "error"]
    assert [(error.code, error.file, error.line) for error in errors] == [
        ("data-template-drops", str(data.folder / "rows.jsonl"), 2)
    ] * 2
    assert "leaves out its `tools`" in errors[1].message
    assert f"template of {data.models['smollm2']} leaves out its tool calls" in errors[0].message
    assert "2 of the 3 training rows: also line 3" in errors[0].message
    accepted = data.preview(given, "smollm2", dataset_accept=["data-template-drops"]).findings
    assert "error" not in {finding.severity for finding in accepted}


def with_template(data, template, given, **options):
    (data.folder / "t.jinja").write_text(template)
    return data.findings(given, "base", chat_template_path=str(data.folder / "t.jinja"), **options)


def test_other_content_that_a_template_drops(data):
    no_system = "{% for m in messages if m.role != 'system' %}{{ m.content }}<|end|>{% endfor %}"
    dropped = with_template(data, no_system, [rows.sharegpt(0)])["data-template-drops"]
    assert (dropped.severity, "role system" in dropped.message, "t.jinja" in dropped.message) == ("error", True, True)
    thought = data.findings([{"messages": [user("Q"), assistant("A") | {"reasoning_content": "Hm"}]}])
    assert "reasoning" in thought["data-template-drops"].message


def test_templates_that_cannot_do_what_is_asked(data):
    assert "data-no-end-of-turn" in with_template(data, "{% for m in messages %}{{ m.content }} {% endfor %}", CHATS)
    counting = "{% for m in messages %}{{ loop.revindex }}{{ m.content | length }} {{ m.content }}<|end|>{% endfor %}"
    assert "chat-template-unmarked" in with_template(data, counting, CHATS, **ASSISTANT)
    refusal = with_template(data, "{{ raise_exception('Roles must alternate') }}", CHATS)["data-invalid"]
    assert (refusal.line, "Roles must alternate" in refusal.message) == (1, True)


def test_a_base_model(data, tmp_path):
    missing = data.findings([rows.sharegpt(0)], "base")["chat-template-missing"]
    assert (missing.severity, "chat_template_path" in missing.fix) == ("error", True)
    spans = data.preview([rows.alpaca(1)], "base").rows[0].spans
    assert [span.text for span in spans] == ["### Instruction:\nAdd 3.\n\n1\n\n### Response:\n", "It is 4.<|end|>"]
    cloned = {"chat_template_path": data.models["marked"], **ASSISTANT}
    ours = data.preview(CHATS, "base", **cloned).splits["train"].rows
    assert tokens(ours) == stock_tokens(data.models["base"], CHATS, tmp_path, **cloned)


def pairs(long, short):
    return [
        {"prompt": "p" * length, "completion": f"c{index}"} for index, length in enumerate([40] * long + [3] * short)
    ]


@pytest.mark.parametrize("packing", [False, True])
def test_max_length_that_leaves_few_rows(data, packing):
    few = data.findings(pairs(46, 2), max_length=16, packing=packing)["data-rows-dropped"]
    assert (few.severity, "46 of the 48 training rows" in few.message, "max_length (16)" in few.message) == (
        "error",
        True,
        True,
    )
    assert data.findings(pairs(2, 46), max_length=16, packing=packing)["data-rows-dropped"].severity == "warning"


def test_max_length_that_leaves_no_evaluation_rows_cannot_be_accepted(data, tmp_path):
    write_rows(tmp_path / "d/train.jsonl", pairs(0, 4))
    write_rows(tmp_path / "d/test.jsonl", pairs(3, 0))
    options = {"max_length": 16, "eval_strategy": "epoch", "dataset_accept": "data-rows-dropped"}
    none = data.findings(dataset_name=str(tmp_path / "d"), **options)["data-no-rows"]
    assert (none.severity, none.file) == ("error", str(tmp_path / "d/test.jsonl"))
    assert "3 evaluation rows" in none.message


def test_counts(data):
    given = [{"prompt": "p" * length, "completion": "ccc"} for length in (2, 4, 8, 20)]
    report = data.preview(given, max_length=10).splits["train"].report
    assert report.counts == Counts(
        rows=4, rows_cut=1, rows_dropped=1, tokens=24, tokens_lost=26, trained_tokens=10, sequences=3
    )
    assert report.lengths == {6: 1, 8: 1, 12: 1, 24: 1}


@pytest.mark.parametrize(
    ("given", "options", "code", "severity"),
    [
        ([PAIRS[0], {"prompt": "Q", "completion": " "}], {}, "data-nothing-to-learn", "warning"),
        ([chat(0), {"messages": [user("Q")]}], ASSISTANT, "data-nothing-to-learn", "warning"),
        (
            [chat(0), {"messages": [{"role": "usr", "content": "Q"}, assistant("A")]}],
            {},
            "data-role-unknown",
            "warning",
        ),
        ([{"input_ids": [5, 6]}, {"input_ids": [5, 9999]}], {}, "data-invalid", "error"),
        ([{"input_ids": [5, 6]}, {"input_ids": [5, 6], "labels": [5]}], {}, "data-invalid", "error"),
    ],
)
def test_a_rows_fault_has_its_line(data, given, options, code, severity):
    assert [(f.code, f.severity, f.line) for f in data.preview(given, **options).findings] == [(code, severity, 2)]


def test_assistant_only_loss_on_plain_text_is_refused(data):
    assert data.findings(TEXT, **ASSISTANT)["data-not-conversational"].severity == "error"


def test_overlap_with_the_evaluation_split_in_any_form(data, tmp_path):
    write_rows(tmp_path / "d/train.jsonl", map(rows.sharegpt, range(5)))
    write_rows(tmp_path / "d/test.jsonl", map(rows.sharegpt_converted, (7, 3, 8)))
    overlap = data.findings(dataset_name=str(tmp_path / "d"), eval_strategy="epoch")["data-overlap"]
    assert (overlap.file, overlap.line) == (str(tmp_path / "d/test.jsonl"), 2)


def test_several_processes_give_what_one_does(data, data_cache, monkeypatch):
    monkeypatch.setattr(preparing, "CHUNK_BYTES", 100)
    results = []
    for processes in (1, 2):
        prepared = data.preview(pairs(9, 30), max_length=16, dataset_num_proc=processes).splits["train"]
        results.append((tokens(prepared.rows), prepared.report, prepared.digests.tolist()))
        shutil.rmtree(data_cache)
    assert results[0] == results[1]


def test_the_cache_goes_by_content(data, tmp_path, data_cache):
    def entries(**train):
        data.preview(**{"dataset_name": str(tmp_path / "rows.jsonl")} | train)
        return len(list(data_cache.glob("tokens-*/")))

    write_rows(tmp_path / "rows.jsonl", CHATS)
    assert entries() == 1
    copy = shutil.copytree(data.models["marked"], tmp_path / "model")
    assert entries(dataset_name=write_rows(tmp_path / "moved.jsonl", CHATS), model=str(copy), learning_rate=1) == 1
    assert entries(model="unmarked") == 2
    assert entries(**ASSISTANT) == 3
    assert entries(max_length=40) == 4
    write_rows(tmp_path / "rows.jsonl", CHATS[::-1])
    assert entries() == 5
