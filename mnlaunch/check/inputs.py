"""Reads the files that were given and those that they name, and groups them into launch setups."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mnlaunch.check.hostfiles import read_hostfile
from mnlaunch.check.interpreter import read_script
from mnlaunch.check.launches import LaunchCommand, basename
from mnlaunch.check.script import Script
from mnlaunch.check.setups import DEEPSPEED_OPTIONS, LaunchSetup
from mnlaunch.check.shell_values import UNKNOWN, is_known
from mnlaunch.check.sources import YAML_SUFFIXES, Kind, Setting, SourceFile, read_source
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.document import parse
from mnlaunch.job.text import read_text

MAX_LAUNCHES = 200  # that are checked in one script

_KIND_NAMES = {
    "accelerate": "an accelerate config",
    "deepspeed": "a DeepSpeed config",
    "script": "a shell script",
    "job": "a job file",
    "options": "a file of trainer options",
    "rank": "a rank.json",
}


@dataclass
class Inputs:
    """Everything that one `check` or `init --from` has read.

    Attributes:
        sources: Each file by its real path, or None if it could not be parsed.
        scripts: The scripts that a user starts; not those that only another script runs.
        setups: Each way of starting training that the files describe.
        findings: Why a file could not be found, read or parsed.
        given: The files on the command line.
        referenced: The files that another file names.
    """

    sources: dict[str, SourceFile | None] = field(default_factory=dict)
    scripts: list[Script] = field(default_factory=list)
    setups: list[LaunchSetup] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    given: list[SourceFile] = field(default_factory=list)
    referenced: set[SourceFile] = field(default_factory=set)

    @property
    def parsed(self) -> list[SourceFile]:
        """The files that could be parsed, in the order that they were read."""
        return [source for source in self.sources.values() if source]

    def of_kind(self, kind: Kind) -> list[SourceFile]:
        return [source for source in self.parsed if source.kind == kind]

    def unreferenced(self, kind: Kind) -> list[SourceFile]:
        """The files of a kind that no other file names."""
        return [source for source in self.of_kind(kind) if source not in self.referenced]

    def read(self, file: str, expected: Kind | None = None) -> SourceFile | None:
        """Read a file, at most once. If that fails, record why and return None."""
        key = os.path.realpath(file)
        if key not in self.sources:
            try:
                self.sources[key] = read_source(file, expected)
            except UsageError as failure:
                self.sources[key] = None
                self.findings += failure.findings
        return self.sources[key]

    def read_inline_job(self, here_document: Setting) -> None:
        """Read the job that a generated sbatch script carries as a here-document."""
        padding = "\n" * (here_document.line or 0)  # so that the job's lines are the script's
        text = padding + here_document.value
        file = here_document.file
        try:
            self.sources[here_document.place] = SourceFile(file, "job", text, parse(text, file))
        except UsageError as failure:
            self.findings += failure.findings

    def find(self, reference: Setting, kind: Kind | None) -> str | None:
        """The path of the file that a setting names, or None if it is not here."""
        path = find_on_disk(reference)
        if path:
            return path
        # A path on the cluster, or one built from variables, may still be among the files given.
        name = basename(str(reference.value))
        same_kind = [source.file for source in self.given if source.kind == kind]
        matches = [file for file in same_kind if basename(file) == name]
        if not matches and not is_known(name) and kind != "script":
            matches = same_kind
        return matches[0] if len(matches) == 1 else None

    def follow(
        self, reference: Setting, kind: Kind, script: Script | None = None, quiet: bool = False
    ) -> SourceFile | None:
        """Find and read the file that a setting names.

        Args:
            reference: The flag or key whose value is the path.
            kind: What the file should be.
            script: The script that holds the reference. A file that it writes itself need not exist yet.
            quiet: Give no finding if the file is missing or of another kind.

        Returns:
            The file, or None if it is missing, unreadable or of another kind.
        """
        path = self.find(reference, kind)
        if path is None:
            is_written_later = script and basename(reference.text or "") in script.written
            if reference.text and not quiet and not is_written_later:
                self.findings.append(_not_here(reference))
            return None
        source = self.read(path, kind)
        if source is None:
            return None
        if source.kind == kind:
            self.referenced.add(source)
            return source
        if not quiet:
            self.referenced.add(source)
            self.findings.append(_wrong_kind(reference, path, source.kind, kind))
        return None


def find_on_disk(reference: Setting) -> str | None:
    """Try the likely folders, since a path is relative to where the job will be started, which is unknown."""
    text = reference.text
    if not text or "\0" in text:
        return None
    folder = Path(reference.file).parent
    for base in (Path(), folder, folder / "..", folder / "../..", folder / "../../.."):
        path = os.path.normpath(base / os.path.expanduser(text))
        if os.path.isfile(path):
            return path
    return None


def _not_here(reference: Setting) -> Finding:
    message = f"{reference.name} names {reference.text:.200}, which is not here, so it was not checked."
    fix = "correct the path, or run this from the folder that the job starts in, or give that file too."
    return reference.finding("path-missing", message, fix, "warning")


def _wrong_kind(reference: Setting, path: str, found: Kind, expected: Kind) -> Finding:
    message = f"{reference.name} names {path}, which is {_KIND_NAMES[found]}, not {_KIND_NAMES[expected]}."
    fix = "correct the path."
    if expected == "accelerate":
        fix = "give accelerate's YAML. A DeepSpeed file goes to --use_deepspeed --deepspeed_config_file."
    return reference.finding("invalid-value", message, fix)


def read_inputs(files: list[str]) -> Inputs:
    """Read the files, follow their references, and build a setup for each launch and each config that none uses."""
    inputs = Inputs()
    for file in files:
        source = inputs.read(file)
        if source and source not in inputs.given:
            inputs.given.append(source)

    _read_scripts(inputs)
    for script in inputs.scripts:
        for launch in _training_launches(script)[:MAX_LAUNCHES]:
            inputs.setups.append(_setup_of_launch(inputs, script, launch))
    for source in inputs.unreferenced("accelerate"):
        inputs.setups.append(_with_deepspeed(inputs, LaunchSetup(accelerate=source)))
    _add_unreferenced_deepspeed_configs(inputs)
    _add_unreferenced_recipe(inputs)
    for setup in inputs.setups:
        _add_hostfile(inputs, setup)
    return inputs


def _read_scripts(inputs: Inputs) -> None:
    def open_script(reference: Setting) -> SourceFile | None:
        return inputs.follow(reference, "script", quiet=True)

    scripts = []
    for source in inputs.of_kind("script"):
        try:
            scripts.append(read_script(source, open_script))
        except UsageError as failure:
            inputs.findings += failure.findings
        except TimeoutError:
            message = "Its syntax is too tangled to parse."
            inputs.findings.append(Finding("file-unreadable", message, "check it with `bash -n`.", file=source.file))
    # A script that another one runs has been evaluated as part of that one.
    inputs.scripts = [script for script in scripts if script.directives or script.source not in inputs.referenced]


def _training_launches(script: Script) -> list[LaunchCommand]:
    """A script's launches. Beside a distributed one, a bare `python x.py` only prepares or evaluates."""
    distributed = []
    for launch in script.launches:
        if launch.tool != "python" or any(launch.options[name] for name in DEEPSPEED_OPTIONS):
            distributed.append(launch)
    return distributed or script.launches


