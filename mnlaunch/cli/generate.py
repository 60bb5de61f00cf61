"""`mnlaunch generate`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from mnlaunch.cli.options import JobFile, Overrides
from mnlaunch.cli.output import reporting, show
from mnlaunch.findings import printable


def generate(
    job_file: JobFile,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")] = Path("generated"),
    overrides: Overrides = None,
) -> None:
    """Write the accelerate, DeepSpeed and sbatch files, and print each node's command."""
    from mnlaunch.cluster.placement import place
    from mnlaunch.configs.accelerate import launch_arguments, rank_environment
    from mnlaunch.configs.files import write_configs
    from mnlaunch.job.layout import arithmetic_findings
    from mnlaunch.job.load import load_job

    with reporting():
        job = load_job(job_file, overrides or ())
        here = place(job, 0, os.environ)
        layout = here.layout
        show(arithmetic_findings(job, layout.nodes, layout.procs_per_node), err=True)
        config = write_configs(job, layout, out)
        typer.echo(f"# {layout}")
        env = [f"{name}={shlex.quote(value)}" for name, value in rank_environment(job, layout).items()]
        for node in range(layout.nodes):
            arguments = launch_arguments(job, layout, str(config), node, here.master_addr, here.master_port)
            typer.echo(f"\n# node {node}")
            typer.echo(printable(" ".join([*env, "accelerate launch", shlex.join(arguments)])))
