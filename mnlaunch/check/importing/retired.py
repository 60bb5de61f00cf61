"""Converts the options that transformers and TRL have renamed, and lists those that they have removed."""

from collections.abc import Mapping
from dataclasses import replace

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.sources import Setting, Settings
from mnlaunch.job.retired import RETIRED, present_value, retired_for_script


def with_present_names(draft: Draft, options: Mapping[str, Setting], code: str | None, is_built_in: bool) -> Settings:
    """The options as the installed libraries take them. The draft gets a note on each one that is changed.

    Args:
        draft: The job in the making.
        options: The training script's options.
        code: The source of a user's script, if it is here.
        is_built_in: Whether a built-in trainer will get them, which defines no option of its own.
    """
    values = {name: at.value for name, at in options.items()}
    result = Settings(options)
    for name, at in options.items():
        retired = RETIRED.get(name) if is_built_in else retired_for_script(name, code)
        if retired is None:
            continue
        del result[name]
        if name == "logging_dir" and at.text:
            draft.set("env.TENSORBOARD_LOGGING_DIR", at.text, at)
            draft.note("logging_dir is now the variable TENSORBOARD_LOGGING_DIR.", "", at)
        elif retired.successor is None:
            draft.skip(at, "the installed libraries no longer have it", retired.fix)
        elif (value := present_value(name, values)) is None:
            draft.note(f"{name} is left out: it had no effect, and the installed libraries no longer have it.", "", at)
        else:
            dashes = "--" if at.name.startswith("--") else ""
            result[retired.successor] = replace(at, name=dashes + retired.successor, value=value)
            draft.note(f"{name} is now {retired.successor}, and was converted.", "", at)
    return result
