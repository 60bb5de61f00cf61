"""What each engine can do with the `parallel` section, and the nearest choice for what it cannot."""

from collections.abc import Iterator
from itertools import islice

from mnlaunch.findings import Finding
from mnlaunch.job import overlay
from mnlaunch.job.document import KeyPath, dotted
from mnlaunch.job.schema import Job

ENGINE_NAMES = {"deepspeed": "DeepSpeed", "fsdp2": "FSDP2"}
STAGES = {"deepspeed": (0, 1, 2, 3), "fsdp2": (2, 3)}
OFFLOADS = {"deepspeed": ("none", "optimizer", "all"), "fsdp2": ("none", "all")}

_MAX_FINDINGS = 20
# The job's own key for a DeepSpeed key, by a part of the latter's name. The first match counts.
_COUNTERPARTS = {
    "offload": "parallel.offload",
    "hpz": "parallel.shard_nodes",
    "mics": "parallel.shard_nodes",
    "tensor_parallel": "parallel.tp",
    "sequence_parallel": "parallel.sequence_parallel",
    "stage3_max": "parallel.zero_stage",
    "optimizer": "train.optim",
    "scheduler": "train.lr_scheduler_type",
    "gradient_clipping": "train.max_grad_norm",
    "activation_checkpointing": "train.activation_checkpointing",
    "micro_batch": "batch.micro",
    "batch_size": "batch.global",
    "accumulation_steps": "batch.global",
    "16.enabled": "precision",
}


def engine_findings(job: Job) -> list[Finding]:
    """Findings for the keys that the job's engine cannot follow."""
    if job.parallel.engine == "fsdp2":
        return [*_parallel_findings(job), *islice(_overlay_findings(job), _MAX_FINDINGS)]
    if job.parallel.shard_nodes is None:
        return []
    message = "parallel.shard_nodes is FSDP2's hybrid sharding, and parallel.engine is deepspeed."
    return [job.finding("contradiction", "parallel.shard_nodes", message, "set parallel.engine to fsdp2.")]


def _parallel_findings(job: Job) -> Iterator[Finding]:
    """The `parallel` settings that FSDP2 does not have."""
    stage = job.parallel.zero_stage
    if stage not in STAGES["fsdp2"]:
        message = f"FSDP2 has no counterpart of ZeRO stage {stage}: it always shards the gradients and the optimizer."
        fix = "set parallel.zero_stage to 2, which keeps the weights gathered, or parallel.engine to deepspeed."
        yield job.finding("contradiction", "parallel.zero_stage", message, fix)
    if job.parallel.offload not in OFFLOADS["fsdp2"]:
        message = "FSDP2 offloads the optimizer only together with the weights."
        fix = "set parallel.offload to all, at zero_stage 3, or parallel.engine to deepspeed."
        yield job.finding("contradiction", "parallel.offload", message, fix)


def _overlay_findings(job: Job) -> Iterator[Finding]:
    """A finding for each setting under `deepspeed`, two levels deep, since FSDP2 reads none of them."""
    settings = dict.fromkeys(path[:2] for path, _ in overlay.leaves(job.deepspeed))
    for path in settings:
        message = f"deepspeed.{dotted(path):.200} would have no effect: parallel.engine is fsdp2."
        counterpart = _counterpart(path)
        instead = f" and use {counterpart}" if counterpart else ""
        fix = f"remove it{instead}, or set parallel.engine to deepspeed."
        yield job.finding("contradiction", ("deepspeed", *path), message, fix)


def _counterpart(path: KeyPath) -> str | None:
    """The job key that does what this DeepSpeed key does, if there is one."""
    if path == ("zero_optimization", "stage"):
        return "parallel.zero_stage"
    for part, job_key in _COUNTERPARTS.items():
        if part in dotted(path):
            return job_key
    return None
