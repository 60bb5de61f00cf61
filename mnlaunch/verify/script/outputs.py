"""Sends what a script writes to the run's own folder, and lets the script read it back from there."""

import builtins
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wrapt

from mnlaunch.compat import interception
from mnlaunch.compat.interception import changing_argument
from mnlaunch.verify.script.plan import HUB, Plan

SHARED_MEMORY = Path("/dev/shm")


class Outputs:
    """Maps each path that the script writes to a path under the run's `files`.

    Args:
        unmoved: The folders in which the script may write as it likes.
    """

    def __init__(self, plan: Plan, unmoved: list[Path]) -> None:
        self._files = plan.files
        self._real_output = plan.real_output
        self._own_folders = [plan.folder, plan.models, plan.temporary]
        self._unmoved = unmoved

    def is_own(self, path: Path) -> bool:
        """Whether an absolute path lies in the folders that `verify` made."""
        return any(path.is_relative_to(folder) for folder in self._own_folders)

    def moved(self, path: Any) -> Any:
        """Where the script's output at `path` is. What is not a path, such as an open file, is returned as it is."""
        if not isinstance(path, str | os.PathLike):
            return path
        real = Path(os.path.realpath(path))
        is_output = real.is_relative_to(self._real_output) or real.is_relative_to(SHARED_MEMORY)
        may_stay = not is_output and any(real.is_relative_to(folder) for folder in self._unmoved)
        if self.is_own(real) or may_stay:
            return path
        return str(self._files / real.relative_to("/"))

    def for_writing(self, path: Any) -> Any:
        moved = self.moved(path)
        if moved is not path:
            Path(moved).parent.mkdir(parents=True, exist_ok=True)
        return moved

    def for_reading(self, path: Any, *files: str) -> Any:
        """The script's own version of a file, or of a folder with one of these `files`. Without one, the real path."""
        moved = self.moved(path)
        if moved is path:
            return path
        candidates = [Path(moved, file) for file in files] or [Path(moved)]
        return moved if any(map(os.path.isfile, candidates)) else path

    def install(self) -> None:
        for target, (position, name) in interception.WRITERS.items():
            target.wrap(changing_argument(position, name, self.for_writing))
            target.wrap(_without_push)
        for target, (position, name) in interception.READERS.items():
            target.wrap(changing_argument(position, name, self.for_reading))
        for target in interception.LOAD_TOKENIZER:
            target.wrap(changing_argument(0, "pretrained_model_name_or_path", self._tokenizer_folder))
        for target in interception.PUSH:
            target.wrap(self._save_instead_of_push)
        interception.PUSH_TRAINER.wrap(lambda _stock, trainer, *_: trainer.save_model(_internal_call=True))
        interception.LOG_IN.wrap(lambda *_: None)

        for module in (builtins, io):
            wrapt.wrap_function_wrapper(module, "open", self._open)
        wrapt.wrap_function_wrapper(os, "makedirs", changing_argument(0, "name", self.moved))
        wrapt.wrap_function_wrapper(os, "mkdir", self._mkdir)
        for name in ("stat", "listdir", "scandir"):
            wrapt.wrap_function_wrapper(os, name, self._look_in_both)

    def _tokenizer_folder(self, path: Any) -> Any:
        return self.for_reading(path, "tokenizer_config.json")

    def _open(self, stock: Callable[..., Any], _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
        change = self.for_writing if set(mode) & set("wax") else self.for_reading
        if kwargs.get("opener"):  # which decides for itself what the path means
            return stock(*args, **kwargs)
        return changing_argument(0, "file", change)(stock, None, args, kwargs)

    def _mkdir(self, stock: Callable[..., Any], _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("dir_fd") is not None:
            return stock(*args, **kwargs)
        return changing_argument(0, "path", self.for_writing)(stock, None, args, kwargs)

    def _look_in_both(
        self, stock: Callable[..., Any], _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A path that does not really exist may be one that the script has written."""
        try:
            return stock(*args, **kwargs)
        except FileNotFoundError as missing:
            try:
                return changing_argument(0, "path", self.moved)(stock, None, args, kwargs)
            except OSError:
                raise missing from None

    def _save_instead_of_push(self, _stock: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """What would have gone to the hub is compared like any other model that the script saves."""
        repository = args[0] if args else kwargs["repo_id"]
        owner.save_pretrained(str(self._files / HUB / repository))


def _without_push(stock: Callable[..., Any], _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kwargs.pop("push_to_hub", None)
    return stock(*args, **kwargs)
