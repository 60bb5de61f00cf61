"""Tells a command that a scheduler runs again from a new one, so that its --overwrite acts exactly once."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from mnlaunch.configs.kubernetes.names import SUBMISSION

_FIRST_START = "MNLAUNCH_FIRST_START"


class Submission(NamedTuple):
    """What a requeued Slurm job, or a pod's replacement, has in common with its first start.

    Attributes:
        name: Empty where no scheduler repeats the command.
        may_be_repeated: False at a known first start. In one allocation, each `run --overwrite` is a wish of its own.
    """

    name: str = ""
    may_be_repeated: bool = False

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> Self:
        if SUBMISSION in environ:
            return cls(environ[SUBMISSION], _FIRST_START not in environ)
        if "SLURM_JOB_ID" in environ:
            name = f"slurm {environ.get('SLURM_CLUSTER_NAME', '')} {environ['SLURM_JOB_ID']}"
            return cls(name, environ.get("SLURM_RESTART_COUNT", "0") != "0")
        return cls()

    @property
    def variables(self) -> dict[str, str]:
        """For nodes that --local or ssh starts, which do not get Slurm's own."""
        if not self.name:
            return {}
        if self.may_be_repeated:
            return {SUBMISSION: self.name}
        return {SUBMISSION: self.name, _FIRST_START: "1"}
