"""Tries a job's `freeze` and `special_tokens` on its model without weights, so that a mistake costs no allocation."""

import os

from peft import LoraConfig

from mnlaunch.data.preview import options_of
from mnlaunch.families.adapter import on_base_model
from mnlaunch.findings import Failure, Finding
from mnlaunch.hub import loading_options
from mnlaunch.job.option_types import as_list
from mnlaunch.job.schema import Job
from mnlaunch.training.model.loading import hub_options, read_config, skeleton_of
from mnlaunch.training.trainers.model_changes import ModelChanges
from mnlaunch.validation.options import placed, uses_lora


def change_findings(job: Job) -> list[Finding]:
    """The refusals that the ranks would give. There are none for a script, or for a model that is not at hand."""
    key = "freeze" if job.train.get("freeze") else "special_tokens"
    if job.script:
        return []
    job = on_base_model(job)
    name = os.path.expanduser(job.train["model_name_or_path"])
    location = {"revision": job.train.get("model_revision"), "trust_remote_code": job.train.get("trust_remote_code")}
    location = hub_options({**location, **loading_options(job.train)})
    try:
        config = read_config(name, location)
    except Failure:
        return []
    options = {**options_of(job), "freeze": as_list(job.train.get("freeze") or [])}
    adapter = LoraConfig() if uses_lora(job) else None
    try:
        changes = ModelChanges.of(name, config, options, location, {"peft_config": adapter})
        changes.choose_trained(skeleton_of(config, location), adapter)
    except Failure as failure:
        return [placed(job, f"train.{key}", finding) for finding in failure.findings]
    return []
