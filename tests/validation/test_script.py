"""What can be seen of a user's script under TP, without running it."""

from pathlib import Path

import pytest

from mnlaunch.validation.script import tp_findings

ROOT = Path(__file__).parents[2]
OWN_STEPS = "import trl\nclass Mine(trl.SFTTrainer):\n    def get_batch_samples(self): ...\n"


def findings_of(folder, text, encoding="utf-8"):
    (folder / "train.py").write_text(text, encoding)
    return [(item.code, item.severity, item.line) for item in tp_findings(str(folder / "train.py"))]


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("import trl as t\ndef main():\n    trainer = t.GRPOTrainer(model_init=make)", 3),
        ("from trl.trainer.reward_trainer import RewardTrainer as T\nT(model_init=make)", 2),
        ("from trl import *\nKTOTrainer(model_init=make)", 2),
        (f"{OWN_STEPS}def f(t: trl.SFTTrainer): ...\nMine()", 3),
        (f"{OWN_STEPS}class Other(Mine): ...\nOther()", 3),
        ("from transformers import Trainer\nclass Trainer(Trainer):\n    def get_batch_samples(s): ...\nTrainer()", 3),
        ("from transformers import Trainer\nTrainer(model_init=make)", 2),
        ("import deepspeed\nengine, *_ = deepspeed.initialize(model=model)", 2),
        ("from accelerate import Accelerator\na = Accelerator()\nmodel = a.prepare(model)", 3),
    ],
)
def test_a_script_that_the_ranks_would_stop_is_refused_at_the_line(tmp_path, text, line):
    assert findings_of(tmp_path, text) == [("script-unsupported", "error", line)]


@pytest.mark.parametrize(
    "text",
    [
        *(path.read_text() for path in [ROOT / "sft/sft.py", *sorted((ROOT / "tests/training/scripts").glob("*.py"))]),
        "from trl import KTOTrainer, SFTTrainer\n# KTOTrainer()\nSFTTrainer(model_init=None, name='KTOTrainer()')",
        "import trl\nkind = trl.DPOTrainer if dpo else trl.SFTTrainer",
        "from trl import KTOTrainer\nclass Mine(KTOTrainer): ...\nMine()",
        f"{OWN_STEPS}trl.SFTTrainer()",
        "import trl\nclass Mine(trl.SFTTrainer):\n    def log(self): ...\nMine()",
        "import trl, accelerate\nloader = accelerate.Accelerator().prepare(loader)\ntrl.SFTTrainer()\nx = '\\d'",
    ],
)
def test_a_script_that_works_has_no_finding(tmp_path, text):
    assert findings_of(tmp_path, text) == []


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (f"{OWN_STEPS}kind = Mine if mine else trl.SFTTrainer", "script-unsupported"),
        (OWN_STEPS + "kinds = {'mine': Mine, 'sft': trl.SFTTrainer}", "script-unsupported"),
        ("import trl\ntrainer = trl.SFTTrainer(model_init=f) if search else trl.SFTTrainer(m)", "script-unsupported"),
        ("from mine import KTOTrainer\nKTOTrainer()", "tp-unchecked"),
        ("from .mine import run\nrun()", "tp-unchecked"),
        ("class A(B): ...\nclass B(A): ...\nA()", "tp-unchecked"),
        ("def broken(:", "tp-unchecked"),
        ("(" * 5000, "tp-unchecked"),
        ("x = 1" + "+1" * 100_000, "tp-unchecked"),
        ("\0", "tp-unchecked"),
    ],
    ids=lambda value: value[:30],
)
def test_what_only_running_it_would_show_is_a_warning(tmp_path, text, code):
    assert [finding[:2] for finding in findings_of(tmp_path, text)] == [(code, "warning")]


def test_reads_a_script_as_python_does(tmp_path):
    text = "from trl import KTOTrainer\r\nKTOTrainer(model_init='é')\r\n"
    assert findings_of(tmp_path, text, "utf-8-sig") == [("script-unsupported", "error", 2)]
    assert findings_of(tmp_path, f"# coding: latin-1\n{text}", "latin-1") == [("script-unsupported", "error", 3)]
    assert [finding.code for finding in tp_findings(str(tmp_path / "absent.py"))] == ["tp-unchecked"]
