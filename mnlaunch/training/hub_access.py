"""A rank's use of the hub: the model is fetched once for each storage, and the rank then stays off the network."""

import argparse
import contextlib
import json
import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

from mnlaunch import hub
from mnlaunch.compat.hub import go_offline
from mnlaunch.compat.transformers import hub_kernels
from mnlaunch.findings import Failure
from mnlaunch.job.mixture import sources_of
from mnlaunch.job.train import as_bool

logger = logging.getLogger("mnlaunch")

_OPTIONS: tuple[str, ...] = (
    "model_name_or_path",
    "model_revision",
    "model_init_kwargs",
    "chat_template_path",
    "dataset_name",
)
_OPTIONS += ("datasets", "dataset_streaming", "push_to_hub", "attn_implementation", "trackio_space_id")


def before_imports(flags: list[str], *, built_in: bool) -> None:
    """A user's script may want anything from the hub, so it goes offline only where the hub does not answer."""
    make_kernels_opt_in()
    options = _options(flags)
    model = hub.HubModel.of(options)
    # A script may take names that are no hub's.
    with contextlib.nullcontext() if built_in else contextlib.suppress(Failure):
        if model:
            model.fetch(logger.info)
        elif (folder := options["model_name_or_path"]) and (base := hub.HubModel(folder).base_of(Path(folder))):
            base.fetch(logger.info)
        if hub.is_hub_name(template := options["chat_template_path"]) and not template.endswith((".jinja", ".j2")):
            hub.HubModel(template).fetch(logger.info, weights=False)
    if "HF_HUB_OFFLINE" in os.environ:  # the user has decided
        return
    hub_data = _has_hub_data(options)
    has_all_it_needs = built_in and not hub_data and not _trains_online(options)
    may_do_with_the_cache = (model or hub_data) and not as_bool(options["push_to_hub"])
    if has_all_it_needs or (may_do_with_the_cache and not hub.answers()):
        go_offline()


def make_kernels_opt_in() -> None:
    """From now on, a model gets hub kernels only if it is loaded with a request for them."""
    register_post_import_hook(lambda _: hub_kernels.make_opt_in(), "transformers.modeling_utils")


def after_data(flags: list[str]) -> None:
    """The built-in trainer has read its data set, from the hub if need be."""
    if "HF_HUB_OFFLINE" not in os.environ and not _trains_online(_options(flags)):
        go_offline()


def _options(flags: list[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _OPTIONS:
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name, nargs="?", const="true")
    options = vars(parser.parse_known_args(flags)[0])
    for name in ("model_init_kwargs", "datasets"):
        with contextlib.suppress(ValueError, TypeError):
            options[name] = json.loads(options[name])
    return options


def _has_hub_data(options: dict[str, Any]) -> bool:
    try:
        return not all(source.is_local for source in sources_of(options))
    except Failure:  # a script's own options, or a mistake that the parser will name
        return True


def _trains_online(options: dict[str, Any]) -> bool:
    streams = as_bool(options["dataset_streaming"]) and _has_hub_data(options)
    loading = {**options, **(options["model_init_kwargs"] if isinstance(options["model_init_kwargs"], dict) else {})}
    attention = str(loading["attn_implementation"])
    # Without flash-attn installed, transformers takes its kernels from the hub.
    needs_kernels = (
        loading.get("use_kernels") or "/" in attention or ("flash" in attention and not find_spec("flash_attn"))
    )
    uploads = as_bool(options["push_to_hub"]) or options["trackio_space_id"]
    return bool(streams or needs_kernels or uploads or _has_foreign_code(options))


def _has_foreign_code(options: dict[str, Any]) -> bool:
    """A config's `auto_map` can name classes in other repositories, as `owner/name--module.Class`."""
    model = hub.HubModel.of(options)
    folder = model.cached() if model else options["model_name_or_path"]
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError), open(f"{folder}/config.json") as file:
        return "--" in str(json.load(file).get("auto_map"))
    return False
