"""Trains a shrunken model with a job's layout and with one stock process, on this machine's CPUs, and compares."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnlaunch.configs.files import as_yaml, write_file
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import job_from
from mnlaunch.job.schema import Job
from mnlaunch.methods.dpo import BATCH_LOSSES
from mnlaunch.runtime.processes import end_with_parent
from mnlaunch.training.model.loading import read_config, skeleton_of
from mnlaunch.training.model.tensor_parallel.plan import plan_split
from mnlaunch.validation.options import module_names
from mnlaunch.verify import tiny
from mnlaunch.verify.pairs import write_pairs
from mnlaunch.verify.parity import DPO_LIMITS, PROBE, Differences, train_stock
from mnlaunch.verify.shrinking import shrink

STEPS, MICRO, ACCUMULATION = 4, 2, 2
MAX_RANKS = 8  # with more, DP is left out; each rank takes about 0.6 GB

# Prefixes of the job's options that change what is computed under TP.
_LORA_OPTIONS = ("use_peft", "lora_", "use_rslora", "use_dora")
_STEP_OPTIONS = (
    "activation_check",
    "gradient_check",
    "packing",
    "padding_free",
    "loss_type",
    "label_smoothing",
    "router_aux_loss_coef",
)
_DPO_OPTIONS = ("beta", "loss_weights", "ld_alpha", "f_", "use_weighting", "discopop_", "precompute_ref_", "sync_ref_")


@dataclass(frozen=True)
class Trial:
    folder: Path
    job: dict[str, Any]
    has_routers: bool = False

    @classmethod
    def of(cls, job: Job, folder: Path) -> "Trial":
        name = job.train.get("model_name_or_path")
        if not name:
            raise Failure(job.finding("missing-key", "train", "verify needs train.model_name_or_path.", "set it."))
        options = {"revision": job.train.get("model_revision"), "trust_remote_code": job.train.get("trust_remote_code")}
        config, tp = read_config(os.path.expanduser(name), options), job.parallel.tp
        world = (job.cluster.nodes or 0) * (job.cluster.procs_per_node or 0)
        dp = 1 if world == tp or 2 * tp > MAX_RANKS else 2
        # Hybrid sharding is tried as two nodes, each a replica, and if there is room with two shards in each.
        replicas = dp if job.parallel.shard_nodes not in (None, job.cluster.nodes) else 1
        dp *= 2 if replicas > 1 and 4 * tp <= MAX_RANKS else 1
        if tp > 1:
            layout = Layout(max(world // tp, 1), tp, tp)
            plan_split(skeleton_of(config, options), layout, job.parallel.sequence_parallel)
        small = shrink(config, tp)
        tiny.write_model(small, folder / "model")
        vocabulary = small.get_text_config().vocab_size
        kept: tuple[str, ...] = _LORA_OPTIONS + _STEP_OPTIONS
        if job.method == "dpo":
            write_pairs(folder / "data", folder / "model", 99)
            kept += _DPO_OPTIONS
        else:
            tiny.write_data(folder / "data", vocabulary, "completion" if small.is_encoder_decoder else "ids", 99)
        train = {key: value for key, value in job.train.items() if key.startswith(kept)}
        train |= {"ref_model_sync_steps": 2} if train.get("sync_ref_model") else {}
        train |= {**PROBE, "max_steps": STEPS, "max_length": 37, "lora_dropout": 0.0, "save_strategy": "no"}
        train |= {"model_name_or_path": str(folder / "model"), "dataset_name": str(folder / "data")}
        sections = {
            "name": "verify",
            "method": job.method,
            "cluster": {"nodes": replicas, "procs_per_node": tp * dp // replicas, "device": "cpu"},
            "parallel": {**job.parallel.model_dump(), "shard_nodes": 1 if replicas > 1 else None},
            "precision": "fp32",
            "batch": {"global": MICRO * ACCUMULATION * dp, "micro": MICRO},
            "train": {**train, "output_dir": str(folder / "layout")},
        }
        return cls(folder, job_from(sections).model_dump(), hasattr(small.get_text_config(), "output_router_logits"))

    def __str__(self) -> str:
        parallel, cluster = self.job["parallel"], self.job["cluster"]
        ranks = cluster["nodes"] * cluster["procs_per_node"]
        extras = ", FSDP2" if parallel["engine"] == "fsdp2" else ""
        extras += ", hybrid sharding" if parallel["shard_nodes"] else ""
        extras += ", sequence parallel" if parallel["sequence_parallel"] else ""
        extras += ", DPO" if self.job["method"] == "dpo" else ""
        extras += ", LoRA" if self.job["train"].get("use_peft") else ""
        return f"tp {parallel['tp']} x dp {ranks // parallel['tp']}, ZeRO-{parallel['zero_stage']}{extras}"

    def train_reference(self) -> None:
        with open(self.folder / "reference.log", "w") as log, contextlib.redirect_stderr(log):
            train, method = self.job["train"], self.job["method"]
            has_batch_loss = BATCH_LOSSES & set(module_names(train.get("loss_type")))
            micro = MICRO if self.has_routers or has_batch_loss else None
            train_stock(train, self.job["batch"]["global"], self.folder / "reference", micro, method)

    def train_both(self) -> None:
        """The layout runs through `mnlaunch run`, whose supervisor bounds the wait."""
        write_file(self.folder / "job.yaml", as_yaml(self.job))
        command = [sys.executable, "-m", "mnlaunch", "run", str(self.folder / "job.yaml"), "--local"]
        parent, log = os.getpid(), self.folder / "layout.log"
        with log.open("wb") as output:
            env = {**os.environ, "HF_HUB_OFFLINE": "1"}
            run = subprocess.Popen(
                command, stdout=output, stderr=output, env=env, preexec_fn=lambda: end_with_parent(parent)
            )
        try:
            self.train_reference()
            run.wait()
        finally:
            run.terminate()
        if run.returncode:
            verdict = self.folder / "layout/mnlaunch/verdict.json"
            causes = json.loads(verdict.read_text())["findings"] if verdict.exists() else []
            message = f"The shrunken model did not train with {self}." + ("" if causes else f"\n{log.read_text()}")
            raise Failure(
                Finding("verify-failed", message, "pass --keep DIR to see its logs."), *map(Finding.from_dict, causes)
            )

    def compare(self) -> tuple[Differences, list[Finding]]:
        differences = Differences.between(self.folder / "layout", self.folder / "reference")
        gaps = [
            f"{name} by {getattr(differences, name):.1e} (limit {DPO_LIMITS[name]:.0e})"
            for name in differences.beyond_limits()
        ]
        message = (
            f"With {self}, training differs from one process: {'; '.join(gaps)}. Worst: {differences.worst_weight}."
        )
        fix = "do not train with this layout: set parallel.tp to 1, and verify again."
        return differences, [Finding("verify-mismatch", message, fix)] if gaps else []
