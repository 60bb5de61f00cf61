"""`mnlaunch demo`: builds a tiny model and its data, and trains it as two local nodes."""

import os
from pathlib import Path
from typing import Annotated

import typer

from mnlaunch.cli.options import fan_out
from mnlaunch.cli.output import reporting
from mnlaunch.findings import Finding, UsageError, printable

_MARK = "# Written by `mnlaunch demo`.\n"  # the first line of its job file, by which it knows a folder to be its own


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the model, data and run go.")] = Path("runs/demo"),
) -> None:
    """Preflight and tp 2 x dp 2 ZeRO-3 as two local nodes, on CPUs, offline, with a tiny model that it builds."""
    from mnlaunch.configs.files import as_yaml, write_file
    from mnlaunch.job.load import load_job

    job_file = out / "job.yaml"
    with reporting():
        is_earlier_demo = job_file.is_file() and job_file.read_bytes().startswith(_MARK.encode())
        if out.is_dir() and any(out.iterdir()) and not is_earlier_demo:
            raise UsageError(Finding("file-exists", "It holds other files.", "pass another --out.", file=str(out)))
        write_file(job_file, _MARK + as_yaml(_demo_job(out)))
        typer.echo(printable(f"Building a tiny model in {out}, then: mnlaunch run {job_file} --local"))
        os.environ["HF_HUB_OFFLINE"] = "1"
        _write_model_and_data(out)
        fan_out(load_job(job_file), "run", ["--overwrite"], local=True, node_rank=None, timeout=120)


def _demo_job(out: Path) -> dict[str, object]:
    return {
        "name": "demo",
        "cluster": {"nodes": 2, "procs_per_node": 2, "device": "cpu"},
        "parallel": {"tp": 2, "zero_stage": 3},
        "precision": "fp32",
        "batch": {"global": 16, "micro": 8},
        "train": {
            "model_name_or_path": str(out / "model"),
            "dataset_name": str(out / "data"),
            "output_dir": str(out / "out"),
            "learning_rate": 0.02,
            "max_steps": 30,
            "logging_steps": 5,
        },
    }


def _write_model_and_data(out: Path) -> None:
    from transformers import logging

    from mnlaunch.verify import tiny

    logging.disable_progress_bar()
    config = tiny.llama(initializer_range=0.02)
    tiny.write_model(config, out / "model")
    tiny.write_data(out / "data", config.vocab_size, rows=480)
