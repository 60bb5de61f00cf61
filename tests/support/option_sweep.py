"""Seeded combinations of the ledger's options on random layouts, and their comparison with one stock process."""

import json
import random
import runpy
import sys
from dataclasses import dataclass
from unittest import mock

import pytest

from mnlaunch.findings import UsageError, ok
from mnlaunch.job.load import job_from
from mnlaunch.validation import option_rules
from mnlaunch.validation.validate import job_findings
from tests.support import option_ledger as ledger
from tests.support.scripts import SCRIPTS, as_script
from tests.support.workload import GLOBAL_BATCH

SCRIPT = str(SCRIPTS / "any_options.py")
HARMLESS = ledger.harmless_variations()
EVERY_VARIATION = [*ledger.VARIATIONS, *HARMLESS]
VARIATIONS_IN_A_CASE = 16

# 19 rows end an epoch with a step of 3, and the fourth step begins the next. Clipping is active.
ROWS = 19
BASE = {
    **{"learning_rate": 3e-3, "weight_decay": 0.1, "max_grad_norm": 0.5, "adam_epsilon": 1e-5, "max_steps": 4},
    **{"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 3},
    "save_strategy": "no",
}
LAYOUTS = [
    *({"tp": tp, "zero_stage": stage} for tp in (1, 2) for stage in (0, 1, 2, 3)),
    *({"tp": tp, "zero_stage": stage, "engine": "fsdp2"} for tp in (1, 2) for stage in (2, 3)),
    {"tp": 4, "zero_stage": 1},
    {"tp": 2, "sequence_parallel": True},
    {"tp": 2, "sequence_parallel": True, "engine": "fsdp2"},
    {"tp": 1, "engine": "fsdp2", "shard_nodes": 1},
]
TEMPLATE = "{% for m in messages %}{{ m.role }} w5 {{ m.content }} </s> {% endfor %}"
# Times and memory; a fraction that counts micro-batches; and a sign that rounding decides before the first update.
NOT_COMPARED = ("runtime", "second", "flos", "preparation_time", "_mem_", "epoch", "rewards/accuracies")


@dataclass
class Case:
    kind: str
    variations: list
    parallel: dict | None = None
    micro: int = 2
    is_script: bool = True

    @property
    def options(self):
        return {name: value for variation in self.variations for name, value in variation.options.items()}

    @property
    def stock_options(self):
        """Without those that are to have no effect."""
        needed = {name for variation in self.variations if variation not in HARMLESS for name in variation.options}
        left_out = ledger.without_effect() - needed
        return {name: value for name, value in self.options.items() if name not in left_out}

    @property
    def needs_script(self):
        return self.kind == ledger.PLAIN or any(name.startswith("Trainer.") for name in self.options)

    def can_take(self, variation):
        options = self.options
        if self.kind not in variation.kinds or variation in self.variations:
            return False
        if any(options.get(name, value) != value for name, value in variation.options.items()):
            return False
        options |= variation.options
        if any(name in options for each in (*self.variations, variation) for name in each.without):
            return False
        return _passes_the_rules(self.kind, BASE | options) and bool(
            Case(self.kind, [*self.variations, variation]).runs()
        )

    def runs(self):
        """The layouts that take these options, each with whether a script or the built-in trainer runs them."""
        options = self.options
        layouts = LAYOUTS
        ways = [True] if self.needs_script else [True, False]
        if "Trainer.model_init" in options:
            layouts = [each for each in layouts if each["tp"] == 1 and "engine" not in each]
        runs = [(layout, is_script) for layout in layouts for is_script in ways]
        if "load_in_4bit" in options:  # only the built-in trainer splits quantized weights
            runs = [(layout, is_script) for layout, is_script in runs if layout["tp"] > 1 and not is_script]
        return runs

    def __str__(self):
        trainer = f"{self.kind} {'script' if self.is_script else 'built in'}"
        return f"{trainer}, {self.parallel}, micro {self.micro}: {self.options}"


def _passes_the_rules(kind, options):
    from mnlaunch.methods import METHODS

    needs = (*option_rules.MODEL_NEEDS, *option_rules.TRAINER_NEEDS, *option_rules.METHOD_NEEDS.get(kind, ()))
    findings = [finding for _, finding in (*option_rules.refused(options), *option_rules.unmet(needs, options))]
    problems = METHODS[kind].option_problems(options) if kind in METHODS else ()
    return ok(findings) and not list(problems)


def cases(seed):
    """Random cases that between them have every variation."""
    rng = random.Random(seed)
    waiting = rng.sample(EVERY_VARIATION, len(EVERY_VARIATION))
    drawn = []
    while waiting:
        case = Case(rng.choice(waiting[0].kinds), [waiting[0]])
        for variation in [*waiting, *rng.sample(EVERY_VARIATION, len(EVERY_VARIATION))]:
            if len(case.variations) < VARIATIONS_IN_A_CASE and case.can_take(variation):
                case.variations.append(variation)
        case.parallel, case.is_script = rng.choice(case.runs())
        case.micro = rng.choice([1, 2])
        waiting = [variation for variation in waiting if variation not in case.variations]
        drawn.append(case)
    return drawn


class Inputs:
    """The models and rows of the cases, each written once."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "template.jinja").write_text(TEMPLATE)

    def completed(self, kind, options):
        """The options of a run: the base, and the paths in place of `form` and `wide`."""
        options = BASE | options
        form = options.pop("form", "pairs" if kind == ledger.DPO else "text")
        is_wide = options.pop("wide", False)
        folder = self.folder / f"{form}-{is_wide}"
        if not folder.exists():
            _write_inputs(folder, form, is_wide)
        if "chat_template_path" in options:
            options["chat_template_path"] = str(self.folder / options["chat_template_path"])
        return options | {"model_name_or_path": str(folder / "model"), "dataset_name": str(folder / "data")}


def _write_inputs(folder, form, is_wide):
    from mnlaunch.verify import tiny

    config = tiny.llama(hidden_size=128, intermediate_size=192) if is_wide else tiny.llama()
    tiny.write_model(config, folder / "model")
    if form == "pairs":
        tiny.write_pairs(folder / "data", folder / "model", ROWS)
        return
    tiny.write_data(folder / "data", config.vocab_size, "text" if form == "renamed" else form, ROWS)
    for file in (folder / "data").iterdir() if form == "renamed" else ():
        file.write_text(file.read_text().replace('"text"', '"story"'))


def _run(run, options, folder):
    """Calls run(options, output_dir). A case that resumes does so from a first, whole run."""
    folder.mkdir(exist_ok=True)
    options = dict(options)
    not_compared = NOT_COMPARED
    if "packing" in options or "resume_from_checkpoint" in options:  # TRL counts padding, and forgets its count
        not_compared += ("num_tokens",)
    if checkpoint := options.pop("resume_from_checkpoint", None):
        run(options, folder / "first")
        options["resume_from_checkpoint"] = str(folder / "first" / checkpoint)
    run(options, folder / "out")
    return _results(folder / "out", not_compared)


def _options_file(kind, options, output):
    file = output.with_suffix(".json")
    file.write_text(json.dumps(options | {"kind": kind}))
    return str(file)


def in_one_process(kind, options, inputs, folder):
    def run(options, output):
        file = _options_file(kind, options | {"use_cpu": True, "disable_tqdm": True}, output)
        flags = [f"--options={file}", f"--output_dir={output}", f"--per_device_train_batch_size={GLOBAL_BATCH}"]
        with mock.patch.object(sys, "argv", [SCRIPT, *flags]):
            runpy.run_path(SCRIPT, run_name="__main__")

    return _run(run, inputs.completed(kind, options), folder)


def on_the_layout(case, pool, inputs, folder):
    def run(options, output):
        job = {"cluster": {"device": "cpu"}, "precision": "fp32", "parallel": case.parallel}
        job["batch"] = {"global": GLOBAL_BATCH, "micro": case.micro}
        if case.is_script:
            train = {"options": _options_file(case.kind, options, output), "output_dir": str(output)}
            pool.run(job | {"script": SCRIPT, "train": train}, as_script, timeout=100, path=SCRIPT)
            return
        job |= {"method": case.kind, "train": options | {"output_dir": str(output)}}
        findings = job_findings(job_from(job))
        if not ok(findings):
            raise UsageError(*findings)
        pool.run(job, _built_in, timeout=100)

    return _run(run, inputs.completed(case.kind, case.options), folder)


def _built_in(argv):
    runpy.run_path(SCRIPT)["built_in"](argv)


@dataclass
class Results:
    logged: dict
    weights: dict
    checkpoints: list


def _results(output, not_compared):
    from safetensors.torch import load_file

    logged = {}
    for line in json.loads((output / "history.json").read_text()):
        for name, value in line.items():
            if not any(word in name for word in not_compared):
                logged[name, line["step"]] = value
    (weights,) = output.glob("*.safetensors")
    return Results(logged, load_file(weights), sorted(each.name for each in output.glob("checkpoint-*")))


def assert_same(ours, stock):
    """Everything that one process logs, its final weights, and the steps at which it leaves a checkpoint."""
    import torch

    assert any(name == "loss" for name, _ in stock.logged)
    differing = {
        key: (ours.logged.get(key), value)
        for key, value in stock.logged.items()
        if ours.logged.get(key) != pytest.approx(value, rel=1e-4, abs=1e-4)
    }
    assert not differing, differing
    more_steps = {step for _, step in ours.logged} - {step for _, step in stock.logged}
    assert not more_steps, more_steps
    torch.testing.assert_close(ours.weights, stock.weights, atol=1e-4, rtol=0)
    assert ours.checkpoints == stock.checkpoints, (ours.checkpoints, stock.checkpoints)
