"""`validate(job)`: the reasons to refuse a job that has loaded. It needs no training library and no network."""

import os
from pathlib import Path

from mnlaunch.configs.kubernetes.manifests import Manifests
from mnlaunch.configs.rank import RankConfig
from mnlaunch.configs.sbatch_options import requested_size, sbatch_options
from mnlaunch.families.adapter import with_adapter_options
from mnlaunch.families.config import ModelConfig, local_config
from mnlaunch.findings import Failure, Finding, UsageError, ok
from mnlaunch.job.layout import ARITHMETIC_CODES
from mnlaunch.job.load import layout_of
from mnlaunch.job.schema import Job
from mnlaunch.methods import METHODS, needs_decoder
from mnlaunch.validation import context_parallel, everyday, images, long_sequences, model, options, script, trl_scripts
from mnlaunch.validation.known_keys import section_findings

# The refusals that another engine, tp, ZeRO stage or micro batch would lift.
LAYOUT_CODES = (
    *ARITHMETIC_CODES,
    "tp-unsupported",
    "cp-unsupported",
    "engine-unsupported",
    "optimizer-unsupported",
    "script-unsupported",
)


def validate(job: Job, *, slurm: bool = False, files: bool = True) -> list[Finding]:
    """Raises UsageError if the job is refused, and else returns its warnings. The options are `job_findings`'s."""
    findings = job_findings(job, slurm=slurm, files=files)
    if not ok(findings):
        raise UsageError(*findings)
    return findings


def job_findings(
    job: Job, *, slurm: bool = False, files: bool = True, config: ModelConfig | None = None
) -> list[Finding]:
    """Errors and warnings. `slurm` adds the schedulers' sections, which a job that has its nodes no longer needs.

    Without `files`, the model's config and the script are not read, so every node comes to the same result.
    One that is not on this machine is passed over: the job may be meant for another.
    """
    findings = section_findings(job) + (_slurm_findings(job) + _kubernetes_findings(job) if slurm else [])
    findings += _variable_findings(job)
    if files:
        findings += trl_scripts.name_findings(job)
    findings += trl_scripts.option_findings(job)
    read_script = files and os.path.isfile(job.script_file or "")
    findings += options.rule_findings(job, read_script)
    try:
        if files:
            findings += model.adapter_findings(job)
            job = with_adapter_options(job)
        config = config or (local_config(job) if files else None)
        if not job.script:
            findings += _built_in_trainer_findings(job, config)
        findings += long_sequences.findings(job, config)
        return findings + parallel_findings(job, config, read_script)
    except UsageError as invalid_config:
        return findings + invalid_config.findings + parallel_findings(job, None, read_script)


def _variable_findings(job: Job) -> list[Finding]:
    """A value under `env` that the ranks would refuse for one of mnlaunch's own variables."""
    try:
        RankConfig().with_variables(job.env)
    except Failure as failure:
        return [options.placed(job, "env", finding) for finding in failure.findings]
    return []


def _built_in_trainer_findings(job: Job, config: ModelConfig | None) -> list[Finding]:
    """What the job's method cannot train. A user's script has options and a model of its own."""
    method = METHODS[job.method]
    findings = options.trainer_findings(job) + everyday.findings(job)
    if config:
        findings += model.trainer_findings(job, config)
        findings += images.findings(job, config)
        if config.is_encoder_decoder and method.encoder_decoder_trainer is None:
            findings.append(options.placed(job, "train.model_name_or_path", needs_decoder(method)))
    for each in method.option_problems(job.train):
        key = f"train.{each.option}"
        findings.append(job.finding(each.code, key, f"{key} {each.problem}.", each.fix))
    return findings


def parallel_findings(job: Job, config: ModelConfig | None, read_script: bool = True) -> list[Finding]:
    """The part that depends on the `parallel` section. `plan` lists only layouts for which it is empty."""
    parallel = job.parallel
    findings = options.sharding_findings(job) if parallel.tp > 1 or parallel.zero_stage else []
    findings += options.engine_findings(job, config)
    findings += options.generation_findings(job)
    if parallel.tp > 1:
        findings += options.tp_findings(job, config)
        findings += model.tp_findings(job, config) if config else []
        findings += script.tp_findings(job.script_file) if job.script_file and read_script else []
    if parallel.cp > 1:
        findings += context_parallel.findings(job, config)
    return findings


def _kubernetes_findings(job: Job) -> list[Finding]:
    """The section itself. The ranks on a node may still be for `plan` to choose."""
    if not job.for_kubernetes:
        return []
    try:
        Manifests.of(job if job.cluster.has_unequal_nodes else job.with_cluster(procs_per_node=1))
    except UsageError as failure:
        return failure.findings
    return []


def _slurm_findings(job: Job) -> list[Finding]:
    """The section itself, and the layout on as many nodes and GPUs as it asks for."""
    try:
        asked_nodes, asked_gpus = requested_size(job)
        nodes, procs = job.cluster.nodes or asked_nodes, job.cluster.procs_per_node or asked_gpus
        if job.slurm or not job.cluster.has_unequal_nodes:  # unequal nodes are for a launch by hand or over ssh
            sbatch_options(job, nodes or 1, Path())
        if nodes and procs:
            layout_of(job, nodes, procs)
    except UsageError as failure:
        return [finding for finding in failure.findings if finding.severity == "error"]
    return []
