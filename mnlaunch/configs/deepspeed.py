"""A job's DeepSpeed config."""

from typing import Any

from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job


def deepspeed_config(job: Job, layout: Layout | None) -> dict[str, Any]:
    """Without a layout, the batch sizes are "auto": the trainer's flags fill them in, on a cluster of any size."""
    parallel = job.parallel
    zero: dict[str, Any] = {"stage": parallel.zero_stage}
    if parallel.zero_stage:
        zero |= {"overlap_comm": True, "contiguous_gradients": True, "reduce_bucket_size": "auto"}
    if parallel.zero_stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    if parallel.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if parallel.offload == "all":
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": layout.micro_batch if layout else "auto",
        "gradient_accumulation_steps": layout.accumulation if layout else "auto",
        "train_batch_size": "auto",  # transformers fills it in as if tp were 1, and would reject the true figure
        "gradient_clipping": "auto",
        "bf16": {"enabled": job.precision == "bf16" if layout else "auto"},
        "fp16": {"enabled": job.precision == "fp16" if layout else "auto"},
        "zero_optimization": zero,
    }
    if parallel.tp > 1:
        config["tensor_parallel"] = {"autotp_size": parallel.tp}
    overlay = {key: value for key, value in job.deepspeed.items() if key != "train_batch_size"}
    return _merged(config, overlay)


def _merged(base: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overlay.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merged(base[key], value)
        elif value != "auto" or key not in base:
            merged[key] = value
    return merged
