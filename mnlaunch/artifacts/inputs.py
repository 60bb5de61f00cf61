"""The inputs of a run by name, and what has changed in them since a manifest recorded them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mnlaunch.artifacts.fingerprints import Fingerprint

ROWS = "rows/"  # what the name of each column of the training rows starts with
CHAT_TEMPLATE = "chat template"


@dataclass(frozen=True)
class RunInput:
    """One file or value that a run depends on. `label` is for messages: a file's path, or words."""

    label: str
    fingerprint: Fingerprint

    @classmethod
    def of_value(cls, label: str, value: object) -> "RunInput":
        return cls(label, Fingerprint.of_bytes(json.dumps(value, sort_keys=True).encode()))


Inputs = dict[str, RunInput]  # by a name that is the same on every node, such as model/config.json


def changed_since(recorded: Mapping[str, Any], inputs: Inputs) -> dict[str, str]:
    """A sentence for each input that differs from what a manifest has `recorded`. A renamed file does not."""
    was = {name: Fingerprint(**fields) for name, fields in recorded.items()}
    gone = [name for name in was if name not in inputs and not name.startswith(ROWS)]
    changes = {}
    for name, now in inputs.items():
        if name in was:
            if not now.fingerprint.matches(was[name]):
                changes[name] = f"{now.label} has changed."
            continue
        old_names = [old for old in gone if was[old].matches(now.fingerprint)]
        if old_names:
            gone.remove(old_names[0])
        elif not name.startswith(ROWS):
            changes[name] = f"{now.label} is new."
    for name in gone:
        changes[name] = f"{name} is gone."
    return changes
