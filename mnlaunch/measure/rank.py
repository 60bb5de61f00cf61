"""The measured rank: `python -m mnlaunch.measure.rank FOLDER CONFIG_FILE MICRO_BATCHES` trains FOLDER's job alone."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from mnlaunch.compat.versions import explaining_imports
from mnlaunch.configs.accelerate import launch_arguments, script_flags
from mnlaunch.configs.files import write_configs
from mnlaunch.configs.rank import RankConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import Layout
from mnlaunch.job.load import layout_of, load_job
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.measure.launch import JOB, MAX_STEPS, RESULT, ROOM
from mnlaunch.measure.measurement import Measurement
from mnlaunch.methods import METHODS
from mnlaunch.planning.room import Room
from mnlaunch.training import hub_access
from mnlaunch.training.process import this_rank

if TYPE_CHECKING:  # the libraries read whether to stay offline as they are imported
    from mnlaunch.training.trainers.mixin import ParallelTrainer


def main(folder: Path, config_file: Path, micro_batches: float) -> None:
    """Writes the measurement, or the findings, into `folder`. `micro_batches` are those of the real job's step."""
    try:
        with explaining_imports():
            result = asdict(_measure(folder, config_file, micro_batches))
    except Failure as failure:
        result = {"findings": [finding.to_dict() for finding in failure.findings]}
    (folder / RESULT).write_text(json.dumps(result))


def _measure(folder: Path, config_file: Path, micro_batches: float) -> Measurement:
    job = load_job(folder / JOB)
    layout = layout_of(job, job.cluster.nodes or 1, job.cluster.procs_per_node or 1)
    this_rank.planned_room = Room(**json.loads((folder / ROOM).read_bytes()))
    hub_access.before_imports(script_flags(job, layout), built_in=True)

    import torch

    from mnlaunch.measure import meter

    if job.cluster.device == "cuda" and not torch.cuda.is_available():
        message = f"torch {torch.__version__} cannot use a GPU here, and the job is planned for GPUs."
        fix = "measure on a machine with one GPU and a CUDA build of torch, or pass --set cluster.device=cpu."
        raise Failure(Finding("measure-failed", message, fix))
    try:
        write_placeholders(job, layout, folder, config_file)
        join_alone(job, layout, folder)
        trainer = random_trainer(job, layout)
        timer = meter.StepTimer(trainer)
        trainer.add_callback(timer)
        trainer.train()
    except torch.OutOfMemoryError as error:
        message = f"Rank 0 ran out of memory on this {meter.device_name()}: {str(error).partition(' If ')[0]}"
        fix = "choose a layout that needs less, or measure on a GPU as large as the cluster's."
        raise Failure(Finding("does-not-fit", message, fix)) from None
    if not timer.is_done:
        message = f"With random weights, fp16 overflowed in nearly all of {MAX_STEPS} steps."
        raise Failure(Finding("measure-failed", message, "pass --set precision=bf16, which takes the same memory."))
    return Measurement(meter.device_name(), meter.peak_memory(), timer.step_seconds(micro_batches))


def write_placeholders(job: Job, layout: Layout, folder: Path, config_file: Path) -> None:
    """Writes the placeholder model, and one step's rows, each as long as it may be."""
    from mnlaunch.families.config import read_config
    from mnlaunch.measure import placeholders

    config = read_config(config_file)
    tokens = job.train["max_length"]
    if not config.quantized:
        placeholders.write_model(config_file, folder / "model", bool(as_bool(job.train.get("trust_remote_code"))))
    letters = {"text": tokens - 1}
    if METHODS[job.method].row_form == "pair":
        prompt = tokens // 2
        letters = {"prompt": prompt, "chosen": tokens - prompt - 1, "rejected": tokens - prompt - 1}
    elif config.is_encoder_decoder:
        letters = {"prompt": tokens - 1, "completion": tokens - 1}
    placeholders.write_rows(folder / "rows.jsonl", layout.global_batch, letters)


def join_alone(job: Job, layout: Layout, folder: Path) -> None:
    """This process becomes rank 0 of the job, as `accelerate launch` would start it."""
    from mnlaunch.compat.torch import fake_group

    config = write_configs(job, layout, folder)
    os.environ.update(fake_group.launch_environment(launch_arguments(job, layout, str(config), 0, "127.0.0.1", 0)))
    fake_group.join(layout.world_size)


def random_trainer(job: Job, layout: Layout) -> "ParallelTrainer":
    """The job's trainer, with random weights."""
    from mnlaunch.measure.placeholders import RandomReference, randomise
    from mnlaunch.training import sft

    this_rank.job_config = RankConfig.of_job(job, layout)
    this_rank.is_measured = True
    trainer = sft.prepare(script_flags(job, layout))
    randomise(trainer.model, trainer.engine.local_shard)  # before the optimizer copies the weights
    if METHODS[job.method].runs_reference(job.train):
        trainer.add_callback(RandomReference(trainer))
    return trainer


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
