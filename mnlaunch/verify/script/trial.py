"""Runs a job's script under plain Python and then on the job's layout, and judges the two."""

import functools
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mnlaunch.cluster.compile_caches import compile_cache_environment
from mnlaunch.cluster.gpus import Gpu
from mnlaunch.cluster.placement import unplaced
from mnlaunch.configs.accelerate import script_flags
from mnlaunch.findings import Failure, Finding, listed
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from
from mnlaunch.job.schema import Job
from mnlaunch.job.script import existing_file_of
from mnlaunch.runtime.processes import end_with_parent, kill_descendants
from mnlaunch.verify.layout import ACCUMULATION, MICRO, SmallLayout, layout_sections, world_size
from mnlaunch.verify.script.comparison import Comparison
from mnlaunch.verify.script.plan import Plan, Record

HARNESS = "mnlaunch.verify.script.harness"

# For both runs. A tracker that does not heed these meets the fence.
_ENVIRONMENT = {
    "MNLAUNCH_VERIFY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class ScriptTrial:
    """The runs of one job's script.

    Attributes:
        job: The real job.
        layout: The small job whose ranks run the script.
        reference: The plan of one process that takes each step as one batch.
        say: Tells the user what is running.
    """

    job: Job
    layout: SmallLayout
    reference: Plan
    say: Callable[[str], None]

    @classmethod
    def of(cls, job: Job, folder: Path, temporary: Path, gpu: Gpu | None, say: Callable[[str], None]) -> "ScriptTrial":
        """Prepares the runs in `folder`. `temporary` must have a short path, since sockets are made in it."""
        assert job.script
        script_file = existing_file_of(job.script, job.env.get("PYTHONPATH", ""))
        real_output = Path(job.output_dir).resolve()
        if folder.is_relative_to(real_output):
            message = f"verify would write in {folder}, which is inside the job's output_dir."
            raise Failure(Finding("verify-unsupported", message, "pass --keep with a folder elsewhere."))

        sections = layout_sections(job, gpu) | {
            "script": HARNESS,
            "script_args": [str(folder / "layout.json")],
            "trainer_flags": False,
            "train": {"output_dir": str(folder / "layout")},
            "supervise": {"stall_timeout": job.supervise.stall_timeout},
            "env": _variables_of(job) | _ENVIRONMENT,
        }
        layout = SmallLayout(folder, job_from(sections).model_dump(), gpu)
        global_batch = layout.job["batch"]["global"]
        real_layout = _real_layout(job)
        reference = Plan(
            script=job.script,
            script_file=script_file,
            flags=script_flags(job.model_copy(update={"precision": "fp32"}), real_layout),
            folder=folder / "reference",
            models=folder / "models",
            temporary=temporary,
            real_output=real_output,
            real_global_batch=real_layout.global_batch,
            tp=job.parallel.tp,
            global_batch=global_batch,
            micro_batch=global_batch,
            accumulation=1,
            is_reference=True,
        )
        reference.models.mkdir(parents=True)
        return cls(job, layout, reference, say)

    def run(self) -> tuple[Comparison, list[Finding]]:
        """Returns how the layout compares with one process, and what follows from that.

        The reference goes first. It makes the shrunken models, and no rank starts if the script cannot be verified.
        """
        reference, record = self._run_reference()
        self._check_batch(record)
        _check_has_learnt(record, self.job)

        changes = {"micro_batch": MICRO, "accumulation": ACCUMULATION, "is_reference": False}
        layout = reference.model_copy(update=changes | {"folder": self.layout.folder / "layout"})
        _write(layout)
        self.say(f"Running it with {self.layout} on {self.layout.device}.")
        with self.layout.running(self._environment()):
            pass

        comparison, findings = self._judge(layout, reference)
        return comparison, findings + self._limits_of_the_proof(comparison, record)

    def _run_reference(self) -> tuple[Plan, Record]:
        plan = self.reference
        self.say(f"Running {plan.script} in one process, on a shrunken model and its first rows.")
        record = self._run_alone(plan)
        is_own_error = [finding.code for finding in record.failure] == ["verify-failed"]
        if is_own_error and record.has_cut_rows and not record.trainers:
            self.say("It failed before it had a Trainer, and may need more rows. Running it again, with all of them.")
            shutil.rmtree(plan.folder)
            plan = plan.model_copy(update={"cuts_rows": False})
            record = self._run_alone(plan)
        if record.failure:
            raise Failure(*record.failure)
        return plan, record

    def _run_alone(self, plan: Plan) -> Record:
        """Runs the script as one stock process."""
        plan.folder.mkdir()
        log = plan.folder.with_suffix(".log")
        with open(log, "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", HARNESS, str(_write(plan))],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**unplaced(os.environ), **self._environment(), "CUDA_VISIBLE_DEVICES": ""},
                preexec_fn=functools.partial(end_with_parent, os.getpid()),
            )
        timeout = self.job.supervise.stall_timeout
        if not _wait_while_it_prints(process, log, timeout):
            message = f"In one process, the script printed nothing for {timeout:g} s."
            raise Failure(Finding("verify-failed", message, "if it only needs longer, raise supervise.stall_timeout."))

        record = Record.read(plan)
        if process.returncode and not record.failure:
            last_lines = log.read_text(errors="replace").splitlines()[-3:]
            message = "\n".join([f"In one process, the script exits with {process.returncode}:", *last_lines])
            record.failure = [Finding("verify-failed", message, "pass --keep DIR to see its log.", file=plan.script)]
        return record

    def _environment(self) -> dict[str, str]:
        temporary = self.reference.temporary
        own_folders = {"TMPDIR": str(temporary), "MLFLOW_TRACKING_URI": f"sqlite:///{temporary}/mlflow.db"}
        return compile_cache_environment(os.environ) | self.layout.job["env"] | own_folders

    def _check_batch(self, record: Record) -> None:
        """`verify` sets its own batch, which would hide that the real job's ranks refuse the script's."""
        real = _real_layout(self.job)
        is_known = world_size(self.job) > 0
        for micro_batch, accumulation in record.stated_batches:
            if micro_batch != real.micro_batch or (is_known and accumulation != real.accumulation):
                message = (
                    f"The script has per_device_train_batch_size={micro_batch} and gradient_accumulation_steps="
                    f"{accumulation}, but the job's batch makes them {real.micro_batch} and {real.accumulation}."
                )
                fix = "read the arguments from the command line with HfArgumentParser, or change `batch`."
                raise Failure(self.job.finding("script-unsupported", "batch", message, fix))

    def _judge(self, layout: Plan, reference: Plan) -> tuple[Comparison, list[Finding]]:
        """A loss such as KTO's depends on the micro-batch in one process too, so a difference gets a second try."""
        comparison = Comparison.between(layout, reference)
        difference = comparison.first_difference
        if difference is None:
            return comparison, []

        self.say("They differ. Running it in one process again, with the layout's micro-batches.")
        changes = {"micro_batch": MICRO, "accumulation": reference.global_batch // MICRO}
        in_parts = reference.model_copy(update=changes | {"folder": self.layout.folder / "reference-in-micro-batches"})
        if self._run_alone(in_parts).failure:
            return comparison, [self._mismatch(difference.description)]
        if Comparison.between(in_parts, reference).first_difference is None:
            return comparison, [self._mismatch(difference.description)]

        comparison_in_parts = Comparison.between(layout, in_parts)
        if remaining := comparison_in_parts.first_difference:
            note = (
                " One process does not agree with itself either, when it takes the step in micro-batches. So the loss "
                "depends on which rows share a micro-batch, or the script draws random numbers as it trains."
            )
            return comparison_in_parts, [self._mismatch(remaining.description, note)]
        message = (
            "The script's result depends on batch.micro, in one process too. The layout matches one process with the "
            f"same micro-batch, but not one that takes each step as one batch: {difference.description}."
        )
        fix = "keep batch.micro when you change the layout. A loss of your own can divide a sum by num_items_in_batch."
        return comparison_in_parts, [self.job.finding("verify-micro-batch", "batch.micro", message, fix, "warning")]

    def _mismatch(self, difference: str, note: str = "") -> Finding:
        message = f"With {self.layout}, the script differs from one process. First, {difference}.{note}"
        fix = "do not train with this layout. --keep DIR keeps the runs; docs/verify.md lists the usual causes."
        return Finding("verify-mismatch", message, fix, file=self.job.script)

    def _limits_of_the_proof(self, comparison: Comparison, record: Record) -> list[Finding]:
        findings = []
        for blocked in record.blocked:
            message = f"{blocked.message} It was kept from that, and went on."
            findings.append(replace(blocked, code="verify-partial", message=message, fix="", severity="warning"))
        if record.switched_off:
            message = f"The script ran without {listed(sorted(record.switched_off))}, which verify does not cover."
            findings.append(self.job.finding("verify-partial", "script", message, "", "warning"))
        if not comparison.models:
            message = "The script saves no model outside its checkpoints, so no weights were compared."
            findings.append(self.job.finding("verify-partial", "script", message, "call save_model().", "warning"))
        if not record.is_fenced:
            message = "This kernel has no Landlock, so any file that a native library wrote by itself was not stopped."
            findings.append(Finding("verify-partial", message, severity="info"))
        return findings


def _variables_of(job: Job) -> dict[str, str]:
    """The job's `env`, without what describes its own cluster and tracker."""
    dropped = ("NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "TMPDIR", "MLFLOW_")
    return {name: value for name, value in job.env.items() if not name.startswith(dropped)}


def _real_layout(job: Job) -> Layout:
    """The job's own layout. Where the cluster is left open, that of one TP group."""
    if job.cluster.nodes and job.cluster.procs_per_node:
        return Layout.of(job, job.cluster.nodes, job.cluster.procs_per_node)
    accumulation = (job.batch.global_ or job.batch.micro) // job.batch.micro
    return Layout(1, job.parallel.tp, job.parallel.tp, job.batch.micro, accumulation)


def _write(plan: Plan) -> Path:
    path = plan.folder.with_suffix(".json")
    path.write_text(plan.model_dump_json(indent=2))
    return path


def _wait_while_it_prints(process: subprocess.Popen[bytes], log: Path, timeout: float) -> bool:
    """Waits for the process to end. Kills it, and returns False, if its log has not grown for `timeout` seconds."""
    while True:
        silent_for = time.time() - log.stat().st_mtime
        if silent_for >= timeout:
            kill_descendants(process.pid)
            process.kill()
            process.wait()
            return False
        try:
            process.wait(timeout - silent_for)
        except subprocess.TimeoutExpired:
            continue
        return True


def _check_has_learnt(record: Record, job: Job) -> None:
    """Two runs that do nothing prove nothing."""
    steps = [logged.values for logged in record.logs if "loss" in logged.values]
    if not steps:
        message = "The script took no step with transformers' Trainer or a subclass, so there is nothing to compare."
        fix = "pass --built-in to verify the layout without the script."
        raise Failure(job.finding("verify-unsupported", "script", message, fix))
    norms = [step.get("grad_norm", 1.0) for step in steps]
    if not any(norms) or not all(map(math.isfinite, norms)):
        message = "In one process the gradients are zero or not finite, so a comparison would prove nothing."
        fix = "check that the first rows have labels within max_length."
        raise Failure(job.finding("verify-failed", "script", message, fix))
