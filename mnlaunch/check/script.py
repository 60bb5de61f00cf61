"""`Script`: what evaluating a shell script has shown about it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mnlaunch.check.launches import LaunchCommand
from mnlaunch.check.shell_syntax import Command
from mnlaunch.check.shell_values import BranchPath
from mnlaunch.check.sources import Setting, Settings, SourceFile
from mnlaunch.findings import Finding


class OtherCommand(NamedTuple):
    """A command of the script itself that does not start training, and the branch that it is in."""

    command: Command
    branch: BranchPath


@dataclass(eq=False)
class Script:
    """A shell or sbatch script, with the scripts and `bash -c` texts that it runs.

    Attributes:
        directives: Its #SBATCH options, by their long names.
        findings: Faults in its shell syntax and its #SBATCH lines.
        launches: The commands that start training.
        exports: Each export of a variable, in order.
        others: Its other commands.
        beside_launch: The commands that run beside a launch, in a shell that the script starts.
        written: The names of the files that it redirects output to.
        written_texts: What it writes to such a file from a here-document, by the file's name.
        assigned: The variables that it sets.
        conditional: Those of them that it sets in a branch.
        reaches_other_nodes: Whether it runs anything through srun, ssh, mpirun or the like.
    """

    source: SourceFile
    directives: Settings = field(default_factory=Settings)
    findings: list[Finding] = field(default_factory=list)
    launches: list[LaunchCommand] = field(default_factory=list)
    exports: list[Setting] = field(default_factory=list)
    others: list[OtherCommand] = field(default_factory=list)
    beside_launch: list[Setting] = field(default_factory=list)
    written: set[str] = field(default_factory=set)
    written_texts: dict[str, str] = field(default_factory=dict)
    assigned: set[str] = field(default_factory=set)
    conditional: set[str] = field(default_factory=set)
    reaches_other_nodes: bool = False

    @property
    def last_exports(self) -> Settings:
        """The last export of each variable."""
        return Settings({export.name: export for export in self.exports})
