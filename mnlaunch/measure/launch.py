"""Starts the measured rank in a process of its own, and turns its end into a measurement or a finding."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from mnlaunch.cluster.limits import usable_memory
from mnlaunch.configs.accelerate import rank_environment
from mnlaunch.configs.files import frozen_job, write_file
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.schema import Job
from mnlaunch.job.secrets import redact
from mnlaunch.measure.measurement import Measurement
from mnlaunch.planning.batches import rows_per_micro_batch
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.memory import device_memory, host_memory
from mnlaunch.planning.room import Room
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.runtime.processes import end_with_parent

# The files through which this process and the measured rank talk.
JOB = "job.yaml"
ROOM = "room.json"
RESULT = "result.json"
MAX_MICRO_BATCHES = 2  # a step's further ones need no more memory than its second, and take as long as its first
MAX_STEPS = 50  # fp16 skips steps until its loss scale fits

# Options about the real data, or with effects outside the process. None bears on a training step's memory or time.
_LEFT_OUT = re.compile(
    r"(dataset|eval|save|hub|trackio|logging|warmup|lr_scheduler|sample|early_stopping)(_.*)?|datasets|test_split_size|do_eval"
    r"|chat_template_path|(assistant|completion)_only_loss|(eos|pad)_token|resume_from_checkpoint|push_to_hub"
    r"|load_best_model_at_end|metric_for_best_model|greater_is_better|max_seq_length"
)
_LOG_TAIL = 2000


def refusal(setup: TrainingSetup) -> Finding | None:
    """Why the job cannot be measured on this machine."""
    job = setup.job
    if job.script:
        message = "A script loads its own model and data, so it cannot be given placeholders for them."
        fix = "measure the built-in trainer on the same model, in a job without `script`."
        return job.finding("measure-failed", "script", message, fix)
    if setup.has_images:
        message = "The rows have images, and the placeholders for the data are text, which the vision tower never sees."
        return job.finding("measure-failed", "train", message, "plan without --measure.")
    if setup.cuda and setup.offload == "none" and not setup.offloads_activations:  # little is in host memory
        return None
    needed = host_memory(setup) / setup.layout.most_procs if setup.cuda else device_memory(setup).total
    if needed > usable_memory():
        message = f"Rank 0 needs about {needed / GIB:.1f} GiB of this host's {usable_memory() / GIB:.1f} GiB."
        return job.finding("measure-failed", "parallel", message, "measure on a host with more memory.")
    return None


def measure(setup: TrainingSetup) -> Measurement:
    """Trains a few steps as rank 0 of the setup's layout and with its room, with random weights."""
    with tempfile.TemporaryDirectory(prefix="mnlaunch-measure-") as name:
        folder = Path(name)
        job, layout = shortened(setup, folder)
        write_file(folder / JOB, frozen_job(job))
        write_file(folder / ROOM, json.dumps(asdict(Room.of(setup))))
        config_file = os.path.abspath(setup.model.config.file)
        command = [sys.executable, "-P", "-m", "mnlaunch.measure.rank", name, config_file]
        command.append(str(_full_micro_batches(setup)))
        returncode = _run(command, environment(job, layout, folder), folder / "log", setup.job)
        if not (folder / RESULT).exists():
            raise Failure(_crash(setup.job, returncode, folder / "log"))
        result = json.loads((folder / RESULT).read_text())
    if "findings" in result:
        raise Failure(*map(Finding.from_dict, result["findings"]))
    return Measurement.from_dict(result)


def _full_micro_batches(setup: TrainingSetup) -> float:
    """How many micro-batches of the greatest size a step's rows would make."""
    return setup.layout.accumulation * setup.layout.micro_batch / rows_per_micro_batch(setup)


def shortened(setup: TrainingSetup, folder: Path) -> tuple[Job, Layout]:
    """The job with a few short steps, on placeholders in `folder` for its model and data. It saves nothing."""
    job = setup.job
    rows = rows_per_micro_batch(setup) * min(math.ceil(_full_micro_batches(setup)), MAX_MICRO_BATCHES)
    layout = replace(setup.layout, accumulation=rows // setup.layout.micro_batch)
    train = {key: value for key, value in job.train.items() if not _LEFT_OUT.fullmatch(key)}
    train.pop("gradient_accumulation_steps", None)
    if not setup.model.config.quantized:  # packed weights have no placeholder
        train["model_name_or_path"] = str(folder / "model")
        if isinstance(loading := train.get("model_init_kwargs"), dict):
            train["model_init_kwargs"] = {key: value for key, value in loading.items() if key != "subfolder"}
    train |= {"dataset_name": str(folder / "rows.jsonl"), "output_dir": str(folder / "out")}
    train |= {"max_length": setup.length, "max_steps": MAX_STEPS, "save_strategy": "no", "report_to": "none"}
    decided = ("gradient_accumulation_steps", "train_batch_size")
    update = {
        "train": train,
        "batch": job.batch.model_copy(update={"global_": layout.global_batch}),
        "deepspeed": {key: value for key, value in job.deepspeed.items() if key not in decided},
    }
    size = {"nodes": layout.nodes, "procs_per_node": layout.procs_per_node}
    return job.model_copy(update=update).with_cluster(**size, device="cuda" if setup.cuda else "cpu"), layout


def environment(job: Job, layout: Layout, folder: Path) -> dict[str, str]:
    """What torchrun tells rank 0, and what the job asks for."""
    procs = len(layout.ranks_of(0))
    threads = max(1, len(os.sched_getaffinity(0)) // procs)
    place = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": layout.world_size}
    place |= {"LOCAL_WORLD_SIZE": procs, "GROUP_WORLD_SIZE": layout.nodes}
    return {
        "OMP_NUM_THREADS": str(threads),
        **os.environ,
        **rank_environment(job),
        **{name: str(value) for name, value in place.items()},
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
        "HF_DATASETS_CACHE": str(folder / "cache"),
    }


def _run(command: list[str], env: dict[str, str], log: Path, job: Job) -> int:
    """Runs the measured rank, and returns its exit status. Loading and each step get the time that a run would."""
    limit = 6 * job.supervise.stall_timeout
    parent = os.getpid()
    with log.open("wb") as output:
        try:
            ended = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=env,
                timeout=limit,
                preexec_fn=lambda: end_with_parent(parent),
                check=False,
            )
        except subprocess.TimeoutExpired:
            message = f"Rank 0 did not finish its steps in {limit:g} seconds."
            fix = "raise supervise.stall_timeout, of which that is six times."
            raise Failure(job.finding("measure-failed", "supervise.stall_timeout", message, fix)) from None
    return ended.returncode


def _crash(job: Job, returncode: int, log: Path) -> Finding:
    """The finding for a rank that ended without a result."""
    if returncode == -signal.SIGKILL:
        message = "Rank 0 was killed, as the kernel does when the host's memory runs out."
        return Finding("measure-failed", message, "measure on a host with more memory.", file=job.file)
    tail = redact(log.read_text(errors="replace"))[-_LOG_TAIL:].strip()
    message = f"Rank 0 ended with status {returncode}. Its last output:\n{tail}"
    return Finding("measure-failed", message, "a real run would most likely fail in the same way.", file=job.file)
