"""Sets keys in a job file's text, leaving every other character, comments included, as it is."""

import json
from collections.abc import Mapping
from typing import Any

import yaml

from mnlaunch.job.document import scalar


def with_values(text: str, values: Mapping[tuple[str, str], Any]) -> str:
    """`values` maps (section, key) to a number, a switch or a word."""
    for (section, key), value in values.items():
        text = _set(text, section, key, value if isinstance(value, str) else json.dumps(value))
    return text


def _set(text: str, section: str, key: str, value: str) -> str:
    newline = next((ending for ending in ("\r\n", "\r") if ending in text), "\n")
    root = yaml.compose(text, yaml.SafeLoader)
    assert isinstance(root, yaml.MappingNode)
    name, body = _entry(root, section)
    if name is None or body is None:
        if root.flow_style:
            return _add_to_flow(text, root, f'"{section}": {{"{key}": {_flow_value(value)}}}')
        return _add_to_block(text, root, f"{section}:{newline}{' ' * _column(root)}  {key}: {value}", newline)
    if body.start_mark.index < name.end_mark.index:  # an alias: what it names is shared, so this copy overrides it
        start = text.index("*", name.end_mark.index)
        end = start + len(text[start:].split(maxsplit=1)[0])
        return f"{text[:start]}{{<<: {text[start:end]} , {key}: {value}}}{text[end:]}"
    if isinstance(body, yaml.ScalarNode):  # an empty section
        if body.value:
            return _replace(text, name, body, f"{{{key}: {value}}}")
        end = _line_end(text, name.end_mark.index)
        return f"{text[:end]}{newline}{' ' * name.start_mark.column}  {key}: {value}{text[end:]}"
    assert isinstance(body, yaml.MappingNode)
    old_name, old = _entry(body, key)
    if old_name is not None and old is not None:
        same = isinstance(old.value, str) and scalar(old.value.lower()) == scalar(value)
        return text if same else _replace(text, old_name, old, _flow_value(value) if root.flow_style else value)
    if body.flow_style:
        return _add_to_flow(text, body, f'"{key}": {_flow_value(value)}' if root.flow_style else f"{key}: {value}")
    return _add_to_block(text, body, f"{key}: {value}", newline)


def _entry(mapping: yaml.MappingNode, wanted: str) -> tuple[yaml.Node | None, yaml.Node | None]:
    for key, value in mapping.value:
        if key.value.strip().lower().replace("-", "_") == wanted:
            return key, value
    return None, None


def _replace(text: str, key: yaml.Node, old: yaml.Node, value: str) -> str:
    """A comment after the value keeps its column where there is room."""
    start, end = old.start_mark.index, old.end_mark.index
    if start < key.end_mark.index:  # an alias's marks are its anchor's
        start = text.index("*", key.end_mark.index)
        end = start + len(text[start:].split(maxsplit=1)[0].rstrip(",}"))
    value = value if start < end else f" {value}"
    after = text[end:].lstrip(" ")
    if after.startswith("#"):
        return f"{text[:start]}{value.ljust(len(text) - len(after) - start - 1)} {after}"
    return f"{text[:start]}{value}{text[end:]}"


def _flow_value(value: str) -> str:
    """A job file may be JSON, and stays JSON."""
    return json.dumps(scalar(value))


def _add_to_flow(text: str, mapping: yaml.MappingNode, entry: str) -> str:
    at = text.index("{", mapping.start_mark.index) + 1
    return f"{text[:at]}{entry}{', ' * bool(mapping.value)}{text[at:]}"


def _add_to_block(text: str, mapping: yaml.MappingNode, entry: str, newline: str) -> str:
    end = _line_end(text, _last_character(text, mapping))
    return f"{text[:end]}{newline}{' ' * _column(mapping)}{entry}{text[end:]}"


def _column(mapping: yaml.MappingNode) -> int:
    return int(mapping.value[0][0].start_mark.column)


def _last_character(text: str, node: yaml.Node) -> int:
    """A block's own end mark lies at the next key, beyond the comments that belong to that key."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        children = node.value[-1] if isinstance(node, yaml.MappingNode) else node.value[-1:]
        return max(_last_character(text, child) for child in children)
    return len(text[: node.end_mark.index].rstrip()) - 1


def _line_end(text: str, index: int) -> int:
    return min(at for at in (text.find("\r", index), text.find("\n", index), len(text)) if at >= 0)
