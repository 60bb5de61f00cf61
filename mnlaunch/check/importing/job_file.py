"""The entry point of `mnlaunch init --from`: the job file's text, and what it could not carry over."""

import os
from collections.abc import Callable
from pathlib import Path

from mnlaunch.check.importing.arguments import assume_required, carry_options
from mnlaunch.check.importing.batch_script import carry_script
from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.launcher import carry_batch, carry_cluster, carry_precision
from mnlaunch.check.importing.tools import llama_factory
from mnlaunch.check.importing.tools.llama_factory_data import read_dataset_info
from mnlaunch.check.importing.tools.recognizing import carry_tool, inline_deepspeed, tool_of
from mnlaunch.check.importing.zero import carry_overlay, carry_parallel
from mnlaunch.check.inputs import Inputs, read_inputs
from mnlaunch.check.report import file_findings
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import SourceFile
from mnlaunch.configs.sbatch_options import sbatch_options
from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job.document import parse
from mnlaunch.job.load import job_of
from mnlaunch.job.schema import Job
from mnlaunch.job.secrets import redacted
from mnlaunch.validation.options import rule_findings

_TITLE = "An mnlaunch job, imported. Paths are relative to the folder that you run mnlaunch in."


def import_job(files: list[str], save_template: Callable[[str], str] | None = None) -> tuple[str, list[Finding]]:
    """Build a job from the files of one run: accelerate's, DeepSpeed's, sbatch's, Axolotl's or LLaMA-Factory's.

    Args:
        files: Their paths.
        save_template: Stores the chat template that the job needs, if it needs one, and returns its path.

    Returns:
        The job file's text, and notes on what was assumed or not carried over.

    Raises:
        UsageError: A file cannot be read, or the files do not describe one run.
    """
    info_files = [file for file in files if "dataset_info" in os.path.basename(file)][:1]
    dataset_info = read_dataset_info(info_files[0]) if info_files else None
    inputs = read_inputs([file for file in files if file not in info_files])
    reading_findings = [redacted(finding) for finding in inputs.findings]
    if not ok(reading_findings):
        raise UsageError(*reading_findings)
    draft = Draft(notes=reading_findings)
    _carry_setup(draft, _only_setup(inputs), dataset_info)
    if draft.template and save_template:
        draft.set("train.chat_template_path", save_template(draft.template.value), draft.template)
    elif draft.template:
        draft.skip(draft.template, "the chat template was not saved", "set train.chat_template_path.")

    errors = [finding for finding in file_findings(inputs) if finding.severity == "error"]
    if errors:
        message = f"The old files have {len(errors)} error(s), so the job may not be what they were meant to say."
        draft.note(message, "see them with `mnlaunch check`.")

    notes = list(dict.fromkeys(draft.notes))
    notes.sort(key=lambda note: (note.file is None, note.file, note.line or 0))
    header = [_TITLE]
    for note in notes:
        if note.code == "not-imported":
            header.append(f"{note.file}:{note.line or 1}: {note.message}")
    return draft.render(header).text, notes


def _carry_setup(draft: Draft, setup: LaunchSetup, dataset_info: SourceFile | None) -> None:
    """Fill in the draft. The order matters: later steps read the keys that earlier ones have set."""
    tool = tool_of(setup)
    if dataset_info and tool != llama_factory.NAME:
        message = "It describes LLaMA-Factory's data sets, and no LLaMA-Factory job was given."
        raise UsageError(Finding("invalid-value", message, "give the job's YAML file too.", file=dataset_info.file))
    carry_cluster(draft, setup)
    if tool:
        setup = inline_deepspeed(setup)
        carry_tool(draft, setup, tool, dataset_info)
    else:
        carry_precision(draft, setup)
        carry_batch(draft, setup)
        carry_options(draft, setup)
        carry_parallel(draft, setup)
    if setup.script:
        carry_script(draft, setup, setup.script)
    job_so_far = _drop_invalid_keys(draft, drops_idle=bool(tool))
    carry_overlay(draft, setup, job_so_far)
    _drop_invalid_keys(draft)
    if not draft.has("script"):
        assume_required(draft)


def _only_setup(inputs: Inputs) -> LaunchSetup:
    """The one run that the files describe. Raises UsageError if there are more."""
    jobs = inputs.of_kind("job")
    if jobs:
        message = "It holds an mnlaunch job already."
        raise UsageError(Finding("invalid-value", message, "use that job as it is.", file=jobs[0].file))

    setups = inputs.setups
    under_srun = [setup for setup in setups if setup.step]
    if under_srun and all(setup.launch for setup in setups):  # the others are a script's branches for one node
        setups = under_srun
    if len(setups) > 1 or len(inputs.scripts) > 1:
        places = [_place_of(setup) for setup in setups]
        places += [script.source.file for script in inputs.scripts if not script.launches]
        message = f"The files describe more than one run: {', '.join(places)}."
        fix = "give one script, one accelerate config and one DeepSpeed config at most."
        raise UsageError(Finding("invalid-value", message, fix))

    setup = setups[0] if setups else LaunchSetup()
    if inputs.scripts and not setup.script:  # a script with no launch still has #SBATCH lines and exports
        setup.script = inputs.scripts[0]
    return setup


def _place_of(setup: LaunchSetup) -> str:
    if setup.launch:
        return setup.launch.at.place
    config = setup.accelerate or setup.deepspeed
    return config.file if config else ""


def _drop_invalid_keys(draft: Draft, drops_idle: bool = False) -> Job:
    """Withdraw keys until the draft is a valid job, and return that. The job's own checks say which, and why.

    With `drops_idle`, that includes the options that a job refuses, or that do nothing without another.
    """
    while True:
        rendered = draft.render([])
        try:
            job = job_of(parse(rendered.text, "job"), trains=False)
            sbatch_options(job, job.cluster.nodes or 1, Path())  # for its checks of the `slurm` section
            if drops_idle and not ok(problems := rule_findings(job, read_script=False)):
                raise UsageError(*problems)
            return job
        except UsageError as failure:
            keys_before = len(draft.values)
            for finding in failure.findings:
                key = rendered.key_by_line.get(finding.line or 0)
                if key and finding.severity == "error":
                    draft.withdraw(key, finding)
            if len(draft.values) == keys_before:
                raise
