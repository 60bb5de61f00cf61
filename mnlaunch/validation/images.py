"""What cannot be combined with images. Only the rows tell whether a job has any, unless it sets an option for them."""

from collections.abc import Iterator, Mapping
from typing import Any

from mnlaunch.families.config import ModelConfig
from mnlaunch.families.vision import VISION, Vision
from mnlaunch.findings import Finding
from mnlaunch.job.schema import Job
from mnlaunch.validation import context_parallel
from mnlaunch.validation.options import adapts, lora_targets, placed, uses_lora

# The options under `train` that only rows with images have a use for.
IMAGE_OPTIONS = ("freeze_vision_tower", "image_max_pixels", "dataset_image_folder")
FEWEST_PIXELS = 32 * 32  # of one token, in Qwen3.5

_AS_TEXT = "to train on the text alone, leave the images out with `columns` in an entry of `datasets`."


def asks_for_images(train: Mapping[str, Any]) -> bool:
    """Whether the options say that the rows have images."""
    return any(train.get(name) is not None for name in IMAGE_OPTIONS)


def image_refusals(options: Mapping[str, Any], model_type: str) -> Iterator[tuple[str, Finding]]:
    """Why rows with images cannot be trained on, each with the option at fault.

    Args:
        options: The trainer's options by name, with "method" and the job's "cp".
        model_type: The model's.
    """
    vision = VISION.get(model_type)
    if vision is None:
        families = " and ".join(dict.fromkeys(each.label for each in VISION.values()))
        message = f"The built-in SFT trains {families} models on images, and this model's type is {model_type:.60}."
        fix = f"choose such a model, or set `script` to trl.scripts.sft or to a script of your own; or, {_AS_TEXT}"
        yield "model_name_or_path", _unsupported(message, fix)
    elif options["method"] != "sft":
        message = f"Of the built-in methods only SFT trains on images, and this job's is {options['method']}."
        yield "model_name_or_path", _unsupported(message, f"set `script` to a script of your own; or, {_AS_TEXT}")
    else:
        yield from _option_refusals(options, vision)


def _option_refusals(options: Mapping[str, Any], vision: Vision) -> Iterator[tuple[str, Finding]]:
    for name in ("packing", "eval_packing", "padding_free"):
        if options.get(name):
            yield name, _unsupported(f"{name} is set, and rows with images cannot share a sequence.", "remove it.")
    if options.get("cp", 1) > 1:
        message = "Context parallelism serves rows of text, and these have images."
        yield "model_name_or_path", Finding("cp-unsupported", message, context_parallel.FIX)
    if options.get("dataset_streaming"):
        message = "dataset_streaming is set, and a stream's images cannot be checked and counted beforehand."
        yield "dataset_streaming", _unsupported(message, "remove it. Images are read only when a step needs them.")
    if options.get("truncation_mode") == "keep_end" and options.get("max_length"):
        message = "truncation_mode is keep_end, which would cut an image off and train on the answer about it."
        yield "truncation_mode", _unsupported(message, "remove it.")
    loading = options.get("model_init_kwargs")
    attention = options.get("attn_implementation")
    if isinstance(loading, dict):
        attention = loading.get("attn_implementation", attention)
    if vision.is_bidirectional and "flash" in str(attention):
        message = f"In {vision.label}, an image's tokens all see each other, and flash attention would not let them."
        yield "attn_implementation", _unsupported(message, "set attn_implementation to sdpa.")

    pixels = options.get("image_max_pixels")
    if pixels is not None and vision.has_fixed_size:
        message = f"image_max_pixels is set, and {vision.label} gives every image the same size."
        yield "image_max_pixels", Finding("contradiction", message, "remove it.")
    elif pixels is not None and pixels < FEWEST_PIXELS:
        fix = f"give an image's width times its height, such as 1048576, and at least {FEWEST_PIXELS}."
        yield "image_max_pixels", Finding("invalid-value", f"image_max_pixels is {pixels}.", fix)


def _unsupported(message: str, fix: str) -> Finding:
    return Finding("images-unsupported", message, fix)


def trains_tower(job: Job, config: ModelConfig) -> bool:
    """Whether rows with images would train any of the vision tower, or an adapter on it."""
    if job.train.get("freeze_vision_tower"):
        return False
    if not uses_lora(job) or job.train.get("lora_modules_to_save"):
        return True
    targets = lora_targets(job, config)
    return any(adapts(targets, name) for name in VISION[config.model_type].linears)


def findings(job: Job, config: ModelConfig) -> list[Finding]:
    """The refusals of a built-in trainer's job whose options show that it has images."""
    if not asks_for_images(job.train):
        return []
    options = {**job.train, "method": job.method, "cp": job.parallel.cp}
    refusals = list(image_refusals(options, config.model_type))
    if not refusals and job.train.get("freeze_vision_tower") is False and not trains_tower(job, config):
        names = ", ".join(VISION[config.model_type].linears)
        message = "freeze_vision_tower is false, and the LoRA adapter has no layer of the vision tower to train."
        fix = f"set lora_target_modules to all-linear, or add some of {names} to it."
        refusals.append(("freeze_vision_tower", Finding("contradiction", message, fix)))
    return [placed(job, f"train.{option}", refusal) for option, refusal in refusals]
