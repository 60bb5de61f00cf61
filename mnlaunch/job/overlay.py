"""The `deepspeed` section: settings laid over the generated config, which must not contradict the job."""

from collections.abc import Iterator
from typing import Any

from mnlaunch.findings import Finding
from mnlaunch.job.document import SWITCHES, KeyPath, dotted, scalar
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job

# A DeepSpeed key that ends in one of these holds text, even where that looks like a number.
_TEXT_KEYS = ("name", "path", "dir", "file", "team", "group", "project")


def typed(value: Any, key: str = "") -> Any:
    """The section with its quoted numbers and switches as real ones, which DeepSpeed would not make of them."""
    if isinstance(value, dict):
        return {name: typed(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [typed(item, key) for item in value]
    if not isinstance(value, str) or key.endswith(_TEXT_KEYS):
        return value
    unquoted = scalar(value.strip())
    if unquoted is None:
        return value
    return SWITCHES.get(value.lower(), unquoted)


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each scalar in nested dicts and lists, with its path."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))
    else:
        yield path, value


def contradictions(job: Job, layout: Layout | None) -> list[Finding]:
    """The settings under `deepspeed` that say something else than the rest of the job."""
    decided = _decided(job, layout)
    findings = []
    for path, value in leaves(job.deepspeed):
        key = dotted(path)
        where = ("deepspeed", *path)
        if key in decided:
            allowed, job_key = decided[key]
            if value != "auto" and value not in allowed:
                message = f"deepspeed.{key} is {value!r:.80}, but {job_key} makes it {allowed[0]}."
                findings.append(job.finding("contradiction", where, message, f"remove it, and set {job_key}."))
        elif any(name.startswith(f"{key}.") for name in decided):
            message = f"deepspeed.{key} is {value!r:.80}, but DeepSpeed expects a section there."
            findings.append(job.finding("invalid-value", where, message, "remove it, or indent its keys below it."))
    if layout and layout.has_unequal_nodes:
        findings += _equal_node_findings(job, layout)
    return findings


def _equal_node_findings(job: Job, layout: Layout) -> Iterator[Finding]:
    """ZeRO++ takes every node to be as large as the rank's own, when it groups the ranks by node."""
    settings = dict(leaves(job.deepspeed))
    quantized = ("zero_optimization", "zero_quantized_gradients")
    if settings.get(quantized):
        message = f"deepspeed.{dotted(quantized)} needs equal nodes, and these have {layout.shape} ranks."
        yield job.finding("contradiction", ("deepspeed", *quantized), message, "remove it.")
    partition = ("zero_optimization", "zero_hpz_partition_size")
    size = settings.get(partition)
    if isinstance(size, int) and size > 1 and layout.ranks_to_split % size:
        message = f"deepspeed.{dotted(partition)} ({size}) does not divide the ranks on each node ({layout.shape})."
        fix = f"set it to {layout.ranks_to_split}, or remove it."
        yield job.finding("contradiction", ("deepspeed", *partition), message, fix)


def _decided(job: Job, layout: Layout | None) -> dict[str, tuple[list[Any], str]]:
    """For each DeepSpeed key that follows from the job: the values that agree with it, and the deciding job key."""
    offloads_optimizer = job.parallel.offload != "none"
    offloads_weights = job.parallel.offload == "all"
    max_grad_norm = scalar(str(job.train.get("max_grad_norm", 1.0)))
    decided: dict[str, tuple[list[Any], str]] = {
        "train_micro_batch_size_per_gpu": ([job.batch.micro], "batch.micro"),
        "gradient_clipping": ([max_grad_norm], "train.max_grad_norm"),
        "bf16.enabled": ([job.precision == "bf16"], "precision"),
        "bfloat16.enabled": ([job.precision == "bf16"], "precision"),
        "fp16.enabled": ([job.precision == "fp16"], "precision"),
        "tensor_parallel.autotp_size": ([job.parallel.tp], "parallel.tp"),
        "tensor_parallel.tp.tp_size": ([job.parallel.tp], "parallel.tp"),
        "sequence_parallel_size": ([1], "parallel.sequence_parallel"),
        "zero_optimization.stage": ([job.parallel.zero_stage], "parallel.zero_stage"),
        "zero_optimization.offload_optimizer.device": (_devices(offloads_optimizer), "parallel.offload"),
        "zero_optimization.offload_param.device": (_devices(offloads_weights), "parallel.offload"),
        "zero_optimization.cpu_offload": ([offloads_optimizer], "parallel.offload"),
        "zero_optimization.cpu_offload_param": ([offloads_weights], "parallel.offload"),
    }
    if layout:
        decided["gradient_accumulation_steps"] = ([layout.accumulation], "batch.global")
        decided["train_batch_size"] = ([layout.global_batch], "batch.global")
    return decided


def _devices(offloaded: bool) -> list[str]:
    return ["cpu", "nvme"] if offloaded else ["none"]