def _setup_of_launch(inputs: Inputs, script: Script, launch: LaunchCommand) -> LaunchSetup:
    """A launch, with the files that it names."""
    setup = LaunchSetup(script, launch)
    yaml_operand = _yaml_operand(launch)
    if launch.tool == "mnlaunch":
        if "/dev/stdin" in launch.operands and launch.stdin.text:
            inputs.read_inline_job(launch.stdin)
        elif yaml_operand:
            inputs.follow(yaml_operand, "job", script)
        return setup

    config_file = launch.flags["config_file"]
    if launch.tool == "accelerate" and config_file:
        is_trl_preset = launch.entry.startswith("trl/") and "." not in str(config_file.value)
        setup.accelerate = inputs.follow(config_file, "accelerate", script, quiet=is_trl_preset)
        if not setup.accelerate:
            setup.unread.add("accelerate")
    setup.recipe = _read_recipe(inputs, script, launch.options["config"] or yaml_operand)
    if launch.entry.startswith("mnlaunch") and launch.options["rank_config"]:
        setup.rank_config = inputs.follow(launch.options["rank_config"], "rank", script)
    setup.entry_text = _read_entry(inputs, launch)
    return _with_deepspeed(inputs, setup)


def _yaml_operand(launch: LaunchCommand) -> Setting:
    """The first positional argument that is, or may be, a YAML file."""
    for word in launch.operands:
        if word.endswith(YAML_SUFFIXES) or word == UNKNOWN:
            return replace(launch.at, value=word)
    return Setting()


