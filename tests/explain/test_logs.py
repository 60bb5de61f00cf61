"""`mnlaunch explain` on logs of real faults, as they were recorded and as people mangle them."""

import gzip
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.explain.verdict import diagnose

LOGS = Path(__file__).parent / "logs"
RUNS = {}
for _path in sorted(LOGS.glob("*/*.log")):
    RUNS.setdefault(re.sub(r"(\.node-\d)?\.log$", "", str(_path.relative_to(LOGS))), []).append(_path)


def explain(*arguments, stdin=None):
    result = CliRunner().invoke(app, ["explain", "--json", *map(str, arguments)], input=stdin, catch_exceptions=False)
    return {**json.loads(result.stdout), "status": result.exit_code}


def cause(*arguments, stdin=None):
    return explain(*arguments, stdin=stdin)["findings"][0]


def text_of(run):
    return "".join(path.read_text() for path in RUNS[run])


@pytest.mark.parametrize("run", RUNS)
def test_names_the_cause_once_whatever_the_order_of_the_files(run):
    for files in (RUNS[run], RUNS[run][::-1]):
        verdict = explain(*files)
        errors = [finding for finding in verdict["findings"] if finding["severity"] == "error"]
        assert [finding["code"] for finding in errors] == [re.split("[/.]", run)[1]]
        assert errors[0]["fix"]
        assert (verdict["ok"], verdict["status"]) == (False, 1)


@pytest.mark.parametrize("run", RUNS)
def test_interleaved_repeated_coloured_and_labelled(run):
    rng, streams, lines = random.Random(run), [path.read_text().splitlines() for path in RUNS[run]], []
    while any(streams):
        task = rng.choice([index for index, stream in enumerate(streams) if stream])
        bar = rng.choice(["", " 40%|████      | 4/10 [00:04<00:06,  1.0s/it]\r"])
        lines.append(f"{bar}{task}: \x1b[31m{streams[task].pop(0)}\x1b[0m\r\n")
    assert cause(stdin="".join(lines) * 3)["code"] == re.split("[/.]", run)[1]


@pytest.mark.parametrize(
    ("run", "ranks"),
    [
        ("recorded/rank-killed", [1]),
        ("recorded/rank-killed.slurm", [1]),
        ("recorded/shared-memory-full", [1]),
        ("recorded/host-out-of-memory", [1]),
        ("recorded/disk-full", [1]),
        ("recorded/weight-not-gathered", [0, 1]),
        ("written/gpu-out-of-memory", [8, 9]),
    ],
)
def test_names_the_ranks_that_had_the_fault_and_not_those_that_lost_them(run, ranks):
    assert explain(*RUNS[run])["ranks"] == ranks


def test_points_at_the_host_the_line_and_that_ranks_own_frame():
    finding = cause(*RUNS["written/gpu-out-of-memory"])
    assert (finding["nodes"], finding["line"]) == (["gpu-2"], 7)
    assert "linear.py:134, in forward" in finding["message"]


def test_a_timeout_names_the_rank_that_was_waited_for():
    assert (
        "Affected: ranks 0-1, 3.\nDid not report it: rank 2." in cause(*RUNS["written/collective-timeout"])["message"]
    )


def test_an_unknown_error_is_called_unknown_and_shown():
    message = cause(stdin=text_of("recorded/script-error").replace("/job/", "/site-packages/"))["message"]
    assert "does not know" in message
    assert "KeyError: 'completion'" in message
    assert "train.py" in message


def test_an_error_in_the_script_names_its_line_and_the_ranks_that_were_spared():
    message = cause(*RUNS["recorded/script-error"])["message"]
    assert "train.py:31" in message
    assert "Affected: rank 1.\nDid not report it: rank 0." in message


HEADING = "Traceback (most recent call last):\n"
OWN_FRAME = '  File "/srv/tune.py", line 7, in main\n    n = sizes[name]\n'


