"""What reaches the console."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from mnlaunch.supervision.console import Console
from mnlaunch.supervision.step_line import StepLines


def shown(capsys, *calls):
    console = Console()
    for name, *arguments in [*calls, ("end_attempt",), ("flush",)]:
        getattr(console, name)(*arguments)
    return capsys.readouterr().out


def test_a_log_gets_plain_lines(capsys):
    output = shown(capsys, ("step", 0, 6), ("step", 1, 6), ("metrics", 1, {"loss": 5.253912, "tokens": 121}))
    assert output == "step 1/6  loss 5.254  tokens 121\n"


def test_a_terminal_gets_one_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    output = shown(capsys, ("step", 0, 6), ("step", 6, 6), ("metrics", 6, {"loss": 1.0}))
    assert "step 6/6  loss 1\n" in output and "━" in output.splitlines()[-2]
    assert output.count("\x1b[?25l") == output.count("\x1b[?25h") == 1  # the cursor is given back


def test_a_scripts_output_stays_text(capsys):
    pieces = ["[bold]a[/bold] ", ":smile:\r\n", "\r10%", "\r\x1b[32m100%\x1b[0m\n", "\x1b]0;title\x07 no newline"]
    output = shown(capsys, *(("echo", piece) for piece in pieces))
    assert output == "[bold]a[/bold] :smile:\n100%\n\\x1b]0;title\\x07 no newline\n"


SPEED = {"step_time": 1.234, "tokens_per_second": 51234.5, "mfu": 0.412, "peak_memory_gib": 61.27, "seconds_left": 3725}


COMMON = {"loss": 0.693147, "grad_norm": 2.525456, "learning_rate": 4.8765e-07, "entropy": 4.05, "num_tokens": 1e6}
DPO = {"logps/chosen": -44.7, "mean_token_accuracy": 0.5, "rewards/accuracies": 0.5, "rewards/margins": -0.003122}
GRPO = {"completions/mean_length": 212.5, "rewards/format/mean": 0.1, "reward": 0.4375, "reward_std": 0.2, "kl": 0.01}


@pytest.mark.parametrize(
    ("values", "columns", "line"),
    [
        ({}, 80, "loss 0.6931  grad 2.53  lr 4.9e-07  1.23 s/step  1:02:05 left"),
        (DPO, 80, "loss 0.6931  margin -0.00312  grad 2.53  lr 4.9e-07  1.23 s/step"),
        (GRPO, 80, "loss 0.6931  reward 0.438  grad 2.53  lr 4.9e-07  1:02:05 left"),
        ({}, 40, "loss 0.6931  grad 2.53"),
        (
            {},
            120,
            "loss 0.6931  grad 2.53  lr 4.9e-07  1.23 s/step  51,234 tokens/s  MFU 41%  peak 61.3 GiB  1:02:05 left",
        ),
        ({"loss": 0.0, "grad_norm": math.nan}, 40, "loss 0  grad_norm nan"),
    ],
)
def test_a_step_line_has_what_matters_most_and_fits_one_row(values, columns, line, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    output = shown(capsys, ("step", 1000, 2000), ("metrics", 1000, COMMON | SPEED | values))
    assert output == f"step 1000/2000  {line}\n"


def test_an_evaluation_shows_its_results_before_its_timings():
    values = {"eval_runtime": 3.0, "eval_steps_per_second": 2.0, "eval_f1": 0.75, "eval_loss": 1.5, "epoch": 1.0}
    assert StepLines().line(6, 6, values, 50, has_bar=True) == "step 6/6  eval_loss 1.5  eval_f1 0.75  epoch 1"


@settings(max_examples=40)
@given(
    st.dictionaries(st.sampled_from([*COMMON, *DPO, *GRPO]) | st.text("a /\n\t\x1b損"), st.floats()),
    st.integers(1, 200),
)
def test_no_metrics_make_a_line_too_wide(values, width):
    line = StepLines().line(7, 1000, values, width, has_bar=False)
    assert cell_len(line) <= width and "\n" not in line


def test_a_warning_that_repeats_is_shown_once(capsys):
    python = "t.py:3: FutureWarning: use another name\n  old_name(x)\n"
    logged = "2026-01-02 10:00:0{},123 WARNING row {} is long\n"
    text = [python, "loss 1\n", python, "loss 1\n", logged.format(1, 7), logged.format(2, 7), logged.format(3, 8)]
    assert shown(capsys, *(("echo", piece) for piece in text)) == "".join(
        [
            python,
            "loss 1\n",
            "loss 1\n",
            text[4],
            text[6],
            "Warnings were repeated 2 times. Rank 0's log has them all.\n",
        ]
    )