def _read_recipe(inputs: Inputs, script: Script, reference: Setting) -> SourceFile | None:
    """The YAML file of options that the training script is given."""
    if not str(reference.value).endswith(YAML_SUFFIXES) or "=" in reference.value:
        return None
    if not inputs.find(reference, "options"):
        inputs.follow(replace(reference, name="The script's argument"), "options", script)  # for its warning
        return None
    # Any script may take a YAML file, in any dialect, so one that cannot be parsed is no fault.
    earlier_findings = len(inputs.findings)
    recipe = inputs.follow(reference, "options", quiet=True)
    del inputs.findings[earlier_findings:]
    return recipe


def _read_entry(inputs: Inputs, launch: LaunchCommand) -> str | None:
    """The training script's source, if it is here and can be read."""
    if not launch.entry.endswith(".py"):
        return None
    path = inputs.find(replace(launch.at, value=launch.entry), None)
    if path:
        with suppress(UsageError):
            return read_text(path)
    return None


def _with_deepspeed(inputs: Inputs, setup: LaunchSetup) -> LaunchSetup:
    """The setup with the DeepSpeed config that it names. The result is a copy, since a setup caches its settings."""
    reference = _deepspeed_reference(setup)
    if reference is None or setup.deepspeed:
        return setup
    # Some trainers take a preset's name, or the config itself, in place of a path.
    is_path = reference.name.endswith("_file") or reference.value.endswith(".json")
    source = inputs.follow(reference, "deepspeed", setup.script, quiet=not is_path)
    if source:
        return replace(setup, deepspeed=source)
    return replace(setup, unread=setup.unread | {"deepspeed"})


def _deepspeed_reference(setup: LaunchSetup) -> Setting | None:
    candidates = [setup.options[name] for name in DEEPSPEED_OPTIONS]
    if setup.uses_deepspeed:
        candidates.append(setup.flags["deepspeed_config_file"])
    for candidate in candidates:
        if isinstance(candidate.value, str) and candidate.value != "none":
            return candidate
    return None


def _add_unreferenced_deepspeed_configs(inputs: Inputs) -> None:
    """Pair the only such config with the only setup, if that lacks one. Otherwise each is checked alone."""
    configs = inputs.unreferenced("deepspeed")
    if len(configs) == 1 and len(inputs.setups) == 1:
        setup = inputs.setups[0]
        if not setup.deepspeed and setup.tool != "mnlaunch":
            inputs.setups = [replace(setup, deepspeed=configs[0], guessed=True, unread=setup.unread - {"deepspeed"})]
            return
    inputs.setups += [LaunchSetup(deepspeed=config) for config in configs]


def _add_unreferenced_recipe(inputs: Inputs) -> None:
    """Pair the only such file of trainer options with the only setup, if that lacks one."""
    recipes = inputs.unreferenced("options")
    if len(recipes) != 1 or len(inputs.setups) > 1:
        return
    setup = inputs.setups[0] if inputs.setups else LaunchSetup()
    if not setup.recipe:
        inputs.setups = [_with_deepspeed(inputs, replace(setup, recipe=recipes[0]))]


def _add_hostfile(inputs: Inputs, setup: LaunchSetup) -> None:
    reference = setup.flags["deepspeed_hostfile"]
    if not reference.text or not setup.starts_nodes_itself:
        return
    if setup.script and basename(reference.text) in setup.script.written:  # the one here is from an earlier run
        return
    path = inputs.find(reference, None)
    if path:
        with suppress(UsageError):
            hostfile = read_hostfile(path)
            setup.hostfile = hostfile.slots
            inputs.findings += hostfile.findings
