"""`check`: every finding about a set of files, in the order of the files and their lines."""

import re
from dataclasses import dataclass

from mnlaunch.check import job_rules
from mnlaunch.check.accelerate_keys import accelerate_findings
from mnlaunch.check.cluster_rules import cluster_findings, script_findings, size_finding
from mnlaunch.check.inputs import Inputs, read_inputs
from mnlaunch.check.master_rules import master_findings
from mnlaunch.check.readers import reader_findings
from mnlaunch.check.sources import Kind
from mnlaunch.check.torchrun_flags import misspelt_flag
from mnlaunch.check.training_rules import training_findings
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.load import job_of
from mnlaunch.job.secrets import redacted

_ABOUT_ABSENCE = ("missing-key", "master-address-missing", "multinode-launcher", "weights-not-gathered")


@dataclass(frozen=True)
class CheckReport:
    files: dict[str, Kind]  # each file that was read, and its kind
    findings: list[Finding]
    invalid_job: bool


def check_files(files: list[str]) -> CheckReport:
    inputs = read_inputs(files)
    findings = file_findings(inputs)
    invalid_job = False
    jobs = inputs.of_kind("job")
    setups = [setup for setup in inputs.setups if setup.tool != "mnlaunch"]
    for source in jobs:
        try:
            job = job_of(source.document)
        except UsageError as failure:
            findings += failure.findings
            invalid_job = True
            continue
        findings += job_rules.own_findings(job)
        if len(jobs) == 1 and len(setups) <= 1 and len(inputs.scripts) <= 1:
            findings += job_rules.disagreements(job, setups, inputs.scripts)
    kinds: dict[str, Kind] = {}
    for source in filter(None, inputs.sources.values()):
        kinds.setdefault(source.file, source.kind)
    order = {file: index for index, file in enumerate(dict.fromkeys([*files, *kinds]))}
    unique = sorted(
        dict.fromkeys(map(redacted, findings)),
        key=lambda item: (order.get(item.file or "", len(order)), item.line or 0),
    )
    return CheckReport(kinds, unique, invalid_job)


def file_findings(inputs: Inputs) -> list[Finding]:
    """About everything but job files."""
    findings = list(inputs.findings)
    for source in filter(None, inputs.sources.values()):
        findings += source.findings
    for source in inputs.of_kind("accelerate"):
        findings += accelerate_findings(source)
    for source in inputs.of_kind("deepspeed"):
        findings += reader_findings(source, inputs.setups)
    for script in inputs.scripts:
        findings += script.findings
        findings += script_findings(script, [setup for setup in inputs.setups if setup.script is script])
    configs = {source.file for source in inputs.of_kind("accelerate")}
    invalid = {(each.file, each.line) for each in findings if each.code == "invalid-value" and each.file in configs}
    for setup in inputs.setups:
        if misspelt := misspelt_flag(setup):  # what else is wrong there may follow from it
            findings.append(misspelt)
            continue
        size = size_finding(setup)
        found = [*cluster_findings(setup), *master_findings(setup), *training_findings(setup, size is None)]
        findings += [each for each in filter(None, [size, *found]) if (each.file, each.line) not in invalid]
    return _without_echoes(findings)


def _without_echoes(findings: list[Finding]) -> list[Finding]:
    """A key that is misspelt or misplaced is missing too, and that is the same mistake."""
    meant = set()
    for finding in findings:
        if finding.code == "unknown-key":
            guess = re.match(r"did you mean (?:\w+\.)*(\w+)", finding.fix)
            meant.add(guess[1] if guess else finding.message.partition(" ")[0].rpartition(".")[2])
    return [
        finding
        for finding in findings
        if finding.code not in _ABOUT_ABSENCE or meant.isdisjoint(re.findall(r"\w+_\w+", finding.message))
    ]
