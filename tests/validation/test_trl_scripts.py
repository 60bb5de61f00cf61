"""What TRL's own scripts would refuse is refused before the queue, and the commands say what they cannot judge."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.job.load import job_from
from mnlaunch.validation.validate import job_findings

ROOT = Path(__file__).parents[2]
SHIPPED = ("grpo", "distillation", "kto", "reward")
FOUR_RANKS = {"nodes": 1, "procs_per_node": 4}


def fixes(name, train=None, **sections):
    job = job_from({"script": f"trl.scripts.{name}", "train": train or {}, "batch": {"micro": 8}, **sections})
    return [finding.fix for finding in job_findings(job) if finding.severity == "error"]


@pytest.mark.parametrize(
    ("name", "train", "sections", "fix"),
    [
        ("grpo", {"num_generatons": 4}, {}, "did you mean num_generations?"),
        ("kto", {"num_generations": 4}, {}, "remove it. If only your release of TRL has it, use script_args."),
        ("sft", {"max_seq_length": 64}, {}, "its name is now max_length."),
        ("dpo", {"dataset_skip_invalid": 4}, {}, "remove it: it is one of the built-in trainers' options."),
        ("grpo", {}, {"batch": {"global": 12}}, "set batch.global to such a multiple."),
        ("rloo", {"num_generations": 3}, {"cluster": FOUR_RANKS}, "set batch.global to such a multiple."),
        ("kto", {}, {"batch": {}}, "set it to 2 or more."),
        ("reward", {"use_peft": True}, {}, "set lora_task_type to SEQ_CLS."),
    ],
)
def test_it_is_refused_before_the_queue(name, train, sections, fix):
    assert fixes(name, train, **sections) == [fix]


@pytest.mark.parametrize(
    ("name", "train", "sections"),
    [
        ("grpo", {"num-generations": 4, "reward_funcs": ["a.b"]}, {}),
        ("grpo", {"steps_per_generation": 8}, {"batch": {"global": 12}}),
        ("grpo", {}, {"batch": {"global": 12}, "script_args": ["--config", "grpo.yaml"]}),
        ("grpo", {}, {"batch": {}}),
        ("kto", {"loss_type": "apo_zero_unpaired"}, {"batch": {}}),
        ("reward", {"use_peft": True, "lora_task_type": "SEQ_CLS"}, {}),
    ],
)
def test_what_may_work_is_not(name, train, sections):
    assert fixes(name, train, **sections) == []


def report_of(command, name, *flags):
    result = CliRunner().invoke(app, [command, str(ROOT / f"sft/smollm2-135m-{name}.yaml"), "--json", *flags])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", SHIPPED)
@pytest.mark.parametrize(("command", "code"), [("check", "script-unchecked"), ("data", "data-not-checked")])
def test_the_shipped_jobs_pass_and_are_told_what_was_not_judged(name, command, code):
    assert [finding["code"] for finding in report_of(command, name)["findings"]] == [code]


@pytest.mark.parametrize(
    ("name", "changes", "micro_batches"),
    [("kto", [], {4}), ("grpo", ["--set=train.loss_type=bnpo"], {8}), ("reward", [], {1, 2, 4})],
)
def test_plan_keeps_a_micro_batch_that_the_loss_depends_on(name, changes, micro_batches):
    model = f"--set=train.model_name_or_path={ROOT / 'tests/released/3696d8e/model'}"
    plan = report_of("plan", name, model, *changes)
    assert {layout["micro"] for layout in plan["layouts"] if layout["tp"] <= 2} == micro_batches
    assert "also needs what is not counted here" in " ".join(finding["message"] for finding in plan["findings"])
