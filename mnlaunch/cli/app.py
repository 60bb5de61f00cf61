"""The `mnlaunch` command. A command imports its work when it is called, which keeps --help quick."""

import atexit
import gc
from collections.abc import Callable
from typing import Annotated

import typer

from mnlaunch import __version__
from mnlaunch.cli.check import check
from mnlaunch.cli.control import logs, relay, save, stop
from mnlaunch.cli.data import data
from mnlaunch.cli.demo import demo
from mnlaunch.cli.explain import explain
from mnlaunch.cli.export import export
from mnlaunch.cli.generate import generate
from mnlaunch.cli.init import InitCommand, init
from mnlaunch.cli.plan import plan
from mnlaunch.cli.preflight import preflight
from mnlaunch.cli.run import run
from mnlaunch.cli.status import status
from mnlaunch.cli.submit import submit
from mnlaunch.cli.verify import verify

# Each command, with its line in `mnlaunch --help`. Its docstring is the text of its own --help.
_SUMMARIES: dict[Callable[..., None], str] = {
    init: "Write a job file, or build one from the files that you have.",
    data: "Check every row, and show which tokens are trained.",
    plan: "List the layouts that fit, and recommend one.",
    generate: "Write the accelerate, DeepSpeed, sbatch and Kubernetes files.",
    check: "Check anyone's launch files against each other.",
    preflight: "Prove that the nodes can train together.",
    run: "Run preflight, then train under supervision.",
    submit: "Submit the job to Slurm or Kubernetes.",
    status: "Show how a job is doing.",
    logs: "Show a job's output, or one rank's log.",
    save: "Save a checkpoint of a running job, and go on.",
    stop: "Save and stop a job, or cancel it in the queue.",
    verify: "Prove that the layout trains what one process does.",
    export: "Write a checkpoint or an adapter as one model folder.",
    explain: "Find the first cause in the logs of a failed run.",
    demo: "Train a tiny model as two local nodes, on CPUs.",
}

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command, summary in _SUMMARIES.items():
    command_class = InitCommand if command is init else None
    app.command(cls=command_class, short_help=summary)(command)
app.command(hidden=True)(relay)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"mnlaunch {__version__}")
        raise typer.Exit


@app.callback()
def _mnlaunch(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune language models on several machines, from one job file."""


def main() -> None:
    """The entry point of the `mnlaunch` program and of `python -m mnlaunch`."""
    # Imports make many objects and no garbage. Collecting them, on the way and at exit, is a quarter of a command.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    app(prog_name="mnlaunch")
