"""Lays a user's fields over a manifest, much as kubectl's strategic merge patch does."""

from typing import TypeAlias

# A manifest, or any part of one, as plain data.
Value: TypeAlias = "str | int | float | bool | list[Value] | Fields | None"
Fields: TypeAlias = dict[str, Value]

_ITEM_KEYS = {"volumeMounts": "mountPath", "runtimePatches": "manager"}  # other lists' items are known by `name`


def patched(base: Fields, patch: Fields) -> Fields:
    """A copy of `base` with `patch` laid over it.

    Mappings merge, and so do lists of named items. `null` removes a field, and anything else replaces it.
    """
    result = dict(base)
    for key, new in patch.items():
        old = result.get(key)
        if new is None:
            result.pop(key, None)
        elif isinstance(new, dict):
            result[key] = patched(old if isinstance(old, dict) else {}, new)
        elif isinstance(new, list) and isinstance(old, list):
            result[key] = _patched_list(old, new, _ITEM_KEYS.get(key, "name"))
        else:
            result[key] = new
    return result


def _patched_list(old: list[Value], new: list[Value], key: str) -> list[Value]:
    """Merge two lists' items by their `key` field. An empty list, or one with an unnamed item, replaces the old."""
    if not new:
        return []
    by_name: dict[str, Fields] = {}
    for item in [*old, *new]:
        if not isinstance(item, dict) or key not in item:
            return new
        name = str(item[key])
        by_name[name] = patched(by_name.get(name, {}), item)
    return list(by_name.values())


def present(**fields: Value) -> Fields:
    """A mapping of these fields, without those that are unset or empty."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def section(fields: Fields, *path: str) -> Fields:
    """The mapping at this path; empty where there is none."""
    for key in path:
        inner = fields.get(key)
        fields = inner if isinstance(inner, dict) else {}
    return fields


def items(fields: Fields, key: str) -> list[Fields]:
    """The mappings in the list under this key."""
    listed = fields.get(key)
    if not isinstance(listed, list):
        return []
    return [item for item in listed if isinstance(item, dict)]
