"""The defaults lose no token, a max_length is obeyed, and a stored run keeps the rules that it began with."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from typer.testing import CliRunner

from mnlaunch.artifacts import row_rules
from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.cli.app import app
from mnlaunch.data.context import Context, context_of
from mnlaunch.data.preview import preview
from mnlaunch.job.load import job_from, load_job

CONTEXT = 2000


@pytest.fixture
def model(tmp_path, chat_models):
    folder = shutil.copytree(chat_models["marked"], tmp_path / "model")
    config = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return str(folder)


def examples(*lengths):
    """Rows of these numbers of tokens, the end token included."""
    return [{"prompt": "p", "completion": "c" * (length - 2)} for length in lengths]


def texts(*lengths):
    return [{"text": "t" * (length - 1)} for length in lengths]


def lengths_in(result):
    return sorted(len(row["input_ids"]) for row in result.splits["train"].rows)


def codes(result):
    return [(finding.code, finding.severity) for finding in result.findings]


def test_without_max_length_no_row_is_cut(data, model):
    result = data.preview(examples(10, 1500, CONTEXT), model)
    assert (codes(result), lengths_in(result)) == ([], [10, 1500, CONTEXT])


def test_without_max_length_no_pair_is_cut_or_dropped(data, model):
    train = data.train([{"prompt": "p" * 1500, "chosen": "a", "rejected": "b"}], model)
    result = preview(job_from({"method": "dpo", "train": train}), 0)
    assert (codes(result), result.splits["train"].report.counts.tokens) == ([], 2 * 1502)


@pytest.mark.parametrize("packing", [False, True])
def test_a_row_past_the_context_is_an_error_unless_the_job_allows_it(data, model, packing):
    rows = examples(10, CONTEXT + 1)
    (finding,) = data.preview(rows, model, packing=packing).findings
    assert (finding.code, finding.severity, finding.line) == ("data-too-long", "error", 2)
    assert codes(data.preview(rows, model, packing=packing, max_length=4000)) == [("data-too-long", "warning")]


def test_a_pack_is_as_long_as_the_longest_row(data, model):
    result = data.preview(examples(700, 800, 1500), model, packing=True)
    assert (codes(result), lengths_in(result)) == ([], [1500, 1500])


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("options", "pack"), [({}, CONTEXT), ({"max_length": 64}, 64)])
def test_packed_text_keeps_all_its_tokens(data, model, options, pack, streaming):
    result = data.preview(texts(30, 500, 4500), model, packing=True, dataset_streaming=streaming, **options)
    lengths = lengths_in(result)
    assert (codes(result), sum(lengths), max(lengths)) == ([], 5030, pack)


@pytest.mark.parametrize(
    ("overlong", "finding", "lengths", "lost"),
    [
        ("cut", ("data-rows-cut", "warning"), [10, 20, 20], 30),
        ("drop", ("data-rows-dropped", "warning"), [10], 70),
        ("error", ("data-too-long", "error"), [10], 70),
    ],
)
@pytest.mark.parametrize("packing", [False, True])
def test_dataset_overlong(data, model, overlong, finding, lengths, lost, packing):
    result = data.preview(texts(10, 30, 40), model, max_length=20, dataset_overlong=overlong, packing=packing)
    assert (codes(result), lengths_in(result)) == ([finding], lengths)
    assert result.splits["train"].report.counts.tokens_lost == lost


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.GPT2Config(n_positions=1000), Context(1000, is_table=True)),
        (transformers.BloomConfig(), None),
        (transformers.T5Config(), None),
        (
            transformers.Qwen2Config(max_position_embeddings=100, rope_parameters={"rope_type": "yarn", "factor": 4.0}),
            Context(400, is_table=False),
        ),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_context(config, expected):
    assert context_of(config) == expected


def store_checkpoint(folder, **options):
    folder.mkdir(parents=True)
    Manifest(options=options).write(folder)
    return folder


def test_a_stored_run_keeps_its_length_and_its_packing(data, model, tmp_path):
    store_checkpoint(tmp_path / "out/checkpoint-3", max_length=1024)
    result = data.preview(texts(1500, 4500), model, packing=True, output_dir=str(tmp_path / "out"))
    assert lengths_in(result) == [1024, 1024]
    assert ("data-earlier-rules", "info") in codes(result)


def test_the_rules_are_those_of_the_checkpoint_that_is_resumed(tmp_path):
    old = store_checkpoint(tmp_path / "old/checkpoint-3")
    assert row_rules.of_run(old.parent, None, resumes_by_default=True) == row_rules.FIRST
    assert row_rules.of_run(old.parent, None, resumes_by_default=False) == row_rules.PRESENT
    assert row_rules.of_run(old.parent, False, resumes_by_default=True) == row_rules.PRESENT
    assert row_rules.of_run(tmp_path / "new", str(old), resumes_by_default=True) == row_rules.FIRST

    store_checkpoint(tmp_path / "new/checkpoint-3", dataset_rules=row_rules.PRESENT)
    damaged = store_checkpoint(tmp_path / "new/checkpoint-6")
    (damaged / "mnlaunch.json").write_text("{")
    assert row_rules.of_run(tmp_path / "new", str(old), resumes_by_default=True) == row_rules.PRESENT


def test_plan_sizes_from_the_data(data, model):
    job = data.job_file(examples(10, 1500), model)
    cluster = ["--set=cluster.nodes=1", "--set=cluster.procs_per_node=2", "--device-memory=80GB"]
    assert "x 755 tokens (the longest 1500) a step" in CliRunner().invoke(app, ["plan", job, *cluster]).output
    assert "x 64 tokens a step" in CliRunner().invoke(app, ["plan", job, *cluster, "--set=train.max_length=64"]).output


def test_plan_takes_the_lengths_that_data_has_seen_until_the_rows_change(data, model):
    job = data.job_file(examples(10, 50, 1500), model, max_length=120)
    plan = ["plan", job, "--set=cluster.nodes=1", "--set=cluster.procs_per_node=2", "--device-memory=80GB"]
    assert "x 120 tokens a step" in CliRunner().invoke(app, plan).output

    CliRunner().invoke(app, ["data", job], catch_exceptions=False)
    assert "x 60 tokens (the longest 120) a step" in CliRunner().invoke(app, plan).output
    assert "x 64 tokens a step" in CliRunner().invoke(app, [*plan, "--set=train.max_length=64"]).output

    with open(load_job(job).train["dataset_name"], "a") as rows:
        rows.write("\n")
    assert "x 120 tokens a step" in CliRunner().invoke(app, plan).output
