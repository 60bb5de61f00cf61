"""Makes each of a script's trainings short, repeatable and sensitive to faults, and records what it logs."""

import os
import zlib
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from mnlaunch.compat import interception
from mnlaunch.compat.interception import bound_arguments, changing_argument
from mnlaunch.findings import Failure
from mnlaunch.verify.parity import CHECKPOINTING_OPTIONS, PROBE, STEPS
from mnlaunch.verify.script.models import check_size
from mnlaunch.verify.script.outputs import Outputs
from mnlaunch.verify.script.plan import Logged, Plan, Record, callers, is_users, unsupported
from mnlaunch.verify.script.rows import TRAIN_ROWS, first_rows

# Each is set where the script's arguments have it.
_FIXED: dict[str, Any] = {
    # Nothing leaves the run.
    "report_to": [],
    "push_to_hub": False,
    "log_completions_hub_repo": None,
    "resume_from_checkpoint": None,
    # fp32.
    "bf16": False,
    "fp16": False,
    "bf16_full_eval": False,
    "fp16_full_eval": False,
    "tf32": None,
    # A few steps that move the weights, each logged, without noise.
    "learning_rate": PROBE["learning_rate"],
    "adam_epsilon": PROBE["adam_epsilon"],
    "warmup_steps": 0,
    "logging_strategy": "steps",
    "logging_steps": 1,
    "eval_delay": 0,
    "neftune_noise_alpha": None,
    "disable_tqdm": True,
    "mask_truncated_completions": False,  # a model with random weights ends none
}
_NEED_A_GPU = ("use_vllm", "use_liger_kernel", "torch_compile")
_AT_MOST = {"num_generations": 4, "max_completion_length": 16, "generation_max_length": 16, "ref_model_sync_steps": 2}
_METHODS_OF_A_BATCH = ("training_step", "prediction_step", "compute_loss")
_INTERVAL = 2  # between evaluations, and between checkpoints
_PACKED_LENGTH = 128  # so that a few rows fill the steps


