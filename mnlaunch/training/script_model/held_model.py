"""`HeldModel`: a script's model, from the moment that a Trainer shards it."""

import gc
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainingArguments

from mnlaunch.findings import Failure
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.script_checks import refusal, running_line
from mnlaunch.training.script_model import placeholders
from mnlaunch.training.script_model.meetings import Meetings
from mnlaunch.training.script_model.views import Views
from mnlaunch.training.script_model.weights import (
    Weight,
    checksum,
    empty_weight,
    gather_weights,
    put,
    separate_weights,
    structure,
)

QUANTIZED_FIX = "save the adapter, and merge it with `mnlaunch export --base UNQUANTIZED`."


class Owner(Protocol):
    """What a held model needs of its Trainer."""

    args: TrainingArguments

    def running_forward(self) -> AbstractContextManager[None]:
        """Inside, the sharded model can run forward."""

    def forget_engine(self) -> None:
        """The engine has given up the model."""


class HeldModel:
    """A model in two forms: the sharded one that the Trainer runs, and the ordinary one that the script sees.

    The ordinary form's parameters are placeholders until the script uses their values. They are then gathered into
    memory that a node's ranks share. The shards stay valid unless the script changes the model.

    All ranks must make it, and it starts in its sharded form.

    Attributes:
        wrapper: The module that the Trainer calls for a forward pass. DeepSpeed wraps the model in its own.
        callback_event: The event whose callback is running. The engine is then in the middle of its work.
        why_closed: Why the weights cannot be used at this moment, as the end of a sentence. None if they can.
        gathers_all: Whether the use of one weight gathers them all, which is quicker if the others follow.
    """

    def __init__(self, model: nn.Module, engine: ShardingEngine, owner: Owner) -> None:
        self.model = model
        self.wrapper = model
        self.engine = engine
        self.owner = owner
        self.callback_event: str | None = None
        self.why_closed: str | None = None
        self.gathers_all = True
        self.is_released = False
        self.views = Views(model)
        self._fits_device: bool | None = None
        self._structure: list[tuple] = []
        with self.views.recording():
            self.weights = separate_weights(model, engine)
        self.number = held_models.add(self)

    @property
    def meetings(self) -> Meetings | None:
        """None where each rank has the full weights, and so needs no other."""
        return held_models.meetings if self.engine.shards_weights else None

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Inside, the sharded form is built or extended. The weights may get another dtype or device."""
        with self.views.recording():
            yield
        self._empty(self.weights)
        with self.views.showing(sharded=False):
            self._structure = structure(self.model)

    # What the script does

    @property
    def is_untouched(self) -> bool:
        """Whether the script has neither seen any values, nor changed the ordinary form."""
        return not self._filled() and structure(self.model) == self._structure

    def is_changed(self) -> bool:
        """Whether this rank's ordinary form differs from the sharded one."""
        return structure(self.model) != self._structure or any(weight.is_edited for weight in self._filled())

    def refuse_changes(self, callback: Callable[..., Any] | None) -> None:
        """Stops a callback that has changed the model, which the engine would not notice."""
        fix = "make the change before trainer.train(), or between two Trainers."
        if structure(self.model) != self._structure:
            message = "This callback adds, replaces, casts, freezes or thaws a part of the sharded model."
            raise refusal(message, fix, callback)
        for weight in self._filled():
            if weight.is_edited:
                message = f"A callback edits {weight.name}, but the engine trains its own copy of that."
                (finding,) = refusal(message, fix, None if weight.line else callback).findings
                raise Failure(replace(finding, line=weight.line or finding.line))

    def places_of_ranks(self, place: str) -> list[str]:
        """Where each rank is, as this one makes a call that it can also make alone. Empty if it cannot ask them."""
        is_in_unshared_callback = self.callback_event and (self.why_closed or not self.engine.shards_weights)
        if held_models.meetings is None or is_in_unshared_callback:
            return []
        return [arrival.place for arrival in held_models.meetings.look_for_others(place)]

    @property
    def has_quantized_weights(self) -> bool:
        return any(weight.quantized is not None for weight in self.weights)

    def fits_device(self) -> bool:
        """Whether the full model leaves half of the device's free memory. Otherwise it stays on the CPU."""
        device = self.engine.mesh.device
        if device.type != "cuda":
            return True
        if self._fits_device is None:
            torch.cuda.empty_cache()
            free, _total = torch.cuda.mem_get_info(device)
            self._fits_device = 2 * sum(weight.own.nbytes for weight in self.weights) <= free
        return self._fits_device

    def fill(self, weights: Iterable[Weight]) -> None:
        """Gives the script's parameters their values. Any rank may call it, alone or with others."""
        empty = [weight for weight in weights if weight.checksum is None and weight.quantized is None]
        if not empty:
            return
        self.check_open()
        numbers = {weight: number for number, weight in enumerate(self.weights)}
        wanted = [numbers[weight] for weight in empty if weight.gathered is None]
        if wanted and self.meetings:
            self.meetings.ask_for([self.number, wanted])
        elif wanted:
            self.gather(wanted, [self.engine.mesh.rank])
        line = running_line()
        for weight in empty:
            assert weight.gathered is not None
            weight.checksum = checksum(weight.gathered)
            weight.line = line
            with torch.inference_mode(False):
                values = weight.gathered.to(weight.own.device) if self.fits_device() else weight.gathered
                placeholders.fill(weight.own, values)
            weight.gathered = None

    def check_open(self) -> None:
        if self.why_closed:
            fix = "use the model in on_step_end, on_evaluate or on_epoch_end."
            raise refusal(f"The sharded model cannot be used {self.why_closed}.", fix)

    def gather(self, numbers: Iterable[int], ranks: Iterable[int]) -> None:
        """A collective that gathers the weights with these numbers for these ranks."""
        weights = [self.weights[number] for number in numbers]
        with self.views.showing(sharded=True):
            gather_weights(weights, self.model, self.engine, list(ranks), Path(self.owner.args.output_dir))

    def _on_use(self, weight: Weight, _placeholder: nn.Parameter) -> Tensor:
        if self.views.is_sharded:  # the script has kept the parameter, and uses it in a loss or a hook
            if not self.engine.shards_weights:
                return weight.working
            message = f"This uses {weight.name} while the Trainer runs, when each rank holds only a shard of it."
            raise refusal(message, "call its module, or use the deepspeed engine at tp 1 with zero_stage 2.")
        if weight.quantized is not None:
            raise refusal(f"{weight.name} is quantized, and cannot be rebuilt from its shards.", QUANTIZED_FIX)
        is_one_enough = self.callback_event or not self.gathers_all
        self.fill([weight] if is_one_enough else self.weights)
        return weight.own

    def _on_gradient(self) -> None:
        """Between steps there is no gradient, as in one process."""
        if self.views.is_sharded or self.callback_event in EVENTS_WITH_GRADIENTS:
            message = "This uses a parameter's gradient, which the engine holds in shards of its own."
            raise refusal(message, "remove it. The norm of the full gradient is logged as grad_norm.")

    def _filled(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.checksum is not None]

    def _empty(self, weights: list[Weight]) -> None:
        self._fits_device = None
        with torch.inference_mode(False):
            for weight in weights:
                empty_weight(weight, self.engine, partial(self._on_use, weight), self._on_gradient)

    # What the Trainer does

    @contextmanager
    def sharded(self) -> Iterator[None]:
        """Inside, the model is in its sharded form. Values that the script has seen are freed, and edits lost."""
        with self.views.showing(sharded=True), held_models.at_collectives(False):
            self.forget_values()
            yield

    def forget_values(self) -> None:
        """Makes all parameters placeholders again. The model must be in its sharded form."""
        self._empty([weight for weight in self.weights if weight.checksum is not None or weight.gathered is not None])

    def release(self) -> None:
        """A collective that leaves the ordinary form for good, with its values, and frees the shards."""
        mesh = self.engine.mesh
        self.views.show(sharded=False)
        empty = [weight for weight in self.weights if weight.checksum is None and weight.quantized is None]
        names = {name for own in mesh.gather([weight.name for weight in empty]) for name in own}
        self.gather([n for n, weight in enumerate(self.weights) if weight.name in names], range(mesh.world_size))
        for weight in empty:
            assert weight.gathered is not None
            placeholders.fill(weight.own, weight.gathered)
        for weight in self.weights:
            if weight.quantized is not None:
                put(weight.quantized, weight.places)
        self.discard()

    def discard(self) -> None:
        """Frees the shards. Weights that were not gathered are lost."""
        self.views.show(sharded=True)
        self.engine.release(self.model)
        self.views.show(sharded=False)
        self.why_closed = "after a later training has replaced it"
        self.owner.forget_engine()
        self.is_released = True
        self.weights = [weight for weight in self.weights if placeholders.is_placeholder(weight.own)]
        self.views = Views(nn.Module())
        self.views.show(sharded=False)
        held_models.remove(self)


