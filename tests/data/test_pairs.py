"""Preference rows get stock TRL's tokens, from every form that people keep them in."""

import json

import datasets
import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.data.cells import BadRow
from mnlaunch.data.formats import Standardizer
from mnlaunch.data.preview import preview
from mnlaunch.data.table import PAIR_COLUMNS
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from tests.support.data import assistant, user

standard_pair = Standardizer(pairs=True, text_field="text")

NUMBERS = range(7)
TEXT = [{"prompt": "1+" * n + "1 is", "chosen": f" {n + 1}.", "rejected": " No idea" + "!" * n} for n in NUMBERS]
IMPLICIT = [{name: row["prompt"] + row[name] for name in ("chosen", "rejected")} for row in TEXT]
CHAT = {"prompt": [user("Hi")], "chosen": [assistant("Hello")], "rejected": [assistant("Go away")]}
WHOLE = {name: CHAT["prompt"] + CHAT[name] for name in ("chosen", "rejected")}


def previewed(data, rows, **train):
    return preview(job_from({"method": "dpo", "train": data.train(rows, **train)}), 3)


def tokens(dataset):
    return [[row[name] for name in PAIR_COLUMNS] for row in dataset]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (TEXT, {"max_length": 12}),
        (IMPLICIT, {"max_length": 9, "truncation_mode": "keep_end"}),
        ([CHAT], {}),
        ([WHOLE], {}),
    ],
    ids=["text", "implicit", "chat", "whole chats"],
)
def test_tokens_are_stock_trls(data, tmp_path, rows, options):
    args = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, **options)
    stock = trl.DPOTrainer(data.models["marked"], args=args, train_dataset=datasets.Dataset.from_list(rows))
    assert tokens(previewed(data, rows, **options).splits["train"].rows) == tokens(stock.train_dataset)


@pytest.mark.parametrize(
    "row",
    [
        WHOLE,
        {**WHOLE, "prompt": "Hi", "messages": WHOLE["chosen"]},
        {**CHAT, "prompt": "Hi"},
        {**CHAT, "chosen": "Hello", "rejected": "Go away"},
        {name.title(): json.dumps(value) for name, value in CHAT.items()},
        {"instruction": "Hi", "input": "", "chosen": "Hello", "rejected": "Go away"},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Hello"},
            "rejected": {"from": "gpt", "value": "Go away"},
        },
        {"input": {"messages": CHAT["prompt"]}, "preferred_output": CHAT["chosen"], "non_preferred_output": "Go away"},
        {f"{name}_messages": messages for name, messages in WHOLE.items()},
        {"system": "", "question": "Hi", "chosen": "Hello", "rejected": "Go away"},
        {"messages": WHOLE["chosen"], "rejected_response": "Go away"},
        {"query": "Hi", "response": "Hello", "rejected_response": "Go away"},
    ],
    ids=",".join,
)
def test_other_forms_become_trls(row):
    form, converted = standard_pair(row)
    assert (form, {name: converted[name] for name in CHAT}) == ("preference messages", CHAT)
    assert standard_pair(converted) == (form, converted)


def test_a_prompt_that_the_two_conversations_lack_is_not_dropped():
    with pytest.raises(BadRow, match="its prompt has text that is not in"):
        standard_pair({**WHOLE, "prompt": "Be kind."})


TURNS = st.builds(user, st.text(max_size=2)) | st.builds(assistant, st.text(max_size=2))
VALUES = st.none() | st.integers() | st.text("ab {[", max_size=4) | TURNS | st.lists(TURNS, max_size=3)


@given(st.fixed_dictionaries({"chosen": VALUES, "rejected": VALUES}, optional={"prompt": VALUES, "messages": VALUES}))
def test_a_row_is_refused_or_stays_as_it_was_made(row):
    """The rows are brought into form when they are read, and again when they are tokenized."""
    try:
        form, converted = standard_pair(row)
    except BadRow:
        return
    assert standard_pair(converted) == (form, converted)
    assert len({type(converted[name]) for name in CHAT}) == 1


def test_cut_dropped_and_equal_pairs_are_reported_at_their_lines(data):
    result = previewed(data, [*TEXT, {**TEXT[0], "rejected": TEXT[0]["chosen"]}], max_length=14)
    lines = {finding.code: finding.line for finding in result.findings}
    assert lines == {"data-rows-cut": 2, "data-rows-dropped": 6, "data-nothing-to-learn": 8}
    assert result.splits["train"].report.counts.sequences == 6


def test_rows_of_the_other_method_name_the_setting(data):
    with pytest.raises(Failure, match="Row 2: it has no rejected") as refusal:
        previewed(data, [TEXT[0], {"prompt": "a", "chosen": "b"}])
    assert refusal.value.findings[0].line == 2
    with pytest.raises(Failure, match="set `method: dpo`"):
        data.preview(TEXT)


def test_the_command_shows_both_answers(data):
    command = ["data", data.job_file(TEXT), "--set=method=dpo"]
    assert "chosen:\n1 is⟦ 1.<|end|>⟧\nrejected:\n1 is⟦ No idea<|end|>⟧" in CliRunner().invoke(app, command).stdout
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert report["examples"][0]["rejected_spans"][-1] == {"text": " No idea<|end|>", "trained": True}
    figures = report["splits"]["train"]
    trained = sum(len(row["chosen"] + row["rejected"]) + 2 for row in TEXT)
    assert (figures["steps_per_epoch"], figures["trained_tokens"]) == (2, trained)
