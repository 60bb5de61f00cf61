"""A trial trains a shrunken model twice, with a job's layout and as one stock process, and compares the two."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from mnlaunch.cluster.gpus import Gpu
from mnlaunch.cluster.placement import unplaced
from mnlaunch.configs.files import as_yaml, write_file
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from
from mnlaunch.job.schema import Job
from mnlaunch.methods import DEFAULT_METHOD, METHODS
from mnlaunch.methods.spec import MethodSpec
from mnlaunch.runtime.processes import end_with_parent
from mnlaunch.training.model.loading import read_config, skeleton_of
from mnlaunch.training.model.tensor_parallel.plan import plan_split
from mnlaunch.verify import devices, tiny
from mnlaunch.verify.parity import LIMITS, PROBE, Differences, train_stock
from mnlaunch.verify.shrinking import shrink

STEPS = 4
MICRO = 2
ACCUMULATION = 2
MAX_RANKS = 8  # with more, DP is left out; each rank takes about 0.6 GB of host memory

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
)


@dataclass(frozen=True)
class Trial:
    """A small job with the layout of a real one, and the folder that holds its model, data and both runs.

    Attributes:
        job: The small job, as the sections of a job file.
        has_routers: Whether the model is a mixture of experts, whose auxiliary loss depends on the micro-batch.
        gpu: The GPU that the layout's ranks share, or None for CPUs. The stock process always runs on the CPU.
    """

    folder: Path
    job: dict[str, Any]
    has_routers: bool = False
    gpu: Gpu | None = None

    @classmethod
    def of(cls, job: Job, folder: Path, gpu: Gpu | None = None) -> "Trial":
        """Writes the shrunken model and its data into `folder`. Only the real model's config is read."""
        tp = job.parallel.tp
        dp, replicas = _data_parallel_sizes(job)
        ranks = tp * dp
        if gpu:
            devices.check_memory(gpu, ranks)

        small = shrink(_splittable_config(job), tp)
        _write_model_and_data(small, METHODS[job.method], folder)

        nodes = ranks if gpu else replicas
        shard_nodes = nodes // replicas if replicas > 1 else None
        sections = {
            "name": "verify",
            "method": job.method,
            "cluster": {"nodes": nodes, "procs_per_node": ranks // nodes, "device": "cuda" if gpu else "cpu"},
            "parallel": {**job.parallel.model_dump(), "shard_nodes": shard_nodes},
            "precision": "fp32",
            "kernels": job.kernels,
            "batch": {"global": MICRO * ACCUMULATION * dp, "micro": MICRO},
            "train": _train_options(job, folder),
        }
        has_routers = hasattr(small.get_text_config(), "output_router_logits")
        return cls(folder, job_from(sections).model_dump(), has_routers, gpu)

    @property
    def method(self) -> MethodSpec:
        return METHODS[self.job["method"]]

    @property
    def ranks(self) -> int:
        return self.job["cluster"]["nodes"] * self.job["cluster"]["procs_per_node"]

    def __str__(self) -> str:
        """The layout, as in "tp 2 x dp 2, ZeRO-3, LoRA"."""
        parallel = self.job["parallel"]
        parts = [f"tp {parallel['tp']} x dp {self.ranks // parallel['tp']}", f"ZeRO-{parallel['zero_stage']}"]
        if parallel["engine"] == "fsdp2":
            parts.append("FSDP2")
        if parallel["shard_nodes"]:
            parts.append("hybrid sharding")
        if parallel["sequence_parallel"]:
            parts.append("sequence parallel")
        if self.method is not DEFAULT_METHOD:
            parts.append(self.method.label)
        if self.job["train"].get("use_peft"):
            parts.append("LoRA")
        return ", ".join(parts)

    def train_reference(self) -> None:
        """Trains the stock process, which is this one."""
        train = self.job["train"]
        depends_on_micro_batch = self.has_routers or self.method.has_batch_loss(train)
        micro = MICRO if depends_on_micro_batch else None
        with open(self.folder / "reference.log", "w") as log, contextlib.redirect_stderr(log):
            train_stock(train, self.job["batch"]["global"], self.folder / "reference", micro, self.method.name)

    def train_both(self) -> None:
        """Trains the layout through `mnlaunch run`, whose supervisor bounds the wait, and the reference meanwhile."""
        write_file(self.folder / "job.yaml", as_yaml(self.job))
        runs = self._start_on_gpu(self.gpu) if self.gpu else [self._start_run("layout.log", ["--local"], {})]
        try:
            self.train_reference()
            has_failed = any(run.wait() for run in runs)
        finally:
            for run in runs:
                run.terminate()
        if has_failed:
            raise self._failure_of_run()

    def compare(self) -> tuple[Differences, list[Finding]]:
        """Returns how far the two runs are apart, and a finding if that is beyond a limit."""
        differences = Differences.between(self.folder / "layout", self.folder / "reference")
        exceeded = differences.beyond_limits()
        if not exceeded:
            return differences, []
        gaps = "; ".join(f"{name} by {getattr(differences, name):.1e} (limit {LIMITS[name]:.0e})" for name in exceeded)
        message = f"With {self}, training differs from one process: {gaps}. Worst: {differences.worst_weight}."
        fix = "do not train with this layout: set parallel.tp to 1, and verify again."
        if self.gpu and self.job["kernels"] != "off":
            fix = "do not train with this layout: set kernels to off, or parallel.tp to 1, and verify again."
        return differences, [Finding("verify-mismatch", message, fix)]

    def _start_on_gpu(self, gpu: Gpu) -> list[subprocess.Popen[bytes]]:
        master = ["--main_process_ip=127.0.0.1", f"--main_process_port={devices.free_port()}"]
        runs = []
        for node in range(self.ranks):
            log = f"layout-node-{node}.log" if node else "layout.log"
            env = devices.one_rank_node_environment(node, gpu.uuid) | devices.WITHOUT_TF32
            runs.append(self._start_run(log, [*master, f"--node-rank={node}"], env))
        return runs

    def _start_run(self, log: str, flags: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
        with open(self.folder / log, "wb") as output:
            return subprocess.Popen(
                [sys.executable, "-m", "mnlaunch", "run", str(self.folder / "job.yaml"), *flags],
                stdout=output,
                stderr=output,
                env={**unplaced(os.environ), "HF_HUB_OFFLINE": "1", **env},
                preexec_fn=functools.partial(end_with_parent, os.getpid()),
            )

    def _failure_of_run(self) -> Failure:
        """With the run's own findings, or with its output if it ended before it had any."""
        verdict = self.folder / "layout/mnlaunch/verdict.json"
        causes = []
        if verdict.exists():
            causes = [Finding.from_dict(cause) for cause in json.loads(verdict.read_text())["findings"]]
        message = f"The shrunken model did not train with {self}."
        if not causes:
            message += "\n" + (self.folder / "layout.log").read_text(errors="replace")
        fix = "pass --keep DIR to see its logs."
        if self.gpu:
            fix += f" If other processes hold the GPU, or it is in an exclusive compute mode, {devices.USE_CPU}"
        return Failure(Finding("verify-failed", message, fix), *causes)


def _world_size(job: Job) -> int:
    """0 if the job leaves it to the cluster."""
    return (job.cluster.nodes or 0) * (job.cluster.procs_per_node or 0)


def _data_parallel_sizes(job: Job) -> tuple[int, int]:
    """The trial's dp, and how many replicas hybrid sharding divides it into: two of each, where there is room."""
    tp = job.parallel.tp
    if _world_size(job) == tp or 2 * tp > MAX_RANKS:
        return 1, 1
    is_hybrid = job.parallel.shard_nodes not in (None, job.cluster.nodes)
    if not is_hybrid:
        return 2, 1
    shards = 2 if 4 * tp <= MAX_RANKS else 1
    return 2 * shards, 2


def _splittable_config(job: Job) -> PreTrainedConfig:
    """The real model's config. A model that TP cannot split is refused here, by its real sizes."""
    name = job.train.get("model_name_or_path")
    if not name:
        raise Failure(job.finding("missing-key", "train", "verify needs train.model_name_or_path.", "set it."))
    options = {"revision": job.train.get("model_revision"), "trust_remote_code": job.train.get("trust_remote_code")}
    config = read_config(os.path.expanduser(name), options)
    tp = job.parallel.tp
    if tp > 1:
        layout = Layout(nodes=max(_world_size(job) // tp, 1), procs_per_node=tp, tp=tp)
        plan_split(skeleton_of(config, options), layout, job.parallel.sequence_parallel)
    return config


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
