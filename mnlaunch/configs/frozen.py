"""A job as text that loads back as the same job, to travel inside an sbatch script or over ssh."""

import re
import sys

import yaml

from mnlaunch.job.document import scalar
from mnlaunch.job.schema import Job


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    """Double quotes keep any text on one line, and keep `2e-5` text, which PyYAML would leave bare."""
    plain = re.fullmatch(r"[\w/][\w./+-]*", text, re.ASCII) and scalar(text) == text
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _text)


def frozen_job(job: Job) -> str:
    data = {"name": job.name, **job.model_dump(exclude_defaults=True)}
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)
