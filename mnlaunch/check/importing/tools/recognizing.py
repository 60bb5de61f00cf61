"""Tells whether a launch or a file of options is another tool's job, and imports it if so."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mnlaunch.check.importing.draft import Draft
from mnlaunch.check.importing.retired import with_present_names
from mnlaunch.check.importing.tools import axolotl, llama_factory
from mnlaunch.check.importing.tools.config import ToolConfig, refuse
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.shell_values import UNKNOWN
from mnlaunch.check.sources import Setting, SourceFile

# Keys that LLaMA-Factory's jobs have and TRL's lack.
_LLAMA_FACTORY_KEYS = ("finetuning_type", "stage", "cutoff_len", "template", "dataset", "dataset_dir", "lora_rank")
_LLAMA_FACTORY_SCRIPTS = re.compile(r"(^|/)(src/train|train_bash|llamafactory/launcher)\.py$")


def tool_of(setup: LaunchSetup) -> str | None:
    """The name of the tool whose job the setup is, or None. A user's own script may have keys of the same names."""
    options = setup.options
    entry = setup.entry
    if entry.startswith("axolotl.") or entry.endswith("axolotl/cli/train.py"):
        return axolotl.NAME
    if entry.startswith("llamafactory.") or re.search(r"^from llamafactory\b.*\brun_exp", setup.entry_text or "", re.M):
        return llama_factory.NAME
    names_no_script = entry in ("", UNKNOWN) and bool(setup.recipe)
    if names_no_script and options["base_model"]:
        return axolotl.NAME
    is_like_llama_factory = any(options[key] for key in (*_LLAMA_FACTORY_KEYS, "dist_config"))
    if is_like_llama_factory and (names_no_script or (_LLAMA_FACTORY_SCRIPTS.search(entry) and options["stage"])):
        return llama_factory.NAME
    return None


def carry_tool(draft: Draft, setup: LaunchSetup, tool: str, dataset_info: SourceFile | None) -> None:
    """Fill in all of the draft but its cluster and what a shell script gives.

    Raises:
        UsageError: The tool's job is missing, has a value of the wrong type, or trains in a way that no job does.
    """
    recipe = setup.recipe
    at = setup.launch.at if setup.launch else Setting()
    if recipe:
        at = Setting(recipe.file, None, recipe.file)
    options = setup.options
    carry: Callable[[ToolConfig, LaunchSetup], None] = axolotl.carry_axolotl
    model_key = "base_model"
    if tool == llama_factory.NAME:
        if options["model"] and not options["model_name_or_path"]:
            message = "This job is for LLaMA-Factory's v1 trainer, whose keys mnlaunch does not read."
            refuse(options["model"], message, "give a job with model_name_or_path, or start from `mnlaunch init`.")
        options = with_present_names(draft, options, None, is_built_in=True)
        carry = partial(llama_factory.carry_llama_factory, dataset_info=dataset_info)
        model_key = "model_name_or_path"
    if not recipe and not options[model_key]:
        refuse(at, f"This starts {tool}, whose job file is not here.", "give that file too.")
    carry(ToolConfig(tool, draft, options, at, recipe), setup)


def inline_deepspeed(setup: LaunchSetup) -> LaunchSetup:
    """The setup with the DeepSpeed config that the tool's job holds as a mapping, if it does."""
    recipe = setup.recipe
    if not recipe or not recipe.section("deepspeed") or setup.deepspeed:
        return setup
    lines = {path[1:]: line for path, line in recipe.document.lines.items() if path[:1] == ("deepspeed",)}
    document = replace(recipe.document, data=recipe.section("deepspeed"), lines=lines, spellings={})
    return replace(setup, deepspeed=SourceFile(recipe.file, "deepspeed", recipe.text, document))
