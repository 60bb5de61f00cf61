"""What programs rely on: commands with their flags, job keys and finding codes. Run it to record a release's."""

import json
import re
from pathlib import Path

import typer

import mnlaunch
from mnlaunch.cli.app import app
from mnlaunch.job import train
from mnlaunch.job.schema import Job

SOURCE = Path(mnlaunch.__file__).parent


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))


def job_keys():
    for key, value in Job().model_dump().items():
        yield from [f"{key}.{inner}" for inner in value] if isinstance(value, dict) and value else [key]
    yield from (f"train.{name}" for name in [*train.options(), *train.RENAMED])


def finding_codes():
    """Those that the manual lists and the source can still make."""
    page = (SOURCE.parent / "docs/findings.md").read_text()
    paths = [*SOURCE.rglob("*.py"), *SOURCE.glob("explain/signatures/*.yaml")]
    source = "".join(path.read_text() for path in paths)
    words = set(re.findall(r"[a-z0-9]+(?:-[a-z0-9]+)*", source))
    words |= {f"{who}-{how}" for who in ("rank", "launcher") for how in re.findall(r'"\{who\}-(\w+)"', source)}
    return set(re.findall(r"^- `([a-z][a-z0-9-]+)`", page, re.M)) & words


def interface():
    return {"flags": sorted(flags()), "job_keys": sorted(job_keys()), "finding_codes": sorted(finding_codes())}


if __name__ == "__main__":
    print(json.dumps(interface(), indent=1))
