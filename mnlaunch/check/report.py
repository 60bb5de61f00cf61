"""The entry point of `mnlaunch check`: reads the files, applies every rule, and orders the findings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mnlaunch.check import job_rules
from mnlaunch.check.cluster_rules import cluster_findings, script_findings
from mnlaunch.check.config_rules import accelerate_findings, deepspeed_findings
from mnlaunch.check.inputs import Inputs, read_inputs
from mnlaunch.check.master_rules import master_findings, misspelt_torchrun_flag
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.size_rules import size_finding
from mnlaunch.check.sources import Kind
from mnlaunch.check.trainer_flags import retired_findings, takes_trainer_flags
from mnlaunch.check.training_rules import training_findings
from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job.load import job_of
from mnlaunch.job.secrets import redacted

# Findings that say a key is not set.
_ABOUT_ABSENCE = ("missing-key", "master-address-missing", "multinode-launcher", "weights-not-gathered")


@dataclass(frozen=True)
class CheckReport:
    """The result of `mnlaunch check`.

    Attributes:
        files: Each file that was read, and its kind.
        findings: In the order of the files and their lines, with secrets masked.
        invalid_job: Whether a job file among them failed to load.
    """

    files: dict[str, Kind]
    findings: list[Finding]
    invalid_job: bool


def check_files(files: list[str], overrides: Sequence[str] = ()) -> CheckReport:
    """Check the given files, and those that they name, alone and against each other.

    Args:
        files: Their paths.
        overrides: Texts of the form `key.path=value`, which apply to each job among them.
    """
    inputs = read_inputs(files)
    findings = file_findings(inputs)

    jobs = inputs.of_kind("job")
    setups = [setup for setup in inputs.setups if setup.tool != "mnlaunch"]
    describe_one_run = len(jobs) == 1 and len(setups) <= 1 and len(inputs.scripts) <= 1
    invalid_job = False
    if overrides and not jobs and ok(inputs.findings):
        message = "--set changes a job, and none of these files is one."
        findings.append(Finding("invalid-value", message, "give the job file too, or remove it.", file="command line"))
        invalid_job = True
    for source in jobs:
        try:
            job = job_of(source.document, overrides)
        except UsageError as failure:
            findings += failure.findings
            invalid_job = True
            continue
        findings += job_rules.own_findings(job)
        if describe_one_run:
            findings += job_rules.disagreements(job, setups, inputs.scripts)

    kinds: dict[str, Kind] = {}
    for source in inputs.parsed:
        kinds.setdefault(source.file, source.kind)  # a script comes before the job that it carries
    return CheckReport(kinds, _in_order(findings, [*files, *kinds]), invalid_job)


def _in_order(findings: list[Finding], files: list[str]) -> list[Finding]:
    """The findings with secrets masked, each once, sorted by their file's place in `files` and then by line."""
    positions: dict[str | None, int] = {}
    for file in files:
        positions.setdefault(file, len(positions))

    def place(finding: Finding) -> tuple[int, int]:
        return positions.get(finding.file, len(positions)), finding.line or 0

    unique = dict.fromkeys(map(redacted, findings))
    return sorted(unique, key=place)


def file_findings(inputs: Inputs) -> list[Finding]:
    """The findings about everything but job files."""
    findings = list(inputs.findings)
    for source in inputs.parsed:
        findings += source.findings
    for source in inputs.of_kind("accelerate"):
        findings += accelerate_findings(source)
    for source in inputs.of_kind("deepspeed"):
        findings += deepspeed_findings(source, inputs.setups)
    for script in inputs.scripts:
        own_setups = [setup for setup in inputs.setups if setup.script is script]
        findings += script.findings
        findings += script_findings(script, own_setups)

    # One mistake gives one finding, so an invalid value in an accelerate config is not also judged by its effects.
    accelerate_files = {source.file for source in inputs.of_kind("accelerate")}
    invalid_lines = set()
    for finding in findings:
        if finding.code == "invalid-value" and finding.file in accelerate_files:
            invalid_lines.add((finding.file, finding.line))
    for setup in inputs.setups:
        for finding in _setup_findings(setup):
            if (finding.file, finding.line) not in invalid_lines:
                findings.append(finding)
    return _without_consequences(findings)


def _setup_findings(setup: LaunchSetup) -> list[Finding]:
    misspelling = misspelt_torchrun_flag(setup)
    if misspelling:  # whatever else is wrong there may follow from it
        return [misspelling]
    findings = []
    wrong_size = size_finding(setup)
    if wrong_size:
        findings.append(wrong_size)
    findings += cluster_findings(setup)
    findings += master_findings(setup)
    # LLaMA-Factory and Axolotl have options of their own under those names.
    is_for_a_script = (
        setup.launch and not re.search(r"axolotl|llamafactory", setup.entry) and not setup.options["stage"]
    )
    if setup.launch and is_for_a_script and takes_trainer_flags(setup, setup.launch):
        findings += retired_findings(setup.options, setup.entry_text)
    findings += training_findings(setup, size_is_right=wrong_size is None)
    return findings


def _without_consequences(findings: list[Finding]) -> list[Finding]:
    """Drop each finding that a key is missing, where another says that the key is misspelt or misplaced."""
    intended_keys = {_intended_key(finding) for finding in findings if finding.code == "unknown-key"}
    kept = []
    for finding in findings:
        named_keys = re.findall(r"\w+_\w+", finding.message)
        if finding.code not in _ABOUT_ABSENCE or intended_keys.isdisjoint(named_keys):
            kept.append(finding)
    return kept


def _intended_key(unknown_key: Finding) -> str:
    """The last part of the key that an `unknown-key` finding suggests, or else of the one that its message names."""
    suggestion = re.match(r"did you mean (?:\w+\.)*(\w+)", unknown_key.fix)
    if suggestion:
        return suggestion[1]
    dotted_key = unknown_key.message.partition(" ")[0]
    return dotted_key.rpartition(".")[2]
