"""What context parallelism cannot serve."""

from collections.abc import Iterator

from mnlaunch.families.catalog import TESTED_FAMILIES, tested_family
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.packing import APART, packed_rows_in
from mnlaunch.findings import Finding
from mnlaunch.job.document import as_number
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.validation.options import placed

FIX = "set parallel.cp to 1. parallel.tp with sequence_parallel, and parallel.mlp_tiles, also make room for long rows."

_OPTION_REASONS = {
    "label_smoothing_factor": "needs the logits of all tokens on every rank",
    "neftune_noise_alpha": "scales its noise by the padded length of a row",
}


def findings(job: Job, config: ModelConfig | None) -> list[Finding]:
    """For a job with cp above 1. The model is checked only where its config is at hand."""
    found = list(_job_findings(job))
    runs_own_code = bool(config and config.has_remote_code and as_bool(job.train.get("trust_remote_code")))
    refusal = model_refusal(config, runs_own_code) if config else None
    if refusal:
        found.append(placed(job, "parallel.cp", refusal))
    return found


def _job_findings(job: Job) -> Iterator[Finding]:
    if job.script:
        message = "Context parallelism serves the built-in SFT and DPO, and this job has a script of its own."
        yield job.finding("cp-unsupported", "parallel.cp", message, FIX)
    for name, reason in _OPTION_REASONS.items():
        if as_number(job.train.get(name)):
            message = f"train.{name} {reason}, so it does not go with parallel.cp."
            yield job.finding("cp-unsupported", f"train.{name}", message, "remove it, or set parallel.cp to 1.")


def model_refusal(config: ModelConfig, runs_own_code: bool) -> Finding | None:
    """Why this model's tokens cannot be divided between ranks, or None."""
    reason = "it runs its repository's own code" if runs_own_code else _reason(config)
    if reason is None:
        return None
    return Finding("cp-unsupported", f"Context parallelism cannot serve {config.name}: {reason}.", FIX)


def _reason(config: ModelConfig) -> str | None:
    family = tested_family(config.model_type, config.text_type)
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if family is None:
        return f"only these families are known to mix tokens in attention alone: {', '.join(_served_families())}"
    if packed_rows_in(config) != APART:
        return "it has layers that carry a state from token to token"
    if config.value("use_bidirectional_attention") or config.value("is_causal") is False:
        return "its attention is not causal"
    if family.tp_blocks[0].head_vectors or config.value("attn_logit_softcapping"):
        return "its attention has sinks or capped scores, which the variable-length kernels lack"
    return None


def _served_families() -> list[str]:
    return sorted(name for name in TESTED_FAMILIES if _reason(ModelConfig({"model_type": name})) is None)
