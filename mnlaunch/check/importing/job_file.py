"""`init --from`: the job file's text, and what it could not carry over."""

from pathlib import Path

from mnlaunch.check.importing.arguments import carry_options
from mnlaunch.check.importing.batch_script import carry_script
from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.launcher import carry_batch, carry_cluster, carry_precision
from mnlaunch.check.importing.zero import carry_overlay, carry_parallel
from mnlaunch.check.inputs import Inputs, read_inputs
from mnlaunch.check.report import file_findings
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.configs.sbatch_options import sbatch_options
from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job.document import parse
from mnlaunch.job.load import job_of
from mnlaunch.job.schema import Job
from mnlaunch.job.secrets import redacted


def import_job(files: list[str]) -> tuple[str, list[Finding]]:
    inputs = read_inputs(files)
    if not ok(inputs.findings):
        raise UsageError(*map(redacted, inputs.findings))
    setup = _the_setup(inputs)
    draft = Draft(notes=list(map(redacted, inputs.findings)))
    for carry in (carry_cluster, carry_precision, carry_batch, carry_options, carry_parallel):
        carry(draft, setup)
    if setup.script:
        carry_script(draft, setup, setup.script)
    carry_overlay(draft, setup, _drop_invalid_keys(draft))
    _drop_invalid_keys(draft)
    if errors := sum(finding.severity == "error" for finding in file_findings(inputs)):
        message = f"The old files have {errors} error(s), so the job may not be what they were meant to say."
        draft.note(message, "see them with `mnlaunch check`.")
    notes = sorted(dict.fromkeys(draft.notes), key=lambda note: (note.file is None, note.file, note.line or 0))
    header = ["An mnlaunch job, imported. Paths are relative to the folder that you run mnlaunch in."]
    header += [f"{note.file}:{note.line or 1}: {note.message}" for note in notes if note.code == "not-imported"]
    return draft.text(header)[0], notes


def _the_setup(inputs: Inputs) -> LaunchSetup:
    for source in inputs.of_kind("job"):
        raise _unusable("It holds an mnlaunch job already.", "use that job as it is.", source.file)
    setups = inputs.setups
    if len(setups) > 1 and all(setup.launch for setup in setups):  # a script with a branch for one node
        setups = [setup for setup in setups if setup.launch and setup.launch.step] or setups
    if len(setups) > 1 or len(inputs.scripts) > 1:
        places = [setup.launch.at.place if setup.launch else _config_of(setup) for setup in setups]
        places += [script.source.file for script in inputs.scripts if not script.launches]
        message = f"The files describe more than one run: {', '.join(places)}."
        raise _unusable(message, "give one script, one accelerate config and one DeepSpeed config at most.", None)
    setup = setups[0] if setups else LaunchSetup()
    setup.script = setup.script or next(iter(inputs.scripts), None)
    return setup


def _config_of(setup: LaunchSetup) -> str:
    source = setup.accelerate or setup.deepspeed
    return source.file if source else ""


def _unusable(message: str, fix: str, file: str | None) -> UsageError:
    return UsageError(Finding("invalid-value", message, fix, file=file))


def _drop_invalid_keys(draft: Draft) -> Job:
    """Withdraw keys until the draft is a valid job. The job's own checks say which, and why."""
    while True:
        text, keys = draft.text([])
        try:
            job = job_of(parse(text, "job"), trains=False)
            sbatch_options(job, job.cluster.nodes or 1, Path())
            return job
        except UsageError as failure:
            before = len(draft.values)
            for finding in failure.findings:
                if finding.severity == "error" and (path := keys.get(finding.line or 0)):
                    draft.withdraw(path, finding)
            if len(draft.values) == before:
                raise
