"""`mnlaunch data`, and the sample that `submit` checks."""

import json
import logging
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from mnlaunch.cli import data as command
from mnlaunch.cli.app import app
from mnlaunch.data import preview, progress
from tests.support.data import chat, tool_chat


def run(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


def test_it_shows_rows_lengths_and_counts_without_weights(data, tmp_path):
    model = shutil.copytree(data.models["marked"], tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [chat(number) for number in range(9)]
    rows[0]["messages"][0]["content"] = "[red]\x1b[2J"
    result = run("data", data.job_file(rows, str(model)), "--set", "train.assistant_only_loss=true")
    assert result.exit_code == 0
    assert "rows.jsonl:1, row 1" in result.stdout
    assert "[red]\\x1b[2J<|end|>\n<|start|>assistant\n⟦It is 3.<|end|>\n⟧" in result.stdout
    assert "█" in result.stdout
    assert ["steps", "per", "epoch", "3"] in [line.split() for line in result.stdout.splitlines()]


def test_json(data):
    rows = [{"prompt": "p" * length, "completion": "ccc"} for length in (2, 2, 8, 20)]
    result = run("data", data.job_file(rows, max_length=16, packing=True), "--json", "--rows", "1")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (0, True)
    found = [(finding["code"], finding["line"]) for finding in report["findings"]]
    assert found == [("data-rows-dropped", 4), ("data-template-unused", None)]
    assert sum(part["rows"] for part in report["splits"]["train"].pop("lengths")) == 4
    counts = {"rows": 4, "rows_cut": 0, "rows_dropped": 1, "tokens": 40, "trained_tokens": 12, "sequences": 3}
    counts |= {"tokens_lost": 24, "pack_length": 16}
    assert report["splits"] == {"train": counts | {"packing_efficiency": 40 / 48, "steps_per_epoch": 1}}
    spans = [{"text": "pp", "trained": False}, {"text": "ccc<|end|>", "trained": True}]
    assert report["examples"] == [{"file": str(data.folder / "rows.jsonl"), "line": 1, "row": 1, "spans": spans}]


def test_errors_exit_1(data):
    result = run("data", data.job_file([chat(0), {"messages": 1}]))
    assert (result.exit_code, "rows.jsonl:2" in result.stdout) == (1, True)
    result = run("data", data.job_file([chat(0)], "base"))
    assert (result.exit_code, "chat_template_path" in result.stdout) == (1, True)


def test_progress_is_shown_where_there_is_no_terminal(data, monkeypatch, caplog):
    monkeypatch.setattr(progress, "FIRST_LINE_SECONDS", 0)
    with caplog.at_level(logging.INFO, "mnlaunch"):
        data.preview([chat(0)])
    assert "Reading the data: 100%" in caplog.text
    assert "Tokenizing 1 rows: 100%" in caplog.text


@given(st.lists(st.integers(1, 100_000), min_size=1))
def test_each_length_is_in_one_bin(lengths):
    bins = preview.histogram(Counter(lengths))
    assert len(bins) <= preview.MOST_BINS
    assert [part.rows for part in bins] == [sum(part.shortest <= n <= part.longest for n in lengths) for part in bins]
    assert sum(part.rows for part in bins) == len(lengths)


def submit(job_file, *flags):
    return run("submit", job_file, "--dry-run", "--set", "cluster.nodes=1", "--set", "cluster.procs_per_node=1", *flags)


def test_submit_checks_a_sample(data, data_cache, monkeypatch):
    job_file = data.job_file([chat(0), chat(1), tool_chat(2)], "smollm2")
    result = submit(job_file)
    assert (result.exit_code, "rows.jsonl:3" in result.output, "#SBATCH" in result.output) == (1, True, False)
    assert submit(job_file, "--no-data-check").exit_code == 0
    monkeypatch.setattr(preview, "SAMPLE_ROWS", 2)
    assert submit(job_file).exit_code == 0
    assert not data_cache.exists()


def test_submit_does_not_refuse_for_a_share_that_only_a_sample_has(data, monkeypatch):
    job_file = data.job_file([{"prompt": "p" * 40, "completion": "c"}] * 3, max_length=8)
    assert submit(job_file).exit_code == 1
    monkeypatch.setattr(preview, "SAMPLE_ROWS", 2)
    result = submit(job_file)
    assert (result.exit_code, "2 of the 2 training rows in the sample" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("absent", "said"),
    [("data", "not on this machine"), ("library", "lacks not_installed"), ("model", "not tokenized")],
)
def test_submit_says_what_it_could_not_check(data, monkeypatch, absent, said):
    job_file = data.job_file([chat(0)], "no/such-model" if absent == "model" else "marked")
    if absent == "data":
        Path(data.folder, "rows.jsonl").unlink()
    if absent == "library":
        monkeypatch.setattr(command, "LIBRARIES", ("not_installed",))
    result = submit(job_file)
    assert (result.exit_code, "data-not-checked" in result.stderr, said in result.stderr) == (0, True, True)
