"""What every subclass of a TRL trainer does before TRL's `__init__`: check the model, and prepare the rows."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled
from trl.trainer.utils import create_model_from_path

from mnlaunch.artifacts import row_rules
from mnlaunch.compat.torch import attention
from mnlaunch.compat.trl import loading as trl_loading
from mnlaunch.data.context import context_of
from mnlaunch.data.fitting import SHORTEST_PACK
from mnlaunch.data.model import adapters_processor, load_processor
from mnlaunch.data.splits import Rows, report_findings
from mnlaunch.data.training_data import TrainingData
from mnlaunch.families.adapter import MERGE_FIRST, SavedAdapter
from mnlaunch.families.config import ModelConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.methods import MethodSpec
from mnlaunch.training.context import RankContext
from mnlaunch.training.model import freezing
from mnlaunch.training.model.adapter import with_saved_adapter
from mnlaunch.training.model.loading import check_model, hub_options, load_mapped, read_config, skeleton_of
from mnlaunch.training.process import this_rank
from mnlaunch.training.trainers.model_changes import ModelChanges
from mnlaunch.validation.images import IMAGE_OPTIONS
from mnlaunch.validation.packing import packing_option, packing_refusal

_OWN_DATA_OPTIONS = (
    "dataset_accept",
    "dataset_overlong",
    "dataset_skip_invalid",
    "dataset_streaming",
    "freeze",
    "special_tokens",
    row_rules.OPTION,
    *IMAGE_OPTIONS,
)
_AUTOMATIC_PADDING = 128  # what TRL makes of pad_to_multiple_of="auto" on a GPU whose attention is cuDNN's


def data_options(args: TrainingArguments, method: MethodSpec) -> dict[str, Any]:
    """The options from which `mnlaunch.data` prepares and checks a trainer's rows."""
    own = {name: value for name, value in this_rank.input_options.items() if name in _OWN_DATA_OPTIONS}
    return {**vars(args), "method": method.name, **own}