class Trainers:
    """Adapts each set of TrainingArguments and each Trainer that the script makes."""

    def __init__(self, plan: Plan, outputs: Outputs, record: Record) -> None:
        self._plan = plan
        self._outputs = outputs
        self._record = record
        self._is_training = False

    def install(self) -> None:
        interception.MAKE_ARGUMENTS.wrap(self._make_arguments)
        interception.MAKE_TRAINER.wrap(self._make_trainer)
        interception.MAKE_OPTIMIZER.wrap(_make_optimizer)
        if self._plan.is_reference:  # which goes first; a rank tries its kernels out before it trains
            interception.BACKWARD.wrap(self._backward)
        interception.DROPOUT.wrap(lambda _stock, _owner, args, kwargs: args[0] if args else kwargs["input"])
        for target in interception.MAKE_REWARDED_TRAINER:
            target.wrap(_add_varying_reward)

    def _make_arguments(self, stock: Callable[[], None], args: TrainingArguments, *_: Any) -> None:
        if _has(args, "steps_per_generation"):
            self._scale_generation_batch(args)
        self._adapt(args)
        stock()

    def _scale_generation_batch(self, args: Any) -> None:
        """Keeps whether GRPO or RLOO generates for one optimizer step at a time, or for more."""
        is_for_more = (args.steps_per_generation or 0) > args.gradient_accumulation_steps
        is_for_more |= (args.generation_batch_size or 0) > self._plan.real_global_batch
        args.steps_per_generation = None
        args.generation_batch_size = 2 * self._plan.global_batch if is_for_more else None

        if args.num_generations == 3:  # it must divide the step
            args.num_generations = 2
        args.num_generations_eval = None
        args.per_device_eval_batch_size = _AT_MOST["num_generations"]

    def _adapt(self, args: Any) -> None:
        """It runs again when a Trainer gets the arguments, since a script may have changed them meanwhile."""
        self._set_batch(args)
        args.output_dir = self._outputs.for_writing(args.output_dir or "trainer_output")
        for name, value in _FIXED.items():
            if _has(args, name):
                setattr(args, name, value)
        for name in _NEED_A_GPU:
            if getattr(args, name, False):
                setattr(args, name, False)
                self._record.switched_off.add(name)
        for name, most in _AT_MOST.items():
            if getattr(args, name, None):
                setattr(args, name, min(getattr(args, name), most))
        if not 0 < args.max_steps < STEPS:
            args.max_steps = STEPS

        if args.eval_strategy != "no":
            args.eval_strategy = "steps"
            args.eval_steps = _INTERVAL
        if args.save_strategy not in ("no", "best"):
            args.save_strategy = "steps"
            args.save_steps = _INTERVAL
        if getattr(args, "packing", False):
            args.max_length = min(args.max_length or _PACKED_LENGTH, _PACKED_LENGTH)
        if self._plan.is_reference:
            args.use_cpu = True
            args.deepspeed = None
            args.fsdp = None
            for name in CHECKPOINTING_OPTIONS:
                if _has(args, name):
                    setattr(args, name, None)

    def _set_batch(self, args: TrainingArguments) -> None:
        stated = (args.per_device_train_batch_size, args.gradient_accumulation_steps)
        ours = (self._plan.micro_batch, self._plan.accumulation)
        is_from_adapted_arguments = stated == ours and bool(self._record.stated_batches)
        if not is_from_adapted_arguments:
            self._record.stated_batches.append(stated)
        args.per_device_train_batch_size, args.gradient_accumulation_steps = ours

    def _make_trainer(
        self, stock: Callable[..., None], trainer: Trainer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        given = bound_arguments(stock, args, kwargs).arguments
        check_size(given.get("model"))
        if given.get("args"):
            self._adapt(given["args"])
        stock(*args, **kwargs)

        trainer.eval_dataset = first_rows(trainer.eval_dataset, TRAIN_ROWS)
        self._record.trainers += 1
        self._record.write(self._plan)
        trainer.add_callback(_Recorder(self._plan, self._record))

        # On the object, these come before the methods of any subclass.
        train = trainer.train
        save_model = trainer.save_model
        moving_folder = changing_argument(0, "output_dir", self._outputs.for_writing)
        trainer.train = lambda *args, **kwargs: self._train(train, trainer, args, kwargs)
        trainer.save_model = lambda *args, **kwargs: moving_folder(save_model, trainer, args, kwargs)

    def _train(self, stock: Callable[..., Any], trainer: Trainer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trainer.args.output_dir = self._outputs.for_writing(trainer.args.output_dir)

        def own_checkpoint(requested: Any) -> Any:
            """The real job's checkpoints do not fit the shrunken model."""
            if requested is True:
                folder = trainer.args.output_dir
                return True if os.path.isdir(folder) and get_last_checkpoint(folder) else None
            if requested and not self._outputs.is_own(Path(requested).resolve()):
                return None
            return requested

        self._is_training = True
        try:
            return changing_argument(0, "resume_from_checkpoint", own_checkpoint)(stock, trainer, args, kwargs)
        finally:
            self._is_training = False

    def _backward(self, stock: Callable[..., Any], _owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_training:
            message = "The script trains outside a Trainer, where verify can neither limit the steps nor read the loss."
            raise Failure(unsupported(message, "pass --built-in to verify the layout without the script."))
        return stock(*args, **kwargs)


def _has(args: TrainingArguments, name: str) -> bool:
    return name in args.__dataclass_fields__


class _Recorder(TrainerCallback):
    def __init__(self, plan: Plan, record: Record) -> None:
        self._plan = plan
        self._record = record
        self._trainer = record.trainers
        self._incomplete: set[str] = set()

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if any(frame.f_code.co_name in _METHODS_OF_A_BATCH for frame in callers()):
            # It is about one micro-batch, and the two runs have different ones. TRL also empties its metrics into it.
            self._incomplete |= {name for name in logs if name.startswith("eval_") and name != "eval_loss"}
            return
        complete = {name: value for name, value in logs.items() if name not in self._incomplete}
        numbers = {name: float(value) for name, value in complete.items() if isinstance(value, Real)}
        self._record.logs.append(Logged(trainer=self._trainer, step=state.global_step, values=numbers))
        self._record.write(self._plan)

    def on_predict(self, args: Any, state: TrainerState, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        self.on_log(args, state, control, metrics)


def _make_optimizer(
    stock: Callable[..., None], optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Gives an optimizer that the script makes the trial's learning rate and epsilon. Its groups' ratios stay."""
    stock(*args, **kwargs)
    maker = next(frame for frame in callers() if frame.f_locals.get("self") is not optimizer)
    if not is_users(maker.f_code.co_filename):
        return
    highest = max(group.get("lr") or 0 for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        if 0 < highest < PROBE["learning_rate"]:
            group["lr"] *= PROBE["learning_rate"] / highest
        if isinstance(group.get("eps"), float):
            group["eps"] = max(group["eps"], PROBE["adam_epsilon"])


def added_by_verify(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs between completions. A real one may give every answer of a random model the same."""
    return [zlib.crc32(repr(list(ids)).encode()) / 2**32 for ids in completion_ids]


def _add_varying_reward(
    stock: Callable[..., None], _trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    call = bound_arguments(stock, args, kwargs)
    given = call.arguments
    given["reward_funcs"] = [*_as_list(given.get("reward_funcs")), added_by_verify]
    if given.get("reward_processing_classes") is not None:
        given["reward_processing_classes"] = [*_as_list(given["reward_processing_classes"]), None]
    config = given.get("args")
    if config and config.reward_weights and len(config.reward_weights) < len(given["reward_funcs"]):
        config.reward_weights = [*config.reward_weights, 1.0]
    stock(*call.args, **call.kwargs)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
