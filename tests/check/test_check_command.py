"""`mnlaunch check` as a user runs it: on shipped files, on files as editors save them, and on extreme ones."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.check.report import check_files
from mnlaunch.cli.app import app
from tests.support.configs import HEALTHY, write_files

ROOT = Path(__file__).parents[2]
TRL_CONFIGS = sorted(Path(find_spec("trl").origin).parent.glob("accelerate_configs/*.yaml"))
SHIPPED = sorted(
    path for glob in ("accelerate_configs/*", "ds_configs/*", "slurm/*", "sft/*.yaml") for path in ROOT.glob(glob)
)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def complaints(*files):
    return [str(item) for item in check_files(list(map(str, files))).findings if item.severity != "info"]


def test_trl_s_configs_are_clean():
    assert len(TRL_CONFIGS) >= 7
    assert complaints(*TRL_CONFIGS) == []


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_shipped_files_are_clean(path):
    assert complaints(path) == []


@pytest.mark.parametrize("parallel", ["{}", "{tp: 2}", "{tp: 4, zero_stage: 1}", "{offload: all}", "{zero_stage: 0}"])
def test_generated_files_are_clean_alone_and_together(tmp_path, parallel):
    job = f"cluster: {{nodes: 2, procs_per_node: 4}}\nparallel: {parallel}\nbatch: {{global: 32}}\nscript: a.py\n"
    Path("job.yaml").write_text(job)
    Path("a.py").write_text("from trl import SFTTrainer\nSFTTrainer().train()\n")
    assert run("generate", "job.yaml", "--out", "out").exit_code == 0
    files = sorted(Path("out").glob("[!.]*"))
    assert {"accelerate.yaml", "ds_config.json", "job.sbatch"} <= {file.name for file in files}
    assert not any(complaints(file) for file in files)
    assert complaints(*files) == complaints("job.yaml", *files) == []


def test_the_job_inside_a_generated_script_is_checked_at_its_line():
    Path("job.yaml").write_text("cluster: {nodes: 2, procs_per_node: 4}\nparallel: {tp: 2}\nscript: a.py\n")
    run("generate", "job.yaml", "--out", ".")
    text = Path("job.sbatch").read_text().replace("tp: 2", "tp: 3")
    Path("job.sbatch").write_text(text)
    [finding] = check_files(["job.sbatch"]).findings
    assert (finding.code, text.split("\n")[finding.line - 1].strip()) == ("tp-indivisible", "tp: 3")


def test_exit_status_and_output(tmp_path):
    write_files(tmp_path)
    assert (run("check", "train.sbatch").exit_code, run("check", "train.sbatch").output) == (
        0,
        "3 files read: no errors, no warnings.\n",
    )
    write_files(tmp_path, ("ds.json", ": 64", ": 32"), ("job.yaml", "", "parallel: {tp: 0}\n"))
    text, as_json = run("check", "train.sbatch"), run("check", "--json", "train.sbatch")
    assert text.exit_code == as_json.exit_code == 1
    assert "ds.json:4" in text.output and "Fix: " in text.output
    verdict = json.loads(as_json.stdout)
    assert (verdict["ok"], verdict["findings"][0]["line"], verdict["files"]["ds.json"]) == (False, 4, "deepspeed")
    assert [run("check", file).exit_code for file in ("job.yaml", "absent.json", ".")] == [2, 2, 2]


def test_it_imports_no_torch(tmp_path):
    write_files(tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "mnlaunch", "check", "train.sbatch"]
    result = subprocess.run(
        command, capture_output=True, text=True, check=True, env={**os.environ, "PYTHONPATH": str(ROOT)}
    )
    assert " torch\n" not in result.stderr


def test_nothing_is_executed(tmp_path):
    body = "touch a\nX=$(touch b)\nY=`touch c`\neval 'touch d'\nbash -c 'touch e'\nZ=$((open('f', 'w')))\n"
    evil = "distributed_type: !!python/object/apply:os.mkdir [g]\n"
    write_files(tmp_path, ("train.sbatch", "GPUS=4\n", body), ("accelerate.yaml", "", evil))
    assert [item.code for item in check_files(["train.sbatch"]).findings] == ["file-rejected"]
    assert sorted(os.listdir()) == sorted(HEALTHY)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
}
ACCEPTED = {("bom", "accelerate.yaml"), ("crlf", "accelerate.yaml"), ("crlf", "ds.json")}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_windows_saves_it_is_still_checked(tmp_path, form, name):
    write_files(tmp_path, ("ds.json", ": 64", ": 32"))
    Path(name).write_bytes(SAVED[form](Path(name).read_text()))
    found = {(item.code, item.file, item.line) for item in check_files(["train.sbatch"]).findings}
    rejected = set() if (form, name) in ACCEPTED else {("file-rejected", name, 1)}
    assert found == {("batch-mismatch", "ds.json", 4)} | rejected


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_file_that_is_not_utf_8_is_named_with_the_fix(tmp_path, encoding, name):
    write_files(tmp_path)
    Path(name).write_bytes((Path(name).read_text() + "# café\n").encode(encoding))
    [finding] = check_files(["train.sbatch"]).findings
    assert (finding.code, finding.file, finding.fix) == ("file-unreadable", name, "save it as UTF-8.")


def test_a_reference_to_a_pipe_is_not_opened(tmp_path):
    write_files(tmp_path, ("accelerate.yaml", "ds.json", "pipe"))
    os.mkfifo("pipe")
    assert [item.code for item in check_files(["accelerate.yaml"]).findings] == ["path-missing"]


EXTREME = {
    "deep.json": "[" * 500_000,
    "wide.json": json.dumps({"fp16": {}} | {f"key{number}": 0 for number in range(20_000)}),
    "open.json": "{" + "/* " * 300_000,
    "large.json": " " * (2 << 20),
    "aliases.yaml": "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)),
    "nested.sh": '"$(' * 40_000,
    "doubling.sh": "A=x\n" + 'A="$A $A"\n' * 12_000,
    "recursive.sh": "A='eval $A; eval $A; eval $A; eval $A; eval $A; eval $A; eval $A; eval $A'\neval $A\n",
    "itself.sh": "bash itself.sh\n" * 1000,
    "branches.sh": "if a; then B=1\n" * 8_000,
    "words.sh": "srun " * 25_000,
    "operators.sh": ";" * 120_000,
    "launches.sh": "srun torchrun a.py\n" * 6_000,
    "brackets.sh": "a=(\n" * 30_000,
    "documents.sh": "a <<E\n" * 20_000,
    "large.sh": "a\n" * 100_000,
}


WITHIN_LIMITS = {"wide.json", "open.json", "nested.sh", "operators.sh", "launches.sh", "branches.sh", "documents.sh"}


@pytest.mark.parametrize("name", EXTREME)
def test_files_far_past_real_use_meet_a_limit_or_get_a_short_answer(name):
    Path(name).write_text(EXTREME[name])
    findings = check_files([name]).findings
    assert len(findings) <= 201
    assert name in WITHIN_LIMITS or "file-unreadable" in {item.code for item in findings}
