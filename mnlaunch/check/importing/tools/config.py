"""`ToolConfig`: another tool's settings, and which of them the import has dealt with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from mnlaunch.check.importing.draft import KNOWN_AT_RUN_TIME, Draft
from mnlaunch.check.shell_values import is_known
from mnlaunch.check.sources import Setting, Settings, SourceFile
from mnlaunch.findings import UsageError, listed
from mnlaunch.job.document import KeyPath, scalar
from mnlaunch.job.option_types import as_list
from mnlaunch.job.secrets import is_secret_name, redacted

MAX_ENTRIES = 200  # in a list of data sets


@dataclass(frozen=True)
class OtherKeys:
    """What a tool's keys mean that the job gets nothing from.

    Attributes:
        harmless: Keys that change only speed, memory, caches or reports.
        lost: Keys that change the run when they are on, each with the reason why a job cannot follow.
    """

    harmless: frozenset[str] = frozenset()
    lost: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, harmless: str, lost: Mapping[str, str]) -> "OtherKeys":
        """From names that are separated by blanks. `lost` has the names for each reason."""
        reasons = {name: reason for reason, names in lost.items() for name in names.split()}
        return cls(frozenset(harmless.split()), reasons)


_NO_OTHERS = OtherKeys()


class ToolConfig:
    """A mapping of another tool's settings: its whole job, or a section of it.

    Reading a key marks it as dealt with, and `list_unread` then names all others, so none is dropped in silence.
    A key that is null or empty counts as unset. A value of the wrong type raises UsageError.

    Attributes:
        tool: The tool's name, for messages.
        draft: The job in the making.
        at: Where the mapping is.
    """

    def __init__(
        self, tool: str, draft: Draft, settings: Settings, at: Setting, source: SourceFile | None, path: KeyPath = ()
    ) -> None:
        self.tool = tool
        self.draft = draft
        self.at = at
        self._source = source
        self._path = path
        self._read: set[str] = set()
        self._settings = Settings()
        for name, setting in settings.items():
            if setting.value in (None, "", [], {}):
                continue
            if path or is_known("".join(map(str, as_list(setting.value)))):
                self._settings[name] = setting
            else:
                draft.skip(setting, KNOWN_AT_RUN_TIME, "set it in the job file.")

    @classmethod
    def at_path(cls, tool: str, draft: Draft, source: SourceFile, path: KeyPath, data: object) -> "ToolConfig":
        """The mapping `data`, which stands at `path` in a file."""
        at = source.setting(path, data)
        if not isinstance(data, dict | None):
            refuse(at, f"{at.name} must be a mapping of keys and values.", "correct it.")
        settings = Settings({key: source.setting((*path, key), value) for key, value in (data or {}).items()})
        return cls(tool, draft, settings, at, source, path)

    def has(self, name: str) -> bool:
        """Whether a key is set. It is not marked as read."""
        return name in self._settings

    def take(self, *names: str) -> Setting:
        """The first that is set of a key and its other names."""
        self._read.update(names)
        for name in names:
            if name in self._settings:
                return self._settings[name]
        return Setting()

    def is_on(self, name: str, default: bool = False) -> bool:
        at = self.take(name)
        if not at:
            return default
        if at.switch is None:
            _refuse_value(at, "true or false")
        return at.switch

    def number(self, name: str, default: float = 0) -> float:
        at = self.take(name)
        if not at:
            return default
        if at.number is None or not 0 <= at.number < 1 << 53:
            _refuse_value(at, "a number from 0 upwards")
        return at.number

    def count(self, name: str, default: int = 0) -> int:
        at = self.take(name)
        if not at:
            return default
        if at.count is None:
            _refuse_value(at, "a whole number from 0 upwards")
        return at.count

    def text(self, name: str, default: str = "") -> str:
        """A value as it was typed: a revision may look like a number."""
        at = self.take(name)
        if not at:
            return default
        if isinstance(at.value, list | dict):
            _refuse_value(at, "text")
        if isinstance(at.value, str) or not self._source:
            return str(at.value)
        return self._source.document.spellings.get((*self._path, name), str(at.value))

    def names(self, name: str) -> list[str]:
        """A list of names, or names with commas between them."""
        at = self.take(name)
        if not at:
            return []
        items = at.value.split(",") if isinstance(at.value, str) else as_list(at.value)
        if any(isinstance(item, list | dict | None) for item in items):
            _refuse_value(at, "a list of names")
        return [str(item).strip() for item in items if str(item).strip()]

    def section(self, name: str) -> "ToolConfig":
        """The mapping under a key. It is empty if the key is unset."""
        return self._nested((name,), self.take(name))

    def entries(self, name: str) -> list["ToolConfig"]:
        """The list of mappings under a key."""
        at = self.take(name)
        items = as_list(at.value) if at else []
        if len(items) > MAX_ENTRIES:
            refuse(at, f"{at.name} has more entries than the limit of {MAX_ENTRIES}.", "join some of the files.")
        if at and not isinstance(at.value, list):
            return [self.section(name)]
        return [self._nested((name, index), replace(at, value=item)) for index, item in enumerate(items)]

    def _nested(self, path: KeyPath, at: Setting) -> "ToolConfig":
        if not at:
            return ToolConfig(self.tool, self.draft, Settings(), self.at, None)
        if not self._source:
            _refuse_value(at, "a mapping, in a YAML file")
        return ToolConfig.at_path(self.tool, self.draft, self._source, (*self._path, *path), at.value)

    def set_keys(self) -> list[str]:
        return list(self._settings)

    def copy(self, job_keys: Mapping[str, str]) -> None:
        """Give each of these job keys the value of the tool's key that means the same."""
        for name, job_key in job_keys.items():
            at = self.take(name)
            if at:
                self.draft.set(job_key, self._plain_value(name, at), at)

    def _plain_value(self, name: str, at: Setting) -> Any:
        """The value as a number or a switch where it spells one, unless that would change a name such as 1.10."""
        if isinstance(at.value, list | dict):
            return at.value
        text = self.text(name)
        if name.endswith(("name", "revision", "revision_of_model", "_id", "_dir")):
            return text
        value = scalar(text) if isinstance(at.value, str) else at.value
        return text if value is None else value

    def keep_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Write out the tool's defaults for the job keys that are still unset."""
        for job_key, value in defaults.items():
            if not self.draft.has(job_key):
                self.draft.set(job_key, value, comment=f"{self.tool}'s default")

    def list_unread(self, others: OtherKeys = _NO_OTHERS) -> None:
        """Name every key that has not been read, unless it is known to be switched off."""
        harmless = []
        for name, at in self._settings.items():
            is_listed = name in others.harmless or name in others.lost
            if name in self._read or (is_listed and at.switch is False):
                continue
            if is_secret_name(name) and not isinstance(at.value, bool):
                self.draft.skip(at, "it is a secret", "export it in your shell: the ranks inherit it.")
            elif name in others.harmless:
                harmless.append(name)
            else:
                self.draft.skip(at, others.lost.get(name, "a job has no such setting"))
        self.note_harmless(harmless)

    def note_harmless(self, names: Iterable[str]) -> None:
        """One note for the keys that are left out without a change to what is trained."""
        names = list(names)
        if names:
            message = f"Left out, as they do not change what is trained: {listed(names, most=len(names))}."
            self.draft.note(message, "", self._settings[names[0]] or self.at)


def refuse(at: Setting, message: str, fix: str) -> NoReturn:
    """Stop the import, where any job that it could write would train something else."""
    raise UsageError(redacted(at.finding("invalid-value", message, fix)))


def _refuse_value(at: Setting, expected: str) -> NoReturn:
    refuse(at, f"{at.name} must be {expected}.", "correct it.")
