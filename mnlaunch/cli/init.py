"""`mnlaunch init`: writes a job file, from the template or from a user's existing files."""

import os
import shlex
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from mnlaunch.cli.output import reporting
from mnlaunch.findings import Finding, UsageError, printable, show


class InitCommand(TyperCommand):
    """`init`'s parser. An option takes one word, and this lets --from take every word up to the next option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Rewrite `--from A B` as `--from A --from B`, and parse that."""
        words: list[str] = []
        for word in args:
            if not word.startswith("-") and _ends_with_a_source(words):
                words.append("--from")
            words.append(word)
        return super().parse_args(ctx, words)


def _ends_with_a_source(words: list[str]) -> bool:
    """Whether the last word is a value of --from."""
    if words and words[-1].startswith("--from="):
        return True
    return len(words) >= 2 and words[-2] == "--from"


def _save_template(job_file: Path, template: str) -> str:
    """Write a chat template beside the job, and return its path. A file with another content is never replaced."""
    from mnlaunch.configs.files import write_file

    path = job_file.parent / f"{job_file.stem}.jinja"
    number = 1
    while path == job_file or (os.path.lexists(path) and not _holds(path, template)):
        number += 1
        path = job_file.parent / f"{job_file.stem}-{number}.jinja"
    write_file(path, template)
    typer.echo(printable(f"Wrote {path}, the job's chat template."))
    return str(path)


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and os.access(path, os.R_OK) and path.read_bytes() == text.encode()


def init(
    job_file: Annotated[Path, typer.Argument(metavar="JOB", help="Where to write it.")] = Path("job.yaml"),
    sources: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="FILE...",
            help="Build it from Axolotl, LLaMA-Factory, accelerate, DeepSpeed and sbatch files.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="JOB", help="The same, for use after --from.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a commented job file, or build one from the files that you have."""
    from mnlaunch.configs.files import write_file

    with reporting():
        path = out or job_file
        if any(os.path.realpath(path) == os.path.realpath(file) for file in sources or ()):
            message = "The job would replace a file that it is built from."
            raise UsageError(Finding("file-exists", message, "choose another name with --out.", file=str(path)))
        if os.path.exists(path) and not force:
            fix = "choose another name, or pass --force."
            raise UsageError(Finding("file-exists", "It exists already.", fix, file=str(path)))
        if sources:
            from mnlaunch.check.importing.job_file import import_job

            text, notes = import_job(sources, partial(_save_template, path))
        else:
            text = resources.files("mnlaunch.job").joinpath("template.yaml").read_text(encoding="utf-8")
            notes = []
        write_file(path, text)
        show(notes)
        next_command = f"mnlaunch data {shlex.quote(str(path))}"
        typer.echo(printable(f"Wrote {path}. Edit it, then: {next_command}, plan, verify and run."))
