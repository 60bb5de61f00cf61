"""Writes the parts of the manual that come from the code: job keys, commands, finding codes and model families.

A page marks each such part with `<!-- generated: NAME -->` and `<!-- end -->`, and the rest of it is written by hand.
`make generated` rewrites the parts, and so does `python -m scripts.reference`, which imports no training library.
"""

import ast
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
import yaml

from mnlaunch.cli.app import app
from mnlaunch.explain.catalogue import catalogue
from mnlaunch.families.catalog import CATALOG, tested_family
from mnlaunch.findings import listed
from mnlaunch.job import train
from mnlaunch.job.schema import Job, section_of
from mnlaunch.methods import METHODS
from mnlaunch.validation.option_rules import Need, built_in_needs

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "mnlaunch"
KEY_DESCRIPTIONS = SOURCE / "job/descriptions.yaml"
FINDING_CODES = SOURCE / "finding_codes.yaml"

_CODE = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)+")
_MAKES_A_FINDING = re.compile("[fF]inding|[fF]ault|Signature|report")


class Undescribed(Exception):
    """The code has a key, a flag or a finding code that nothing describes."""


def _require(missing, place):
    if missing:
        raise Undescribed(f"Describe {', '.join(sorted(missing))} in {place}, and run `make generated`.")


def _read(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def _nodes_in(folder, hint):
    """The syntax nodes of each source file under `folder` whose text matches `hint`."""
    for path in sorted(folder.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        if re.search(hint, text):
            yield from ast.walk(ast.parse(text))


# Job keys


def schema_fields():
    """Each key of the job's schema, by its dotted name."""
    fields = {}
    for name, field in Job.model_fields.items():
        section = section_of(Job, name)
        if not section:
            fields[name] = field
            continue
        for inner_name, inner in section.model_fields.items():
            fields[f"{name}.{inner.alias or inner_name}"] = inner
    return fields


def added_train_options():
    """The help of each option that mnlaunch adds to TRL's. It is read from the source, since TRL is slow to import."""
    helps = {}
    for node in _nodes_in(SOURCE / "training", r'metadata=\{\s*"help"'):
        if not isinstance(node, ast.AnnAssign) or not isinstance(node.value, ast.Call):
            continue
        name = ast.unparse(node.target)
        for keyword in node.value.keywords:
            if keyword.arg == "metadata" and name in train.options():
                metadata = dict(zip(map(ast.literal_eval, keyword.value.keys), keyword.value.values, strict=True))
                helps[name] = ast.literal_eval(metadata["help"])
    return helps


def _values(key, field):
    """A key's choices with the default in bold, or its default alone."""
    if get_origin(field.annotation) is Literal:
        choices = get_args(field.annotation)
        return ", ".join(f"**`{choice}`**" if choice == field.default else f"`{choice}`" for choice in choices)
    if key == "name" or field.default in (None, [], {}):  # the schema's name is only for a job without a file
        return ""
    spelling = field.default if isinstance(field.default, str) else json.dumps(field.default)
    return f"**`{spelling}`**"


def _item(name, values, meaning):
    if values:
        return f"- `{name}` ({values}): {meaning}"
    return f"- `{name}`: {meaning}"


def keys():
    descriptions = _read(KEY_DESCRIPTIONS)
    fields = schema_fields()
    _require(fields.keys() - descriptions.keys(), KEY_DESCRIPTIONS.relative_to(ROOT))

    sections = defaultdict(list)
    for key, field in fields.items():
        section = key.rpartition(".")[0] or "Top level"
        sections[section].append(_item(key, _values(key, field), descriptions[key]))
    for name, text in added_train_options().items():
        kind = train.options()[name]
        choices = ", ".join(f"`{choice}`" for choice in kind.split("|")) if "|" in kind else ""
        key = f"train.{name}"
        sections["What mnlaunch adds to train"].append(_item(key, choices, descriptions.get(key, text)))
    return _sections(sections, "###")


def _sections(sections, mark):
    return "\n\n".join(f"{mark} {title}\n\n" + "\n".join(lines) for title, lines in sections.items())


def needs():
    """The trainer's options that do nothing without another. A need of only some of an option's values is left out."""
    options_by_need = defaultdict(dict)
    for method in METHODS:
        for rule in built_in_needs(method):
            if rule.only_for is Need.only_for:
                need = rule.needs.partition(", so ")[0]  # without what a message goes on to say
                options_by_need[need] |= dict.fromkeys(rule.options)
    return "\n".join(_item("`, `".join(names), "", f"only with {need}.") for need, names in options_by_need.items())


# Commands


def _parameter(parameter):
    """The list item of one flag or argument."""
    if parameter.param_type_name == "argument":
        return _item(parameter.metavar or parameter.name.upper(), "", parameter.help)
    spellings = [*parameter.opts, *parameter.secondary_opts]
    names = "`, `".join(spellings)
    if parameter.metavar:
        names += f" {parameter.metavar}"
    has_default = parameter.default is not None and not isinstance(parameter.default, bool)
    return _item(names, f"**`{parameter.default}`**" if has_default else "", parameter.help)


def commands():
    """A section for each command. An option that several commands have alike is described once, at the end."""
    registered = typer.main.get_command(app).commands
    all_commands = {name: command for name, command in registered.items() if not command.hidden}
    users = defaultdict(list)
    for name, command in all_commands.items():
        shown = [parameter for parameter in command.params if not parameter.hidden]
        _require([f"{name} {parameter.opts[0]}" for parameter in shown if not parameter.help], "its `help`")
        for parameter in shown:
            users[parameter.param_type_name, _parameter(parameter)].append(name)

    own = defaultdict(list)
    shared = defaultdict(list)
    for (kind, item), names in users.items():
        if kind == "option" and len(names) > 1:
            shared[tuple(names)].append(item)
        elif kind == "option" or not item.endswith(": The job file."):
            for name in names:
                own[name].append(item)

    parts = []
    for name, command in all_commands.items():
        arguments = [_usage(parameter) for parameter in command.params if parameter.param_type_name == "argument"]
        usage = " ".join(["mnlaunch", name, *arguments])
        parts += [f"## {name}", f"`{usage}`: {command.short_help}", "\n".join(own[name])]
    parts.append("## Shared options")
    for names, items in shared.items():
        parts += [f"For {listed([f'`{name}`' for name in names], most=len(names))}:", "\n".join(items)]
    return "\n\n".join(filter(None, parts))


def _usage(argument):
    name = (argument.metavar or argument.name.upper()).removesuffix("...")
    if argument.nargs == -1:
        name += "..."
    return name if argument.required else f"[{name}]"


# Finding codes


def codes_in_the_source():
    """The codes that are written out in a call that makes a finding: its first hyphenated word."""
    codes = set()
    for node in _nodes_in(SOURCE, r'"[a-z]+-[a-z0-9-]+"'):
        if not isinstance(node, ast.Call):
            continue
        arguments = [*node.args[:2], *(keyword.value for keyword in node.keywords if keyword.arg == "code")]
        words = [str(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
        hyphenated = [word for word in words if _CODE.fullmatch(word)]
        if hyphenated and _MAKES_A_FINDING.search(ast.unparse(node.func).removesuffix("setdefault")):
            codes.add(hyphenated[0])
    return codes


def codes_by_topic():
    """Each topic's codes with their meanings. A signature that has no line of its own gives its summary."""
    topics = _read(FINDING_CODES)
    described = {code for codes in topics.values() for code in codes}
    for signature in catalogue().signatures:
        if signature.code not in described:
            topics["Logs"].setdefault(signature.code, signature.summary)
    return topics


def findings():
    topics = codes_by_topic()
    described = {code for codes in topics.values() for code in codes}
    _require(codes_in_the_source() - described, FINDING_CODES.relative_to(ROOT))
    items = {topic: [_item(code, "", codes[code]) for code in sorted(codes)] for topic, codes in topics.items()}
    return _sections(items, "##")


# Model families


def families():
    """The model types whose split mnlaunch describes itself."""
    groups = {"Dense": [], "Mixtures of experts": [], "Multimodal": []}
    for name, family in sorted(CATALOG.items()):
        if not any(tested_family(name, text_type) for text_type in (name, *family.language_models)):
            continue
        if family.tower_readers:
            groups["Multimodal"].append(name)
        elif family.experts:
            groups["Mixtures of experts"].append(name)
        else:
            groups["Dense"].append(name)
    return "\n".join(f"- {title}: `{'`, `'.join(names)}`." for title, names in groups.items())


PARTS = {
    "job-file.md": keys,
    "options.md": needs,
    "commands.md": commands,
    "findings.md": findings,
    "families.md": families,
}


def manual():
    """Yields the path and the text of each page, with its generated part made anew."""
    for page, write in PARTS.items():
        path = f"docs/{page}"
        text = (ROOT / path).read_text(encoding="utf-8")
        start = f"<!-- generated: {write.__name__} -->\n"
        before, _, rest = text.partition(start)
        _, end, after = rest.partition("<!-- end -->\n")
        if not end:
            raise ValueError(f"{path} needs the lines {start.strip()} and <!-- end -->.")
        yield path, f"{before}{start}\n{write()}\n\n{end}{after}"


if __name__ == "__main__":
    for path, text in manual():
        (ROOT / path).write_text(text, encoding="utf-8")