class TRLInputs:
    """The model and the rows of a TRL trainer that is given its model by name.

    Args:
        method: The trainer's.
        args: Of the method's config class.
        context: The trainer's.
        arguments: The keyword arguments for TRL's `__init__`. `loading` completes them in place. One of mnlaunch's own
            is taken out: `saved_adapter`, which is put on the model that is loaded.

    Attributes:
        data: The rows that mnlaunch has prepared. None if they are left to TRL.
    """

    def __init__(
        self, method: MethodSpec, args: TrainingArguments, context: RankContext, arguments: dict[str, Any]
    ) -> None:
        self.data: TrainingData | None = None
        self._changes = ModelChanges()
        self._method = method
        self._args = args
        self._context = context
        self._arguments = arguments
        self._adapter: SavedAdapter | None = arguments.pop("saved_adapter", None)
        # What TRL gives `from_pretrained`.
        self._options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
        if arguments.get("quantization_config"):
            self._options["quantization_config"] = arguments["quantization_config"]

    @contextmanager
    def loading(self, model: str | nn.Module, prepares_data: bool) -> Iterator[None]:
        """The block in which to call TRL's `__init__`. All that can be refused without weights is refused before it.

        Args:
            model: A model that a script has loaded itself is left as it is.
            prepares_data: Whether mnlaunch checks and tokenizes the rows, in place of TRL.
        """
        if not torch.accelerator.is_available():
            self._args.activation_offloading = False  # they are in host memory already, and TRL would crash
        if not isinstance(model, str):
            self._pad_within_positions(model.config)
            self._check_packing(model.config)
            yield
            return

        config = read_config(model, self._options)
        self._pad_within_positions(config)
        skeleton = check_model(config, self._options, self._context)
        self._check_packing(config)
        if self._adapter and self._arguments.get("processing_class") is None:
            self._arguments["processing_class"] = adapters_processor(self._adapter, model, hub_options(self._options))
        if prepares_data:
            self._plan_changes(model, config)
            self._prepare_rows(model)
        # TRL would forget a subfolder or a cache_dir, and ask for an image processor's libraries for text too.
        has_location = hub_options(self._options).keys() - {"trust_remote_code"}
        if self._arguments.get("processing_class") is None and (has_location or "vision_config" in config.sub_configs):
            self._arguments["processing_class"] = load_processor(model, config, hub_options(self._options))

        # DoRA's magnitudes are computed from the weights as they are loaded, so those cannot wait to be cast.
        uses_dora = getattr(self._arguments.get("peft_config"), "use_dora", False)
        if uses_dora or (self._adapter and self._adapter.options.get("use_dora")):
            skeleton = None
        with ExitStack() as patches:
            if self.data:
                patches.enter_context(trl_loading.labels_already_made(self._args))
            if self._changes.frozen:
                patches.enter_context(freezing.explaining_no_targets())
            if self._changes.takes_template:
                patches.enter_context(trl_loading.template_already_applied(self._args))
            if skeleton is not None or self._adapter or self._changes.changes_weights:
                load = partial(self._load, skeleton=skeleton)
                patches.enter_context(trl_loading.loading_with(self._method.stock_trainer, load))
            yield

    def _plan_changes(self, model: str, config: PreTrainedConfig) -> None:
        options = data_options(self._args, self._method)
        self._changes = ModelChanges.of(model, config, options, hub_options(self._options), self._arguments)
        if self._changes.processor is not None:
            self._arguments["processing_class"] = self._changes.processor
        if self._adapter and self._changes.new_ids:
            message = f"special_tokens has new tokens, and the adapter in {self._adapter.folder} has no room for them."
            raise Failure(Finding("contradiction", message, f"remove them, or {MERGE_FIRST}"))

    def finish(self, model: nn.Module) -> None:
        """Takes the model as TRL has left it, with any adapter."""
        if is_peft_model(model):
            self._changes.apply_to_adapter(model, is_switched_off=self._method.row_form == "pair")

    def _load(self, name: str, skeleton: PreTrainedModel | None) -> nn.Module:
        """Loads a model in TRL's place: mapped if there is a `skeleton`, and with the saved adapter if there is one."""
        if skeleton is None:
            model = create_model_from_path(name, **self._options | {"device_map": None})
        else:
            model = load_mapped(name, self._options, skeleton)
        self._changes.apply(model, self._arguments.get("peft_config"))
        if self._adapter is None:
            return model
        is_partitioned = is_deepspeed_zero3_enabled() and skeleton is None and not getattr(model, "is_quantized", False)
        return with_saved_adapter(model, self._adapter, keeps_dtype=is_partitioned)

    def _check_packing(self, config: PreTrainedConfig) -> None:
        """Refuses packed rows that the model would not keep apart. In a script, a doubt is only a warning."""
        options = data_options(self._args, self._method)
        if config.is_encoder_decoder or not packing_option(options):
            return
        options["attn_implementation"] = self._options.get("attn_implementation") or attention.implementation(config)
        refusal = packing_refusal(options, ModelConfig(config.to_dict()), on_cpu=self._args.device.type == "cpu")
        if refusal is None:
            return
        if refusal.code == "packing-unchecked" and not this_rank.input_options:
            refusal = replace(refusal, severity="warning")
        report_findings([refusal], self._context.mesh.rank)

    def _pad_within_positions(self, config: PreTrainedConfig) -> None:
        """TRL's automatic padding would take a long row past the end of a table of positions."""
        if getattr(self._args, "pad_to_multiple_of", None) != "auto":
            return
        context = context_of(config)
        if context and context.is_table and context.length % _AUTOMATIC_PADDING:
            self._args.pad_to_multiple_of = math.gcd(context.length, _AUTOMATIC_PADDING)

    def _prepare_rows(self, model: str) -> None:
        options = data_options(self._args, self._method) | {"cp": self._context.mesh.cp.size}
        rank = self._context.mesh.rank
        self.data = TrainingData.of(model, options, hub_options(self._options), self._arguments, rank)
        if self.data:
            self._arguments["train_dataset"] = self.data.training_rows
        elif any(options.get(name) is not None for name in IMAGE_OPTIONS):
            message = f"One of {', '.join(IMAGE_OPTIONS)} is set, and TRL prepares these rows, and knows none of them."
            raise Failure(Finding("contradiction", message, "remove it, or let mnlaunch prepare the rows."))
        elif options.get("dataset_overlong") in ("drop", "error"):
            message = f"dataset_overlong is {options['dataset_overlong']}, and TRL prepares these rows, and cuts them."
            raise Failure(Finding("contradiction", message, "remove it, or give the rows as text or as messages."))
        elif (options.get("packing") or options.get("eval_packing")) and not row_rules.are_first(options):
            # TRL packs these rows, which a formatting function makes plain text. It needs a length, and would cut.
            self._args.max_length = self._args.max_length or SHORTEST_PACK
            if self._args.packing_strategy == "bfd" and not options.get("dataset_overlong"):
                self._args.packing_strategy = "bfd_split"

    def prepared(self, rows: Rows) -> Rows | None:
        """The tokenized form of rows that TRL is about to prepare. None if they are left to TRL."""
        return self.data.prepared(rows) if self.data else None

    def load_saved(self, folder: str, dtype: torch.dtype) -> nn.Module:
        """Loads a second model from a checkpoint's folder, as the first was loaded."""
        options = {key: value for key, value in self._options.items() if key not in ("revision", "subfolder")}
        options.setdefault("dtype", dtype)
        if self._context.engine.places_weights:
            return load_mapped(folder, options, skeleton_of(read_config(folder, options), options))
        return create_model_from_path(folder, **options | {"device_map": None})
