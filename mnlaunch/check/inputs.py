"""Reads the files that were given and those that they name, and puts them together into setups."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mnlaunch.check.hostfiles import read_hostfile
from mnlaunch.check.launches import Launch, program
from mnlaunch.check.script import Script, read_script
from mnlaunch.check.setups import DEEPSPEED_OPTIONS, LaunchSetup
from mnlaunch.check.shell_values import UNKNOWN, is_known
from mnlaunch.check.sources import Kind, Setting, Source, read_source
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.document import parse
from mnlaunch.job.text import read_text

MAX_LAUNCHES = 200

_KINDS = {"accelerate": "an accelerate config", "deepspeed": "a DeepSpeed config", "script": "a shell script"}
_KINDS |= {"job": "a job file", "options": "a file of trainer options"}
_WRONG_KIND = {
    "accelerate": "give accelerate's YAML. A DeepSpeed file goes to --use_deepspeed --deepspeed_config_file."
}


@dataclass
class Inputs:
    sources: dict[str, Source | None] = field(default_factory=dict)  # by real path; None if it could not be parsed
    scripts: list[Script] = field(default_factory=list)
    setups: list[LaunchSetup] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    given: list[Source] = field(default_factory=list)
    named: set[Source] = field(default_factory=set)

    def of_kind(self, kind: Kind) -> list[Source]:
        return [source for source in self.sources.values() if source and source.kind == kind]

    def read(self, file: str, expected: Kind | None = None) -> Source | None:
        key = os.path.realpath(file)
        if key not in self.sources:
            try:
                self.sources[key] = read_source(file, expected)
            except UsageError as failure:
                self.sources[key] = None
                self.findings += failure.findings
        return self.sources[key]

    def read_inline_job(self, at: Setting) -> None:
        """A generated sbatch script carries its job as a here-document."""
        text = "\n" * (at.line or 0) + at.value
        try:
            self.sources[at.place] = Source(at.file, "job", text, parse(text, at.file))
        except UsageError as failure:
            self.findings += failure.findings

    def find(self, reference: Setting, kind: Kind | None) -> str | None:
        """A path is relative to where the job will be started, which is unknown: try the likely folders."""
        text = str(reference.value)
        if reference.text and "\0" not in text:
            folder = Path(reference.file).parent
            for base in (Path(), folder, *(folder / ("../" * up) for up in (1, 2, 3))):
                if os.path.isfile(path := os.path.normpath(base / os.path.expanduser(text))):
                    return path
        # A path on the cluster, or one built from variables, may still be among the files given.
        same_kind = [source.file for source in self.given if source.kind == kind]
        matches = [file for file in same_kind if program(file) == program(text)]
        if not matches and not is_known(program(text)) and kind != "script":
            matches = same_kind
        return matches[0] if len(matches) == 1 else None

    def follow(
        self, reference: Setting, kind: Kind, script: Script | None = None, quiet: bool = False
    ) -> Source | None:
        path = self.find(reference, kind)
        if path is None:
            if not quiet and reference.text and not (script and program(reference.text) in script.written):
                message = f"{reference.name} names {reference.text:.200}, which is not here, so it was not checked."
                fix = "correct the path, or run this from the folder that the job starts in, or give that file too."
                self.findings.append(reference.finding("path-missing", message, fix, "warning"))
            return None
        source = self.read(path, kind)
        if source and source.kind != kind and not quiet:
            message = f"{reference.name} names {path}, which is {_KINDS[source.kind]}, not {_KINDS[kind]}."
            self.findings.append(
                reference.finding("invalid-value", message, _WRONG_KIND.get(kind, "correct the path."))
            )
            self.named.add(source)
        if source is None or source.kind != kind:
            return None
        self.named.add(source)
        return source


def read_inputs(files: list[str]) -> Inputs:
    inputs = Inputs()
    inputs.given = list(dict.fromkeys(source for file in files if (source := inputs.read(file))))
    for source in inputs.of_kind("script"):
        try:
            inputs.scripts.append(read_script(source, lambda at: inputs.follow(at, "script", quiet=True)))
        except UsageError as failure:
            inputs.findings += failure.findings
        except TimeoutError:
            message, fix = "Its syntax is too tangled to parse.", "check it with `bash -n`."
            inputs.findings.append(Finding("file-unreadable", message, fix, file=source.file))
    # A script that another one runs was read in that setting already.
    inputs.scripts = [script for script in inputs.scripts if script.directives or script.source not in inputs.named]
    for script in inputs.scripts:
        launches = [launch for launch in script.launches if _is_distributed(launch)] or script.launches
        inputs.setups += [_launched(inputs, script, launch) for launch in launches[:MAX_LAUNCHES]]
    for source in inputs.of_kind("accelerate"):
        if source not in inputs.named:
            inputs.setups.append(_with_deepspeed(inputs, LaunchSetup(accelerate=source)))

    loose = [source for source in inputs.of_kind("deepspeed") if source not in inputs.named]
    lacking = [setup for setup in inputs.setups if not setup.deepspeed and setup.tool != "mnlaunch"]
    if len(loose) == len(lacking) == len(inputs.setups) == 1:
        inputs.setups = [
            replace(lacking[0], deepspeed=loose[0], guessed=True, unread=lacking[0].unread - {"deepspeed"})
        ]
    else:
        inputs.setups += [LaunchSetup(deepspeed=source) for source in loose]
    recipes = [source for source in inputs.of_kind("options") if source not in inputs.named]
    if len(recipes) == 1 and len(inputs.setups) <= 1 and not any(setup.recipe for setup in inputs.setups):
        inputs.setups = [_with_deepspeed(inputs, replace((inputs.setups or [LaunchSetup()])[0], recipe=recipes[0]))]
    inputs.setups = [_with_hostfile(inputs, setup) for setup in inputs.setups]
    return inputs


def _is_distributed(launch: Launch) -> bool:
    """Beside such a launch, a bare `python x.py` prepares or evaluates."""
    return launch.tool != "python" or any(launch.options[name] for name in DEEPSPEED_OPTIONS)


def _launched(inputs: Inputs, script: Script, launch: Launch) -> LaunchSetup:
    setup = LaunchSetup(script, launch)
    files = [word for word in launch.operands if word.endswith((".yaml", ".yml")) or word == UNKNOWN][:1]
    operand = replace(launch.at, value=files[0]) if files else Setting()
    if launch.tool == "mnlaunch":
        if "/dev/stdin" in launch.operands and launch.stdin.text:
            inputs.read_inline_job(launch.stdin)
        elif operand:
            inputs.follow(operand, "job", script)
        return setup
    if launch.tool == "accelerate" and (reference := launch.flags["config_file"]):
        is_trl_preset = launch.entry.startswith("trl/") and "." not in str(reference.value)
        setup.accelerate = inputs.follow(reference, "accelerate", script, quiet=is_trl_preset)
        if not setup.accelerate:
            setup.unread.add("accelerate")
    recipe = launch.options["config"] or operand
    is_yaml = str(recipe.value).endswith((".yaml", ".yml")) and "=" not in recipe.value
    if is_yaml and not inputs.find(recipe, "options"):
        inputs.follow(replace(recipe, name="The script's argument"), "options", script)
    elif is_yaml:
        before = len(inputs.findings)  # any script may take a YAML file, in any dialect
        setup.recipe = inputs.follow(recipe, "options", quiet=True)
        del inputs.findings[before:]
    if launch.entry.endswith(".py") and (path := inputs.find(replace(launch.at, value=launch.entry), None)):
        with suppress(UsageError):
            setup.entry_text = read_text(path)
    return _with_deepspeed(inputs, setup)


def _with_hostfile(inputs: Inputs, setup: LaunchSetup) -> LaunchSetup:
    reference = setup.flags["deepspeed_hostfile"]
    is_rewritten = setup.script and program(str(reference.value)) in setup.script.written
    if reference.text and setup.starts_nodes_itself and not is_rewritten and (path := inputs.find(reference, None)):
        with suppress(UsageError):
            setup.hostfile, findings = read_hostfile(path)
            inputs.findings += findings
    return setup


def _with_deepspeed(inputs: Inputs, setup: LaunchSetup) -> LaunchSetup:
    references = [setup.options[name] for name in DEEPSPEED_OPTIONS]
    references += [setup.flags["deepspeed_config_file"]] if setup.uses_deepspeed else []
    reference = next((item for item in references if isinstance(item.value, str) and item.value != "none"), None)
    if reference is None or setup.deepspeed:
        return setup
    # Some trainers take a preset's name, or the config itself, in place of a path.
    is_path = reference.name.endswith("_file") or reference.value.endswith(".json")
    source = inputs.follow(reference, "deepspeed", setup.script, quiet=not is_path)
    return replace(setup, deepspeed=source, unread=setup.unread if source else setup.unread | {"deepspeed"})