def test_a_check_that_failed_on_every_rank_is_called_that():
    lines = (HEADING + OWN_FRAME.replace("n = ", "assert ") + "AssertionError\n").splitlines(keepends=True)
    message = cause(stdin="".join(f"[rank{rank}]: {line}" for line in lines for rank in (0, 1)))["message"]
    assert "A check in the script" in message and "Every rank" in message


@pytest.mark.parametrize(
    "log",
    [
        HEADING + OWN_FRAME + "RuntimeError: no kernel\n",
        HEADING + OWN_FRAME + "step 7\nKeyError: 'x'\n",
        HEADING + HEADING + OWN_FRAME + "KeyError: 'x'\n",
        HEADING + OWN_FRAME.replace("/srv/", "/srv/transformers/src/transformers/") + "KeyError: 'x'\n",
        HEADING + OWN_FRAME + '  File "pyarrow/table.pxi", line 7, in get\n' + "KeyError: 'x'\n",
    ],
    ids=["native", "apart", "interleaved", "checkout", "cython"],
)
def test_the_script_is_not_blamed_without_proof(log):
    assert cause(stdin=log)["code"] == "unknown-error"


def test_only_the_survivors_log_gives_no_false_cause():
    finding = cause(RUNS["recorded/rank-killed"][0])
    assert finding["code"] == "peer-lost"
    assert "not in this log" in finding["message"]


def test_a_traceback_cut_off_anywhere_inside_the_first_broadcast_points_to_preflight():
    text = text_of("recorded/zero3-first-broadcast")
    start, end = text.index("dist.broadcast(") + 15, text.index("RuntimeError")
    for cut in range(start, end, 97):
        finding = cause(stdin=text[:cut])
        assert finding["code"] == "zero3-first-broadcast"
        assert "mnlaunch preflight" in finding["fix"]
    assert cause(stdin=text[: text.index("partition_parameters")])["code"] == "traceback-cut-off"


def test_another_broadcast_is_not_zero3s():
    text = re.sub(".*_zero_init_param.*\n", "", text_of("recorded/zero3-first-broadcast"))
    assert cause(stdin=text)["code"] == "collective-timeout"


@pytest.mark.parametrize(
    ("setting", "code"),
    [
        ("sequence_parallel=True,", "nan-sequence-parallel"),
        ("train.py --sequence_parallel --bf16", "nan-sequence-parallel"),
        ("  sequence_parallel_size ....... 4", "nan-sequence-parallel"),
        ("sequence_parallel=False,", "nan-loss"),
        ("  sequence_parallel_size ....... 1", "nan-loss"),
    ],
)
def test_nan_is_blamed_on_sequence_parallelism_only_where_it_is_on(setting, code):
    verdict = explain(stdin=f"{setting}\n{{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.1'}}\n")
    assert [finding["code"] for finding in verdict["findings"]] == [code]


def test_an_earlier_error_is_first_only_if_its_rank_did_not_survive_it():
    unknown, known = "[rank{}]: KeyError: 'x'\n", "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"
    assert cause(stdin=unknown.format(0) + known)["code"] == "unknown-error"
    assert cause(stdin=unknown.format(1) + known)["code"] == "gpu-out-of-memory"
    assert cause(stdin=known + unknown.format(0))["code"] == "gpu-out-of-memory"


def test_time_stamps_order_the_errors_of_different_files(tmp_path):
    (tmp_path / "rank-0.log").write_text("KeyError: 'late'\nE0321 02:07:59.100000 1 api.py:1] done\n")
    (tmp_path / "rank-7.log").write_text("ValueError: early\nE0321 02:07:09.100000 1 api.py:1] done\n")
    verdict = explain(tmp_path)
    assert "early" in verdict["findings"][0]["message"]
    assert verdict["ranks"] == [7]