# The events between a backward pass and the end of its step.
EVENTS_WITH_GRADIENTS = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")


class HeldModels:
    """All held models of this rank's script. A rank keeps each for as long as the others may ask for its weights."""

    def __init__(self) -> None:
        self.meetings: Meetings | None = None
        self._by_number: dict[int, HeldModel] = {}
        self._numbers = itertools.count()

    def add(self, held: HeldModel) -> int:
        """A collective. Returns the number by which all ranks know the model."""
        if self.meetings is None and dist.is_initialized():
            self.meetings = Meetings(held.engine.mesh, self._serve, held.owner.args.ddp_timeout)
        number = next(self._numbers)
        self._by_number[number] = held
        return number

    def remove(self, held: HeldModel) -> None:
        del self._by_number[held.number]

    def holder_of(self, module: nn.Module) -> HeldModel | None:
        return next((held for held in self._by_number.values() if module in held.views.modules), None)

    def of_engine(self, engine: object) -> list[HeldModel]:
        """The models of one Trainer."""
        return [held for held in self._by_number.values() if held.engine is engine]

    def at_collectives(self, meets: bool) -> AbstractContextManager[None]:
        return self.meetings.at_collectives(meets) if self.meetings else nullcontext()

    def wait_for_all(self, place: str) -> None:
        """Helps the ranks that are still using a model, and refuses a call that some of them do not make."""
        if self.meetings is None:
            return
        for arrival in self.meetings.wait_for_all(place):
            if arrival.place != place:
                message = f"This rank has come to {place}, which needs all, and rank {arrival.rank} to {arrival.place}."
                raise refusal(message, "make this call on every rank.")

    def take_back(self, model: nn.Module, mesh: Mesh) -> None:
        """A collective that frees a model from any Trainer that has it, or a part of it, to be sharded anew."""
        modules = set(model.modules())
        holders = [held for held in self._by_number.values() if not modules.isdisjoint(held.views.modules)]
        if not holders:
            return
        with self.at_collectives(False):
            for held in holders:
                held.release()
            _make_equal(model, mesh)

    def drop_unused(self, mesh: Mesh) -> None:
        """A collective that frees the models which the script has let go of on every rank."""
        if len(self._by_number) < 2:
            return
        references = {number: weakref.ref(held) for number, held in self._by_number.items()}
        self._by_number = {}
        gc.collect()
        alive = {number: held for number, reference in references.items() if (held := reference())}
        on_all_ranks = set(alive).intersection(*mesh.gather(list(alive)))
        for number, held in alive.items():
            if number in on_all_ranks:
                self._by_number[number] = held
            elif held.meetings:
                held.why_closed = "after other ranks have deleted their parts of it"

    def end(self, has_failed: bool) -> None:
        """The script has ended on this rank."""
        try:
            if self.meetings:
                self.meetings.end(has_failed)
        finally:
            self.meetings = None
            self._by_number = {}
            self._numbers = itertools.count()

    def _serve(self, wishes: dict[int, Any]) -> None:
        ranks_by_wish = defaultdict(list)
        for rank, (number, weights) in wishes.items():
            ranks_by_wish[number, tuple(weights)].append(rank)
        for (number, weights), ranks in ranks_by_wish.items():
            self._by_number[number].gather(weights, ranks)


def _make_equal(model: nn.Module, mesh: Mesh) -> None:
    """Gives all ranks the weights of rank 0, as DDP does. A script may have edited them there alone, or at random."""
    shapes = [[name, list(each.shape), str(each.dtype)] for name, each in model.named_parameters()]
    if any(other != shapes for other in mesh.gather(shapes)):
        message = "The script has changed the model's layers or dtypes on some ranks only, so it cannot be sharded."
        raise refusal(message, "merge, resize or cast on every rank, or on a copy.deepcopy of the model.")
    # The placeholder of a quantized weight is not contiguous.
    parameters = [each for each in model.parameters() if type(each) is nn.Parameter and 0 not in each.stride()]
    by_rank = mesh.gather([checksum(parameter) for parameter in parameters])
    for parameter, checksums in zip(parameters, zip(*by_rank, strict=True), strict=True):
        if len(set(checksums)) > 1:
            values = parameter.data.to(mesh.device, copy=True, memory_format=torch.contiguous_format)
            dist.broadcast(values, src=0)
            parameter.data = values.to(parameter.device)


held_models = HeldModels()
