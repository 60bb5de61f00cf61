"""A rank's use of the hub: what the job needs is fetched once for each storage, and the rank then goes offline.

Otherwise each rank would make several requests even for a cached model, and a large job would meet the hub's rate
limit. This runs before the training libraries are imported, so it reads the few flags that it needs by itself.
"""

import argparse
import contextlib
import json
import logging
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mnlaunch import hub
from mnlaunch.compat.hub import cache_only, go_offline, is_offline
from mnlaunch.compat.transformers import hub_kernels
from mnlaunch.findings import Failure
from mnlaunch.job.mixture import sources_of
from mnlaunch.job.option_types import as_bool

logger = logging.getLogger("mnlaunch")

Options = dict[str, Any]

_OPTION_NAMES = (
    "model_name_or_path",
    "model_revision",
    "model_init_kwargs",
    "trust_remote_code",
    "attn_implementation",
    "chat_template_path",
    "dataset_name",
    "datasets",
    "dataset_streaming",
    "push_to_hub",
    "trackio_space_id",
)


def before_imports(flags: list[str], *, built_in: bool) -> None:
    """Fetches the model, and goes offline unless the rank still needs the hub and the hub answers.

    Args:
        flags: The trainer's command line.
        built_in: False for a user's script, which may want anything from the hub.
    """
    make_kernels_opt_in()
    options = _read_options(flags)
    try:
        _fetch_models(options)
    except Failure:
        if built_in:  # a script may take names that are not the hub's
            raise
    if _user_has_decided():
        return

    has_hub_data = _has_hub_data(options)
    needs_more = not built_in or has_hub_data or _asks_for_kernels(options) or _needs_hub_while_training(options)
    if not needs_more:
        go_offline()
        return
    reads_from_hub = has_hub_data or hub.HubModel.of(options)
    if reads_from_hub and not as_bool(options["push_to_hub"]) and not hub.answers():
        go_offline()  # the cache may have all that it needs


def after_data(flags: list[str]) -> None:
    """Fetches any kernels that the job asks for, and goes offline.

    The built-in trainer calls it once it has its device and has read its data set, from the hub if need be.
    """
    options = _read_options(flags)
    if options["model_name_or_path"] and _asks_for_kernels(options):
        _fetch_kernels(options)
    if not _user_has_decided() and not _needs_hub_while_training(options):
        go_offline()


def make_kernels_opt_in() -> None:
    """From now on, a model gets hub kernels only if it is loaded with a request for them."""
    hub_kernels.make_opt_in()


def _read_options(flags: list[str]) -> Options:
    """An option that is not given is None. One that holds JSON is decoded."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _OPTION_NAMES:
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        parser.add_argument(*spellings, dest=name, nargs="?", const="true")
    known, _ = parser.parse_known_args(flags)
    options = vars(known)
    for name in ("model_init_kwargs", "datasets"):
        with contextlib.suppress(ValueError, TypeError):  # the trainer's parser will say what is wrong
            options[name] = json.loads(options[name])
    return options


def _user_has_decided() -> bool:
    return "HF_HUB_OFFLINE" in os.environ


def _fetch_models(options: Options) -> None:
    """Fetches the model, or a local adapter's base, and any model that lends its chat template."""
    model = hub.HubModel.of(options)
    folder = options["model_name_or_path"]
    if not model and folder:
        model = hub.HubModel(folder).base_of(Path(folder))
    if model:
        model.fetch(logger.info)

    template = options["chat_template_path"]
    if hub.is_hub_name(template) and not template.endswith((".jinja", ".j2")):
        hub.HubModel(template).fetch(logger.info, weights=False)


def _has_hub_data(options: Options) -> bool:
    try:
        return not all(source.is_local for source in sources_of(options))
    except Failure:  # a script's own options, or a mistake that the parser will name
        return True


def _needs_hub_while_training(options: Options) -> bool:
    streams = as_bool(options["dataset_streaming"]) and _has_hub_data(options)
    uploads = as_bool(options["push_to_hub"]) or options["trackio_space_id"]
    return bool(streams or uploads or _has_code_in_other_repositories(options))


def _has_code_in_other_repositories(options: Options) -> bool:
    """A config's `auto_map` can name classes in other repositories, as `owner/name--module.Class`."""
    model = hub.HubModel.of(options)
    folder = model.cached() if model else options["model_name_or_path"]
    if not folder:
        return False
    try:
        config = json.loads(Path(folder, "config.json").read_bytes())
        return "--" in str(config.get("auto_map"))
    except (OSError, ValueError, AttributeError):  # loading the model will say what is wrong
        return False


def _asks_for_kernels(options: Options) -> bool:
    return _asks_for_layer_kernels(options) or _asks_for_attention_kernel(options)


def _asks_for_layer_kernels(options: Options) -> bool:
    if hub_kernels.switched() is False:
        return False
    use_kernels = hub.loading_options(options).get("use_kernels")
    if use_kernels is None:
        return bool(hub_kernels.switched())
    return bool(as_bool(str(use_kernels)))


def _asks_for_attention_kernel(options: Options) -> bool:
    """By a repository's name, or by asking for flash attention where no package for it is installed."""
    attention = str(hub.loading_options(options).get("attn_implementation") or options["attn_implementation"])
    package = "flash_attn_interface" if attention.endswith("_3") else "flash_attn"
    return "/" in attention or ("flash" in attention and not find_spec(package))


def _fetch_kernels(options: Options) -> None:
    """Of the ranks that share a cache, one downloads. A warm cache needs no request."""
    if _kernels_are_cached(options):
        return
    if is_offline() or not hub.answers():
        raise hub_kernels.unavailable("the hub does not answer, or HF_HUB_OFFLINE is set")
    try:
        with hub.download_lock("kernels", os.environ.get("KERNELS_CACHE")):
            if not _kernels_are_cached(options):
                logger.info("Fetching the job's kernels from the hub.")
                _load_kernels(options, must_exist=False)
    except Failure:
        raise
    except Exception as problem:  # `kernels` raises its HTTP library's errors as well as its own
        first_line = str(problem).strip().partition("\n")[0]
        without_signatures = re.sub(r"\?\S+", "", first_line)
        raise hub_kernels.unavailable(without_signatures.rstrip(".:") or type(problem).__name__) from None


def _kernels_are_cached(options: Options) -> bool:
    try:
        with cache_only():
            _load_kernels(options, must_exist=True)
    except Failure:
        raise
    except Exception:  # a miss is one of several errors, by how much of the kernel is there
        return False
    return True


def _load_kernels(options: Options, *, must_exist: bool) -> None:
    """Builds the model without weights, since only its layers can say which kernels it needs."""
    import torch

    from mnlaunch.training.model.loading import read_config, skeleton_of

    loading = {
        "revision": options["model_revision"],
        "trust_remote_code": as_bool(options["trust_remote_code"]),
        "attn_implementation": options["attn_implementation"],
        **hub.loading_options(options),
    }
    config = read_config(os.path.expanduser(options["model_name_or_path"]), loading)
    skeleton = skeleton_of(config, loading)  # which loads an attention kernel
    if _asks_for_layer_kernels(options):
        device_type = "cuda" if torch.cuda.is_available() else "cpu"
        hub_kernels.load_layers(skeleton, device_type, must_exist=must_exist)
