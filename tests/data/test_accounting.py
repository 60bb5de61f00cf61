"""Nothing in a row is ignored by accident, and `mnlaunch data` says how the rows were read."""

import json

import datasets
import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.data import accounting
from mnlaunch.data.cells import MAX_TEXT, BadRow
from mnlaunch.data.formats import Standardizer
from tests.support.data import TOOLS, alpaca, assistant, chat, load, user, write_rows

CHAT = {"messages": [user("Which river runs through Bern?"), assistant("The Aare.")]}
TEXT = {"text": "Bern lies on the Aare."}
IDS = {"input_ids": [5, 6, 7, 8]}


def faults(row):
    standard = Standardizer(pairs=False, text_field="text")
    return accounting.account_for(*standard(row), standard)


@pytest.mark.parametrize(
    "row",
    [
        CHAT | {"id": "a 1", "score": 0.5, "audios": [], "note": "", "questionType": "Open, with no choices given."},
        CHAT | {"grade": "very good", "crawl": "https://example.org/a", "extra": {"flags": ["x"], "url": "a b c d e"}},
        CHAT | {"prompt": "Which river runs\nthrough Bern? ", "label": True},
        CHAT | {"text": "<user>Which river runs through Bern?<bot>The Aare."},
        CHAT | {"chosen": CHAT["messages"], "rejected": [assistant("The Nile, of course.")]},
        TEXT | {"label": 0, "title": "The rivers of the Swiss plateau"},
        CHAT | {"score_chosen": 8.5, "rating_of_answer": "4", "tool_choice": "auto", "weight": "1.0", "loss": 0.7},
        CHAT | {"source": "A forum on the rivers", "task": "Open question", "country_code": "CH", "correct": 0},
        IDS | {"position_ids": [1, 0, 1, 2], "loss_mask": [0.0, 0.0, 1.0, 1.0], "weights": [1, 1, 1, 1], "label": 3},
    ],
)
def test_metadata_and_copies_may_go_unused(row):
    assert faults(row) == []


