"""Job files as people write them: what is read, and what each mistake is told."""

import json
from importlib.resources import files
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.findings import UsageError
from mnlaunch.job.load import job_from, layout_of, load_job
from mnlaunch.job.schema import Job, keys_of, section_of

ROOT = Path(__file__).parents[2]
TEMPLATE = files("mnlaunch.job").joinpath("template.yaml").read_text()
TRAIN = "train:\n  model_name_or_path: m\n  dataset_name: d\n"
TOKEN = "hf_" + "a1B2" * 9
KEYS = [
    f"{home}.{name}".rstrip(".")
    for home in keys_of(Job)
    for name in (keys_of(section_of(Job, home)) if section_of(Job, home) else [""])
]


@pytest.fixture
def load(tmp_path):
    def read(content, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(path, overrides)

    return read


@pytest.fixture
def refused(load):
    def read(content, *overrides):
        with pytest.raises(UsageError) as failure:
            load(content, *overrides)
        return failure.value.findings

    return read


def test_the_template_is_a_valid_job(load):
    job = load(TEMPLATE)
    assert (job.name, job.batch.global_, job.train["learning_rate"]) == ("smol-sft", 32, 2e-5)
    assert layout_of(job, 2, 4).accumulation == 4


@pytest.mark.parametrize("key", KEYS)
def test_every_key_is_in_the_template_and_the_manual(key):
    assert f"{key.rpartition('.')[2]}:" in TEMPLATE
    assert f"`{key}`" in (ROOT / "docs/job-file.md").read_text()


SAVED = {
    "bom": TEMPLATE.encode("utf-8-sig"),
    "crlf": TEMPLATE.replace("\n", "\r\n"),
    "cr": TEMPLATE.replace("\n", "\r"),
    "utf-16": TEMPLATE.encode("utf-16"),
    "utf-16 without a mark": TEMPLATE.encode("utf-16-be"),
    "quoted numbers": TEMPLATE.replace("32 ", '"32" ').replace("2e-5", "'2e-5'").replace("tp: 1", "tp: '1'"),
    "capitals": TEMPLATE.replace("parallel:", "Parallel:")
    .replace("zero_stage", "Zero-Stage")
    .replace("bf16 ", "BF16 "),
    "synonyms": TEMPLATE.replace("bf16 ", "bfloat16 ").replace("offload: none", "offload: false"),
    "auto": TEMPLATE.replace("# nodes: 2", "nodes: auto").replace("# master_addr: node-a", "master_addr: auto"),
    "empty keys": TEMPLATE.replace("{}", "").replace("script: null", "script:"),
    "old option names": TEMPLATE.replace("max_length", "max_seq_length"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_saved_another_way_is_the_same_job(load, content):
    assert load(content).model_dump() == load(TEMPLATE).model_dump()


def test_a_file_in_another_encoding_is_refused_with_the_fix(load):
    with pytest.raises(UsageError) as failure:
        load(f"# café\n{TEMPLATE}".encode("cp1252"))
    [finding] = failure.value.findings
    assert (finding.code, finding.fix) == ("file-unreadable", "save it as UTF-8.")
    assert finding.message.startswith("It is not UTF-8 text")


# What follows TRAIN's three lines; the finding's code and line; a part of its text.
MISTAKES = [
    ("paralel:\n  tp: 2", "unknown-key", 4, "did you mean parallel?"),
    ("parallel:\n  zero_stag: 2", "unknown-key", 5, "did you mean zero_stage?"),
    ("parallel:\n  tensor_parallel: 2", "unknown-key", 5, "did you mean tp?"),
    ("num_machines: 2", "unknown-key", 4, "`nodes`, indented under `cluster`"),
    ("parallel.tp: 2", "unknown-key", 4, "`tp`, indented under `parallel`"),
    ("learning_rate: 1", "unknown-key", 4, "move it under `train`"),
    ("  precision: bf16", "unknown-key", 4, "move it to the top level"),
    ("  lerning_rate: 1", "unknown-key", 4, "did you mean learning_rate?"),
    ("  epochs: 1", "unknown-key", 4, "did you mean num_train_epochs?"),
    ("  learning_rate: 2,5e-5", "invalid-value", 4, "give a number"),
    ("  output_dir: $SCRATCH/run", "invalid-value", 4, "--set"),
    ("  max_length: 1\n  max_seq_length: 2", "duplicate-key", 5, "max_length"),
    ("name: a\nname: b", "duplicate-key", 5, "line 4"),
    ("parallel:\n  tp:2", "invalid-value", 4, "a colon and a space"),
    ("parallel:\n  tp: true", "invalid-value", 5, "a number"),
    ("parallel:\n  zero_stage: 4", "invalid-value", 5, "3"),
    ("precision: “bf16”", "invalid-value", 4, "typographic quotes"),
    ("supervise:\n  stall_timeout: 10m", "invalid-value", 5, "seconds"),
    ("deepspeed: ds.json", "invalid-value", 4, "init --from"),
    ("parallel:\n\ttp: 2", "syntax-error", 5, "tab"),
    ("parallel:\n\xa0\xa0tp: 2", "syntax-error", 5, "no-break space"),
    ("```", "syntax-error", 4, "Markdown"),
    ("name: 'a\nprecision: bf16", "syntax-error", 4, "quote is left open"),
    ("  per_device_train_batch_size: 4", "contradiction", 4, "batch.micro makes it 1"),
    ("  per-device-train-batch-size: 4\nscript: a.py", "contradiction", 4, "batch.micro makes it 1"),
    ("  fp16: true", "contradiction", 4, "precision"),
    ("  dtype: float16", "contradiction", 4, "precision is bf16"),
    ("  deepspeed: ds.json", "contradiction", 4, "top-level `deepspeed`"),
    ("deepspeed:\n  zero_optimization:\n    stage: 2", "contradiction", 6, "parallel.zero_stage makes it 3"),
    ("deepspeed:\n  zero_optimization:\n    cpu_offload: true", "contradiction", 6, "parallel.offload"),
    ("parallel: {zero_stage: 2, offload: all}", "contradiction", 4, "zero_stage to 3"),
    ("parallel: {sequence_parallel: true}", "contradiction", 4, "tp is 1"),
    ("env:\n  WORLD_SIZE: 4", "contradiction", 5, "cluster.nodes"),
    ("batch: {global: 30, micro: 4}", "batch-indivisible", 4, "use 28 or 32"),
    (
        "cluster: {nodes: 2, procs_per_node: 2}\nbatch: {global: 30, micro: 2}",
        *("batch-indivisible", 5, "(30) is not a multiple of micro (2) x dp (4) = 8.\n  Fix: use 24 or 32"),
    ),
    ("cluster: {nodes: 2, procs_per_node: 4}\nparallel: {tp: 3}", "tp-indivisible", 5, "use 2 or 4"),
]


@pytest.mark.parametrize(("text", "code", "line", "words"), MISTAKES)
def test_a_mistake_gets_one_finding_with_its_line_and_fix(refused, text, code, line, words):
    [finding] = refused(f"{TRAIN}{text}\n")
    assert (finding.code, Path(finding.file).name, finding.line) == (code, "job.yaml", line)
    assert words in str(finding)


def test_all_problems_are_reported_at_once_in_order(refused):
    text = (
        "  lr: 1\ncluster: {nodes: 2, procs_per_node: 4, colour: 1}\nparallel: {tp: 3}\nbatch: {global: 3, micro: 2}\n"
    )
    found = [(item.code, item.line) for item in refused(f"{TRAIN}{text}precision: int4\n")]
    codes = ["unknown-key", "unknown-key", "tp-indivisible", "batch-indivisible", "invalid-value"]
    assert found == list(zip(codes, range(4, 9), strict=True))


def test_a_misspelt_key_is_not_also_missing(refused):
    assert [item.code for item in refused("train:\n  model: m\ndataset_name: d\n")] == ["unknown-key"] * 2
    assert [item.code for item in refused("")] == ["missing-key"] * 2


def test_an_accelerate_config_is_recognised(refused):
    [finding] = refused("distributed_type: DEEPSPEED\nnum_machines: 2\n")
    assert "init --from" in finding.fix


def test_accumulation_is_checked_once_the_size_is_known(load):
    job = load(f"{TRAIN}  gradient_accumulation_steps: 4\nbatch: {{global: 32}}\n")
    assert layout_of(job, 2, 4).accumulation == 4
    with pytest.raises(UsageError, match=r"batch\.global makes it 8"):
        layout_of(job, 1, 4)


def test_text_stays_as_typed(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    more = "  run_name: 1.10\n  output_dir: ~/run\n  eval_strategy: no\n"
    job = load(f"{TRAIN}{more}env: {{A: true, B: 010, C: $HOME}}\nslurm: {{time: 12:00:00, account: 1.10}}\n")
    assert [job.train[key] for key in ("run_name", "output_dir", "eval_strategy")] == ["1.10", "/home/me/run", "no"]
    assert (job.env, job.slurm) == ({"A": "true", "B": "010", "C": "$HOME"}, {"time": "12:00:00", "account": "1.10"})
    assert load("script: a.py\ntrain: {my-tag: 1.10, rate: 1e-4}").train == {"my-tag": "1.10", "rate": 1e-4}


@pytest.mark.parametrize(
    "text",
    [
        f"  hub_token: {TOKEN}",
        f"  run_name: {TOKEN}",
        f"env: {{HF_TOKEN: {TOKEN}}}",
        f"env: {{PROXY: 'http://me:{TOKEN[3:]}@host'}}",
        f"slurm: {{setup: [export X={TOKEN}]}}",
        f"precision: {TOKEN}",
        f"  seed: {TOKEN}",
    ],
)
def test_a_secret_is_refused_and_not_shown(refused, text):
    assert TOKEN[3:].lower() not in "".join(map(str, refused(f"{TRAIN}{text}\n"))).lower()


def test_overrides_win_over_the_file(load):
    sets = ["Parallel.TP=2", "train.max_seq_length=8", "batch.global=", "env.A=a: b #c", "cluster.hosts=[a, b]"]
    job = load(TEMPLATE, *sets, "train.run_name=1.10")
    assert (job.parallel.tp, job.train["max_length"], job.batch.global_) == (2, 8, None)
    assert (job.env, job.cluster.hosts, job.train["run_name"]) == ({"A": "a: b #c"}, ["a", "b"], "1.10")


@pytest.mark.parametrize("override", ["parallel.tp", "parallel.tp=x", "paralel.tp=2", "tp=2", "train.x.y=1", "env.A=["])
def test_a_bad_override_is_blamed_on_the_command_line(refused, override):
    assert [(item.file, item.line) for item in refused(TEMPLATE, override)] == [("command line", None)]


EXTREME = {
    "large": "a" * (2 << 20),
    "deep": "[" * 100_000,
    "aliases": "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
    "itself": "a: &a [*a]",
    "many keys": "".join(f"Key{n}: 1\n" for n in range(20_000)),
    "many options": "train:\n" + "".join(f"  key{n}: 1\n" for n in range(20_000)),
    "binary": bytes(range(256)),
    "long number": "parallel: {tp: " + "9" * 10_000 + "}",
}


@pytest.mark.parametrize("content", EXTREME.values(), ids=EXTREME)
def test_a_file_far_past_real_use_is_refused_in_a_short_message(refused, content):
    findings = refused(content)
    assert len("".join(map(str, findings))) < 100_000


SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 70_000) | st.floats() | st.sampled_from(["auto", "2", "all", "", "é\n"])
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)
PATHS = [
    *KEYS,
    "cluster",
    "batch",
    "train.seed",
    "train.bf16",
    "train.dtype",
    "deepspeed.bf16",
    "deepspeed.bf16.enabled",
    "env.A",
]


@given(st.dictionaries(st.sampled_from(PATHS), VALUES, max_size=3))
def test_any_values_give_findings_or_a_job_that_loads_back_the_same(values):
    try:
        job = load_job(None, [f"{key}={json.dumps(value)}" for key, value in values.items()], trains=False)
    except UsageError as failure:
        assert all(finding.fix for finding in failure.findings)
    else:
        assert job_from(job.model_dump(), trains=False).model_dump() == job.model_dump()
