"""The `mnlaunch` command. A command imports its work when it is called, which keeps --help quick."""

from typing import Annotated

import typer

from mnlaunch import __version__
from mnlaunch.cli.generate import generate
from mnlaunch.cli.init import init

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(init)
app.command()(generate)
for _name in ("plan", "check", "preflight", "run", "submit", "verify", "explain", "demo"):
    if __import__("importlib.util").util.find_spec(f"mnlaunch.cli.{_name}"):
        app.command()(getattr(__import__(f"mnlaunch.cli.{_name}", fromlist=[_name]), _name))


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
    app(prog_name="mnlaunch")
