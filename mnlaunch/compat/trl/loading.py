"""Patches around the `__init__` of TRL's trainers, which has no argument for a loader or for rows with ready labels."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from mnlaunch.compat.targets import Target

Target("trl.trainer.sft_trainer:SFTTrainer.__init__", uses="create_model_from_path")
Target("trl.trainer.dpo_trainer:DPOTrainer.__init__", uses="create_model_from_path")


@contextmanager
def loading_with(trainer: str, load: Callable[[str], nn.Module]) -> Iterator[None]:
    """Inside, TRL's `trainer` ("trl:SFTTrainer") calls `load(name)` for each model that it is given by name.

    Loading the model beforehand would not do. TRL seeds, loads, and then draws the adapter's first values, and loading
    some families draws numbers too. Adding the adapter beforehand would make DPO copy it as a second one.
    """
    module = pkgutil.resolve_name(pkgutil.resolve_name(trainer).__module__)
    stock = module.create_model_from_path
    module.create_model_from_path = lambda name, **_options: load(name)
    try:
        yield
    finally:
        module.create_model_from_path = stock


@contextmanager
def labels_already_made(args: Any) -> Iterator[None]:
    """TRL refuses `assistant_only_loss` for rows that are not chats, even where their labels hold that mask already."""
    wanted = getattr(args, "assistant_only_loss", False)
    if not wanted:
        yield
        return
    args.assistant_only_loss = False
    try:
        yield
    finally:
        args.assistant_only_loss = wanted


@contextmanager
def template_already_applied(args: Any) -> Iterator[None]:
    """Inside, TRL does not see `chat_template_path`, and so leaves the tokenizer and the embeddings as they are."""
    path = args.chat_template_path
    args.chat_template_path = None
    try:
        yield
    finally:
        args.chat_template_path = path
