"""A trial trains a shrunken model twice, with a job's layout and as one stock process, and compares the two."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from mnlaunch.cluster.gpus import Gpu
from mnlaunch.data.paths import is_here
from mnlaunch.data.preview import options_of, sample_has_images
from mnlaunch.families.adapter import on_base_model
from mnlaunch.families.vision import VISION
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from
from mnlaunch.job.mixture import sources_of
from mnlaunch.job.schema import Job
from mnlaunch.methods import DEFAULT_METHOD, METHODS
from mnlaunch.methods.spec import MethodSpec
from mnlaunch.training.model.loading import read_config, skeleton_of
from mnlaunch.training.model.tensor_parallel.plan import plan_split
from mnlaunch.validation.images import asks_for_images, image_refusals
from mnlaunch.verify import images, tiny
from mnlaunch.verify.layout import MICRO, SmallLayout, layout_sections, world_size
from mnlaunch.verify.parity import CHECKPOINTING_OPTIONS, LIMITS, PROBE, STEPS, Differences, train_stock
from mnlaunch.verify.shrinking import shrink

_ROWS = 99
_MAX_LENGTH = 37

# Prefixes of the options, common to all methods, that change what is computed. The trial keeps the job's values.
_KEPT_OPTIONS = (
    "use_peft",
    "lora_",
    "use_rslora",
    "use_dora",
    "activation_check",
    "gradient_check",
    "packing",
    "padding_free",
    "loss_type",
    "label_smoothing",
    "router_aux_loss_coef",
    "freeze_vision_tower",
)


@dataclass(frozen=True)
class Trial(SmallLayout):
    """A small layout that runs a built-in trainer. Its folder holds the model, the data and both runs.

    Attributes:
        has_routers: Whether the model is a mixture of experts, whose auxiliary loss depends on the micro-batch.
        has_images: Whether some of the rows have images, as the job's do.
    """

    has_routers: bool = False
    has_images: bool = False

    @classmethod
    def of(cls, job: Job, folder: Path, gpu: Gpu | None = None) -> "Trial":
        """Writes the shrunken model and its data into `folder`. Of the real model, only the config is read."""
        job = on_base_model(job)
        sections = layout_sections(job, gpu)
        small = shrink(_splittable_config(job), job.parallel.tp)
        train = _train_options(job, folder)
        has_images = _has_images(job, small)
        if has_images:
            images.write_model(small, folder / "model")
            images.write_data(folder / "data", images.mixed_counts(sections["batch"]["global"]))
            train |= {"max_length": None, "train_sampling_strategy": "sequential"}
        else:
            _write_model_and_data(small, METHODS[job.method], folder)
        sections |= {"method": job.method, "train": train}
        has_routers = hasattr(small.get_text_config(), "output_router_logits")
        return cls(folder, job_from(sections).model_dump(), gpu, has_routers, has_images)

    @property
    def method(self) -> MethodSpec:
        return METHODS[self.job["method"]]

    def __str__(self) -> str:
        """The layout and what it trains, as in "tp 2 x dp 2, ZeRO-3, LoRA"."""
        parts = [super().__str__()]
        if self.method is not DEFAULT_METHOD:
            parts.append(self.method.label)
        if self.job["train"].get("use_peft"):
            parts.append("LoRA")
        if self.has_images:
            parts.append("images with a frozen tower" if self.job["train"].get("freeze_vision_tower") else "images")
        return ", ".join(parts)

    def train_reference(self) -> None:
        """Trains the stock process, which is this one."""
        train = {name: value for name, value in self.job["train"].items() if name not in CHECKPOINTING_OPTIONS}
        depends_on_micro_batch = self.has_routers or self.method.has_batch_loss(train)
        micro = MICRO if depends_on_micro_batch else None
        with open(self.folder / "reference.log", "w") as log, contextlib.redirect_stderr(log):
            train_stock(train, self.job["batch"]["global"], self.folder / "reference", micro, self.method.name)

    def train_both(self) -> None:
        """Trains the layout, and the reference meanwhile."""
        with self.running({"HF_HUB_OFFLINE": "1"}):
            self.train_reference()

    def compare(self) -> tuple[Differences, list[Finding]]:
        """Returns how far the two runs are apart, and a finding if that is beyond a limit."""
        differences = Differences.between(self.folder / "layout", self.folder / "reference")
        exceeded = differences.beyond_limits()
        if not exceeded:
            return differences, []
        gaps = "; ".join(f"{name} by {getattr(differences, name):.1e} (limit {LIMITS[name]:.0e})" for name in exceeded)
        message = f"With {self}, training differs from one process: {gaps}. Worst: {differences.worst_weight}."
        parallel = self.job["parallel"]
        axes = "parallel.tp and parallel.cp" if parallel["cp"] > 1 else "parallel.tp"
        fix = f"do not train with this layout: set {axes} to 1, and verify again."
        if parallel["tp"] == parallel["cp"] == 1:
            fix = "do not train with this layout: choose another parallel.zero_stage or engine, and verify again."
        if self.gpu and self.job["kernels"] != "off":
            fix = f"do not train with this layout: set kernels to off, or {axes} to 1, and verify again."
        return differences, [Finding("verify-mismatch", message, fix)]


def _splittable_config(job: Job) -> PreTrainedConfig:
    """The real model's config. A model that TP cannot split is refused here, by its real sizes."""
    name = job.train.get("model_name_or_path")
    if not name:
        raise Failure(job.finding("missing-key", "train", "verify needs train.model_name_or_path.", "set it."))
    options = {"revision": job.train.get("model_revision"), "trust_remote_code": job.train.get("trust_remote_code")}
    config = read_config(os.path.expanduser(name), options)
    tp = job.parallel.tp
    if tp > 1:
        layout = Layout(nodes=max(world_size(job) // tp, 1), procs_per_node=tp, tp=tp)
        plan_split(skeleton_of(config, options), layout, job.parallel.sequence_parallel)
    return config


def _has_images(job: Job, config: PreTrainedConfig) -> bool:
    """Whether the job's options say so, or the first of its rows, if they are here. It is refused as `data` would."""
    if config.model_type not in VISION:
        return False
    sources = sources_of(job.train)
    has_rows_here = bool(sources) and all(map(is_here, sources))
    if not asks_for_images(job.train) and not (has_rows_here and sample_has_images(job)):
        return False
    if refusals := [refusal for _option, refusal in image_refusals(options_of(job), config.model_type)]:
        raise Failure(*refusals)
    return True


def _write_model_and_data(config: PreTrainedConfig, method: MethodSpec, folder: Path) -> None:
    tiny.write_model(config, folder / "model")
    if method.row_form == "pair":
        tiny.write_pairs(folder / "data", folder / "model", _ROWS)
    else:
        form = "completion" if config.is_encoder_decoder else "ids"
        tiny.write_data(folder / "data", config.get_text_config().vocab_size, form, _ROWS)


def _train_options(job: Job, folder: Path) -> dict[str, Any]:
    kept = _KEPT_OPTIONS + METHODS[job.method].loss_options
    train = {name: value for name, value in job.train.items() if name.startswith(kept)}
    if train.get("sync_ref_model"):
        train["ref_model_sync_steps"] = 2  # so that it happens within the trial
    return {
        **train,
        **PROBE,
        "max_steps": STEPS,
        "max_length": _MAX_LENGTH,
        "lora_dropout": 0.0,
        "save_strategy": "no",
        "model_name_or_path": str(folder / "model"),
        "dataset_name": str(folder / "data"),
        "output_dir": str(folder / "layout"),
    }
