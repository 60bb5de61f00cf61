"""Keeps a training one run in TensorBoard and in Weights & Biases, however often it is restarted."""

import os
import textwrap
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.integrations import TensorBoardCallback, WandbCallback

from mnlaunch.artifacts import results
from mnlaunch.configs.files import write_file
from mnlaunch.training.process import this_rank


def continue_runs(trainer: Trainer) -> None:
    """Opens the trackers' runs before their callbacks would open new ones. The trainer's state has been restored."""
    boards = _callbacks(trainer, TensorBoardCallback)
    uses_wandb = bool(_callbacks(trainer, WandbCallback))
    if not trainer.is_world_process_zero() or trainer.state.is_hyper_param_search or not (boards or uses_wandb):
        return
    folder = Path(trainer.args.output_dir)
    step = trainer.state.global_step
    # `mnlaunch run` leaves metrics in place only for a restart, which may come before the first checkpoint.
    is_restart = this_rank.heartbeat is not None and (folder / results.METRICS).exists()
    id_file = folder / results.TRACKING_ID
    continues = (step > 0 or is_restart) and id_file.exists()
    if not continues:
        id_file.parent.mkdir(parents=True, exist_ok=True)
        write_file(id_file, uuid.uuid4().hex[:12])
    run_id = id_file.read_text().strip()

    for board in boards:
        if board.tb_writer is None:  # or else a script has given it a writer
            from torch.utils.tensorboard import SummaryWriter

            board.logging_dir = board.logging_dir or str(folder / "runs" / run_id)
            # TensorBoard hides what an earlier attempt has logged from this step on.
            board.tb_writer = SummaryWriter(board.logging_dir, purge_step=step + 1 if continues else None)
    if uses_wandb:
        _open_wandb_run(run_id, trainer.args.run_name)


def _open_wandb_run(run_id: str, name: str | None) -> None:
    """With the project that transformers would choose. A script's own run, and W&B's variables, come first."""
    import wandb

    if wandb.run is None:
        wandb.init(
            project=os.environ.get("WANDB_PROJECT", "huggingface"),
            name=name,
            id=os.environ.get("WANDB_RUN_ID", run_id),
            resume=None if "WANDB_RESUME" in os.environ else "allow",
        )


def log_samples(trainer: Trainer, samples: Sequence[tuple[str, str]]) -> None:
    """Gives the trackers this step's prompts and answers. Call it on rank 0."""
    step = trainer.state.global_step
    for board in _callbacks(trainer, TensorBoardCallback):
        if board.tb_writer is None:  # the training is over
            continue
        for number, (prompt, answer) in enumerate(samples, 1):
            as_code = textwrap.indent(f"{prompt}\n---\n{answer}", "    ")  # TensorBoard reads text as Markdown
            board.tb_writer.add_text(f"samples/{number}", as_code, step)
    if _callbacks(trainer, WandbCallback):
        import wandb

        if wandb.run is not None:
            table = wandb.Table(columns=["step", "prompt", "answer"], data=[[step, *sample] for sample in samples])
            wandb.log({"samples": table, "train/global_step": step})


def _callbacks(trainer: Trainer, kind: type) -> list[Any]:
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kind)]