def test_a_healthy_log_has_no_cause():
    log = (
        "gpu-1:1:1 [0] NCCL INFO NET/Plugin: Failed to load, error: no such file\n"
        "x.py:3: FutureWarning: this will raise an error: use y\n"
        "[W321 02:07:08.4 socket.cpp:697] [c10d] The client socket has failed to connect to [a]:1 "
        "(errno: 97 - Address family not supported by protocol).\n"
        "{'loss': '1.4', 'grad_norm': 'nan', 'mean_error': 0.1}\n"
        "ddp_timeout=1800, logging_nan_inf_filter=True, sequence_parallel=False\n"
        "Process 41 exits successfully.\n"
    )
    verdict = explain(stdin=log)
    assert (verdict["findings"][0]["code"], verdict["ok"], verdict["status"]) == ("no-error-found", True, 0)


def test_mnlaunchs_own_verdict_is_passed_on():
    log = "0: ✗ mtu-blackhole   gpu-2\n0:   Large packets vanish.\n0:   Fix: lower the MTU.\n"
    log += "srun: error: gpu-1: task 0: Exited with exit code 1\n"
    finding = cause(stdin=log)
    assert (finding["code"], finding["fix"]) == ("mtu-blackhole", "lower the MTU.")
    assert "Large packets vanish." in finding["message"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: bytes(4096) + text.encode(),
        lambda text: b"caf\xe9 \xff\0\0" + text.encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: gzip.compress(text.encode())[:-12],
    ],
    ids=["bom", "crlf", "hole", "invalid-bytes", "gzip", "gzip-cut-off"],
)
def test_reads_logs_however_they_were_saved(encode, tmp_path):
    text, path = text_of("recorded/weight-not-gathered"), tmp_path / "run.log"
    path.write_bytes(encode(text))
    assert {**cause(path), "file": ""} == {**cause(stdin=text), "file": ""}


def test_what_cannot_be_read_is_a_usage_error(tmp_path):
    (tmp_path / "logs.zip").write_bytes(b"PK\x03\x04...")
    for path, words in ((tmp_path / "gone.log", "No such file"), (tmp_path, "no .log"), (tmp_path / "logs.zip", "zip")):
        verdict = explain(path)
        assert verdict["status"] == 2
        assert words in verdict["findings"][0]["message"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_a_log_in_a_wide_encoding_reads_like_one_in_utf_8(tmp_path, encoding, pack):
    (tmp_path / "run.log").write_bytes(pack(text_of("recorded/weight-not-gathered").encode(encoding)))
    wide, plain = cause(tmp_path / "run.log"), cause(*RUNS["recorded/weight-not-gathered"])
    assert (wide["message"], wide["line"]) == (plain["message"], plain["line"])


def test_utf_16_that_was_appended_to_a_log_is_read_too():
    log = b"step 1\n" * 1000 + "RuntimeError: CUDA out of memory\r\n".encode("utf-16-le")
    assert cause(stdin=log)["code"] == "gpu-out-of-memory"


def test_secrets_and_terminal_commands_in_a_log_are_not_printed():
    log = f"ValueError: hf_{'a' * 34} refused by https://me:hunter2@mirror/x \x1b]0;title\x07\n"
    output = CliRunner().invoke(app, ["explain"], input=log).output
    assert "refused by" in output
    assert not re.search("hf_a|hunter2|[\x1b\x07]", output)


def test_a_finding_is_printed_in_an_ascii_locale():
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": str(LOGS.parents[2])}
    command = [sys.executable, "-m", "mnlaunch", "explain", *RUNS["written/rdma-failed"]]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert ("rdma-failed" in done.stdout, done.stderr) == (True, "")


def test_the_supervisor_gets_the_same_answers():
    memory, lost = diagnose(text_of("written/gpu-out-of-memory")), diagnose(RUNS["recorded/rank-killed"][0].read_text())
    assert (memory.code, memory.repeats, memory.consequence) == ("gpu-out-of-memory", True, False)
    assert (lost.code, lost.repeats, lost.consequence) == ("peer-lost", False, True)
    assert diagnose(text_of("recorded/script-error")) is None
    assert diagnose("") is None
