"""What `special_tokens`, a cloned chat template and `freeze` change in a model, between its loading and its adapter."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, ProcessorMixin

from mnlaunch.artifacts import row_rules
from mnlaunch.data.model import add_special_tokens, is_template_file, load_processor, take_template
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.model import freezing, new_tokens


@dataclass(frozen=True)
class ModelChanges:
    """The changes that one trainer's options ask for.

    Attributes:
        processor: The tokenizer or processor with the new tokens. None if it is left to TRL.
        new_ids: Of the tokens that it has gained.
        takes_template: Whether it has the template of `chat_template_path` already, so that TRL must not apply it.
        frozen: The patterns of `freeze`.
    """

    processor: Any = None
    new_ids: tuple[int, ...] = ()
    takes_template: bool = False
    frozen: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        name: str,
        config: PreTrainedConfig,
        options: Mapping[str, Any],
        hub_options: Mapping[str, object],
        arguments: Mapping[str, Any],
    ) -> "ModelChanges":
        """For the model `name`. `arguments` are those of TRL's `__init__`, and are not changed."""
        frozen = tuple(options.get("freeze") or ())
        template = options.get("chat_template_path")
        # With an adapter, TRL would wrap the embedding in a layer that only DeepSpeed without TP can shard, and that
        # a tied head cannot be exported from. A run of the first release goes on in that form.
        takes_template = bool(template and arguments.get("peft_config") and not is_template_file(template))
        takes_template = takes_template and not row_rules.are_first(options)
        if not options.get("special_tokens") and not takes_template:
            return cls(frozen=frozen)

        given = arguments.get("processing_class")
        processor = load_processor(name, config, hub_options) if given is None else copy.deepcopy(given)
        tokenizer = processor.tokenizer if isinstance(processor, ProcessorMixin) else processor
        known = set(tokenizer.get_vocab().values())
        add_special_tokens(tokenizer, options)
        if takes_template:
            take_template(tokenizer, options["chat_template_path"])
            processor.chat_template = tokenizer.chat_template
        return cls(processor, tuple(sorted(set(tokenizer.get_vocab().values()) - known)), takes_template, frozen)

    @property
    def changes_weights(self) -> bool:
        return bool(self.new_ids or self.frozen)

    def apply(self, model: PreTrainedModel, peft_config: Any) -> None:
        """Changes a model that has just been loaded, and the config of the adapter that it is about to get."""
        if self.new_ids:
            new_tokens.add_embeddings(model, self.new_ids)
        self.choose_trained(model, peft_config)

    def choose_trained(self, model: PreTrainedModel, peft_config: Any) -> None:
        """The part of `apply` that needs no weights. It raises Failure for options that contradict the model."""
        if self.new_ids and peft_config is not None:
            new_tokens.train_with_adapter(model, peft_config)
        if self.frozen:
            self._check_new_tokens_are_trained(model)
            freezing.freeze(model, self.frozen, peft_config)

    def apply_to_adapter(self, model: Any, is_switched_off: bool) -> None:
        """Finishes the changes, once the model has its adapter. See `freezing.freeze_adapter` for the flag."""
        if self.frozen:
            freezing.freeze_adapter(model, self.frozen, is_switched_off)
        if self.new_ids:  # the adapter has its own embeddings, and PEFT would add the resized ones beside them
            model.save_pretrained = partial(model.save_pretrained, save_embedding_layers=False)

    def _check_new_tokens_are_trained(self, model: PreTrainedModel) -> None:
        frozen = freezing.frozen_parameters(model, self.frozen)
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        if self.new_ids and any(layer.weight in frozen for layer in layers):
            message = "freeze covers the embedding or the head, so the new tokens would never be learnt."
            fix = "take them out of freeze, as with '!*embed*' and '!lm_head'."
            raise Failure(Finding("contradiction", message, fix))