@pytest.mark.parametrize(
    ("row", "column"),
    [
        (CHAT | {"audios": ["a.wav"]}, "audios"),
        (CHAT | {"video_path": "a.mp4"}, "video_path"),
        (CHAT | {"history": [["And Graz?", "The Mur."]]}, "history"),
        (CHAT | {"backstory": "You steer a ferry."}, "backstory"),
        (CHAT | {"背景": "你是一位渡船的船长，请用船长的口气回答"}, "背景"),
        (CHAT | {"extra": {"context": "Ferries"}}, "extra"),
        ({"system": "Be brief.", "messages": [{"role": "system", "content": "Be kind."}, *CHAT["messages"]]}, "system"),
        (TEXT | {"answer": 42}, "answer"),
        (TEXT | {"full": "Bern lies on the Aare. Graz lies on the Mur."}, "full"),
        (TEXT | {"tools": TOOLS}, "tools"),
        ({"question": "Which?", "choices": ["Aare", "Mur"], "answer": "A"}, "choices"),
        ({"instruction": "Translate.", "source": "Fluss", "target": "River"}, "source"),
        ({"question": "Which?", "A": "Aare", "B": "Mur"}, "B"),
        ({"question": "Which?", "option_a": "Mur", "answer": "A"}, "option_a"),
        (TEXT | {"sql": "SELECT 1"}, "sql"),
        (CHAT | {"task": "Answer as a ferry captain would, and keep it short."}, "task"),
        (CHAT | {"loss_mask": [0, 1]}, "loss_mask"),
        (CHAT | {"weight": 0.5}, "weight"),
        (CHAT | {"mask": "User"}, "mask"),
        (CHAT | {"masked": True}, "masked"),
        ({"messages": [*CHAT["messages"], user("Is it cold? Say yes or no.")], "response": "yes"}, "response"),
        ({"text": "A delight. Sentiment (positive/negative):", "target": "positive"}, "target"),
        ({"question": "Which is prime?", "choices": [4, 6, 7], "answer": 2}, "choices"),
        ({"question": "Which is larger?", "options": {"A": 10, "B": 25}, "answer": "B"}, "options"),
        ({"question": "Which?", "opa": "Vitamin C", "answer": "a"}, "opa"),
        ({"instruction": "Translate.", "source": "Guten Morgen, mein Freund.", "output": "Morning."}, "source"),
        (IDS | {"label": [-100, 6, 7, 8]}, "label"),
        (IDS | {"assistant_tokens_mask": [0, 0, 1, 1]}, "assistant_tokens_mask"),
        (IDS | {"assistant_masks": [0, 1, 1, 1], "loss_mask": [0, 0, 1, 1]}, "loss_mask"),
        (IDS | {"position_ids": [0, 1, 0, 1]}, "position_ids"),
    ],
)
def test_a_column_that_would_be_lost_is_an_error(row, column):
    [fault] = faults(row)
    assert (fault.code, fault.severity, fault.what.split()[2]) == ("data-column-unread", "error", column)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (CHAT | {"label": False}, "not to be imitated"),
        ({"prompt": "Q", "completion": "A", "Label": "FALSE"}, "not to be imitated"),
        (alpaca(1) | {"kto_tag": False}, "not to be imitated"),
        ({"messages": [user([{"type": "input_audio", "input_audio": {}}]), assistant("A wren.")]}, "sound"),
        (alpaca(1) | {"is_correct": False}, "not to be imitated"),
        ({"text": "a" * (MAX_TEXT + 1)}, "limit of 4 MiB"),
        ({"text": "水" * (MAX_TEXT // 2)}, "limit of 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_that_must_not_be_trained(row, said):
    with pytest.raises(BadRow, match=said):
        faults(row)


def test_a_saved_table_is_checked_too_and_the_error_can_be_accepted(data, tmp_path):
    datasets.Dataset.from_list([CHAT | {"persona": "Captain"}]).save_to_disk(tmp_path / "saved")
    source = {"dataset_name": str(tmp_path / "saved")}
    assert data.findings(**source)["data-column-unread"].severity == "error"
    assert data.findings(**source, dataset_accept="data-column-unread")["data-column-unread"].severity == "warning"
    assert data.findings(datasets=[{"path": source["dataset_name"], "columns": ["messages"]}]) == {}


def test_rows_that_mostly_have_no_answer_are_an_error(data):
    rows = [CHAT, *[{"messages": [user("What is 1 plus 2?")], "ground_truth": "3"}] * 2]
    code = "data-nothing-to-learn"
    assert data.findings(rows)[code].severity == "error"
    assert data.findings(rows, dataset_accept=code)[code].severity == "warning"


def test_a_script_gets_the_columns_and_rows_that_it_may_still_map_or_filter(tmp_path):
    rows = [CHAT | {"persona": "Captain", "label": False}]
    assert load(write_rows(tmp_path / "a.jsonl", rows))[0].to_list() == rows


def test_the_command_says_how_each_data_set_was_read(data, tmp_path):
    sources = {
        "qa": {"id": 1, "Question": "Q", "Answer": "A"},
        "plain": {"prompt": "Q", "completion": "A"},
        "both": {"instruction": "Q", "output": "A", "text": "Q: A"},
        "chat": chat(0),
    }
    job_file = data.job_file(datasets=[write_rows(tmp_path / f"{name}.jsonl", [row]) for name, row in sources.items()])
    shown = CliRunner().invoke(app, ["data", job_file]).stdout
    assert (
        "Read as question and answer (Question and Answer). The chat template is applied.\n  Unused columns: id."
        in shown
    )
    report = json.loads(CliRunner().invoke(app, ["data", job_file, "--json"]).stdout)
    assert [(source["form"], source["chat_template"], source["unused_columns"]) for source in report["sources"]] == [
        ("question and answer", True, ["id"]),
        ("prompt and completion", False, []),
        ("text", False, ["instruction", "output"]),
        ("messages", True, []),
    ]
    notes = [(finding["code"], finding["file"]) for finding in report["findings"]]
    assert notes == [("data-template-unused", str(tmp_path / f"{name}.jsonl")) for name in ("plain", "both")]


@pytest.mark.parametrize(
    "row",
    [
        CHAT | {"trainable": False},
        TEXT | {"train": False},
        {"messages": [user("Where?"), assistant("There.") | {"label": 0}]},
        {"messages": [user("Where?"), assistant("There.") | {"ignore": "true"}]},
        {"messages": [user("Where?"), assistant("There.") | {"metadata": {"weight": 0}}]},
    ],
)
def test_a_mark_in_another_spelling_or_place_is_not_passed_over(row):
    with pytest.raises(BadRow, match="not to be"):
        faults(row)
