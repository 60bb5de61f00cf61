"""A library that has changed under a patch stops the run with a finding, and an untested one gets a warning."""

import inspect
import logging
import pkgutil
import re
import textwrap
from pathlib import Path

import deepspeed
import pytest
import transformers
import trl.trainer.utils

import mnlaunch
from mnlaunch.compat import startup, targets, versions
from mnlaunch.configs.accelerate import script_flags
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.training import sft
from mnlaunch.training.trainers import sft as sft_trainer

ROOT, PACKAGE = Path(__file__).parents[2], Path(mnlaunch.__file__).parent


@pytest.fixture
def flags(workload, tmp_path):
    job = job_from(workload.data_of_job(tmp_path, train={"max_steps": 2, "save_strategy": "no"}))
    return [*script_flags(job, layout_of(job, 1, 1)), "--use_cpu=true"]


def edit(monkeypatch, owner, name, old, new):
    """A release in which this function's source says `new` for `old`."""
    function = getattr(owner, name)
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    exec(source.replace(old, new), function.__globals__, scope)
    monkeypatch.setattr(owner, name, *scope.values())


def test_the_installed_libraries_have_every_target():
    startup.check()
    assert {target.library for target in targets.DECLARED} >= set(versions.TESTED) - {"peft"}


def test_each_module_that_declares_a_target_is_checked():
    files = [path for path in (PACKAGE / "compat").rglob("*.py") if "Target(" in path.read_text()]
    declaring = {".".join(path.relative_to(PACKAGE / "compat").with_suffix("").parts) for path in files}
    assert declaring <= set(startup.MODULES)
    assert all(name.startswith("trl.") for name in set(startup.MODULES) - declaring)


def test_each_target_is_missed_when_it_is_gone(monkeypatch):
    startup.check()
    resolve = pkgutil.resolve_name
    for target in targets.DECLARED:
        monkeypatch.setattr(pkgutil, "resolve_name", lambda path, t=target: resolve(path + "2" * (path == t.path)))
        with pytest.raises(Failure) as stop:
            target.get()
        assert f"pip install {target.library}=={versions.TESTED[target.library].pinned}" in str(stop.value)


def renamed_hook(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_maybe_log_save_evaluate")


def hook_left_behind(monkeypatch):
    edit(monkeypatch, transformers.Trainer, "_run_epoch", "self._maybe_log_save_evaluate", "self._after_step")


def swapped_parameters(monkeypatch):
    edit(monkeypatch, transformers.Trainer, "_save_checkpoint", "self, model", "self, step, model")


def another_kernel(monkeypatch):
    edit(monkeypatch, trl.trainer.utils, "add_fused_lm_head", "_ChunkedLogProbFunction", "_NewKernel")


def new_required_parameter(monkeypatch):
    edit(monkeypatch, deepspeed.DeepSpeedEngine, "_take_model_step", "self, lr_kwargs", "self, lr_kwargs, closure")


@pytest.mark.parametrize(
    ("change", "library", "problem"),
    [
        (renamed_hook, "transformers", "Trainer._maybe_log_save_evaluate is missing"),
        (hook_left_behind, "transformers", "Trainer._run_epoch does not use _maybe_log_save_evaluate"),
        (swapped_parameters, "transformers", "_save_checkpoint takes (step, model, trial), not (model, trial)"),
        (another_kernel, "trl", "add_fused_lm_head does not use _ChunkedLogProbFunction"),
        (new_required_parameter, "deepspeed", "_take_model_step takes (lr_kwargs, closure)"),
    ],
)
def test_a_changed_library_stops_the_run_before_the_model_loads(monkeypatch, flags, change, library, problem):
    change(monkeypatch)
    with pytest.raises(Failure) as stop:
        sft.parse_options(flags)
    (finding,) = stop.value.findings
    assert finding.code == "library-unsupported"
    assert f"on {library} {versions.installed(library)}: " in finding.message
    assert problem in finding.message
    assert finding.fix.endswith(f"pip install {library}=={versions.TESTED[library].pinned}")


def test_a_new_optional_parameter_and_a_loggers_wrapper_are_harmless(monkeypatch):
    edit(monkeypatch, deepspeed.DeepSpeedEngine, "_take_model_step", "self, lr_kwargs", "self, lr_kwargs, closure=None")
    step = transformers.Trainer.training_step
    monkeypatch.setattr(transformers.Trainer, "training_step", lambda *args, **kwargs: step(*args, **kwargs))
    startup.check()


@pytest.mark.parametrize("steps", [1, 2])
def test_a_guard_that_did_not_run_in_step_1_stops_the_run(monkeypatch, flags, steps):
    """The name is still there and still mentioned, so only the step itself can show it."""
    bypass = "Trainer._maybe_log_save_evaluate(self, "
    edit(monkeypatch, transformers.Trainer, "_run_epoch", "self._maybe_log_save_evaluate(", bypass)
    trainer = sft.prepare([*flags, f"--max_steps={steps}"])
    with pytest.raises(Failure, match=r"(?s)library-unsupported.*transformers.*guard.*in step 1\..*transformers=="):
        trainer.train()
    assert trainer.state.global_step == 1


def test_a_scripts_own_loop_goes_on_without_the_guard_and_is_told(monkeypatch, flags, caplog):
    class Own(sft_trainer.SFTTrainer):
        def _maybe_log_save_evaluate(self, *args, **kwargs):
            pass

    monkeypatch.setattr(sft_trainer, "SFTTrainer", Own)
    assert sft.prepare(flags).train().global_step == 2
    assert caplog.text.count("the guard does not check") == 1


@pytest.mark.parametrize(
    ("importer", "raised", "verdict"),
    [("mnlaunch.training.sft", Failure, r"on trl \S+ cannot import name 'gone'"), ("__main__", ImportError, "gone")],
)
def test_a_name_that_is_gone_is_a_finding_unless_a_script_imports_it(importer, raised, verdict):
    with pytest.raises(raised, match=verdict), versions.explaining_imports():
        exec("from trl.trainer.utils import gone", {"__name__": importer})


def test_untested_releases_get_one_warning(monkeypatch, caplog):
    releases = {"torch": "2.9.0a0+145a3a7.nv25.10", "trl": "3.0.0.dev0", "deepspeed": "0.18.9"}
    monkeypatch.setattr(versions, "installed", releases.get)
    startup._warn_once.cache_clear()
    startup.check()
    startup.check()
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert re.findall(r"(\w+) \S+ \(tested", warning) == ["trl", "deepspeed"]
    assert "mnlaunch verify" in warning


def test_the_tested_ranges_are_those_that_pip_is_given():
    constraints, project = (ROOT / "constraints.txt").read_text(), (ROOT / "pyproject.toml").read_text()
    for library, tested in versions.TESTED.items():
        assert f"\n{library}=={tested.pinned}\n" in constraints
        assert re.search(rf'"{library}>={re.escape(tested.oldest)}(\.\d+)?"', project)
        assert library == "torch" or tested.pinned.startswith(f"{tested.newest}.")
