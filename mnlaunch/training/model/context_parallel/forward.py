"""Hooks with which a model runs on this rank's share of a batch's tokens, and returns the scores of all of them.

To a trainer, the ranks of a CP group are then like TP peers: they get the same batch, and compute the same loss.
Only a call of TRL's fused head is divided, since it returns a few numbers a token. Any other, such as `generate`,
runs in full on each rank, which is also right.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mnlaunch.families.config import ModelConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.layout import shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.context_parallel.attention import SharedAttention
from mnlaunch.training.model.context_parallel.line import LINE_KEYS, Line
from mnlaunch.training.model.kernels import attention
from mnlaunch.training.model.tensor_parallel import collectives, hooks
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import Split
from mnlaunch.training.sampler import IGNORED_LABEL
from mnlaunch.validation.context_parallel import FIX, model_refusal

_MARK = "shares_tokens"
_SCORES = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def share_tokens(model: nn.Module, mesh: Mesh, kernel: attention.Varlen) -> None:
    """Gives a model context parallelism over the CP axis of `mesh`. Raises Failure if it cannot have that."""
    base = unwrapped(model)
    runs_own_code = not type(base).__module__.startswith("transformers.")
    if refusal := model_refusal(ModelConfig(base.config.to_dict()), runs_own_code):
        raise Failure(refusal)
    attention.use(base, kernel)
    sharer = _Sharer(mesh, kernel, base.config.get_text_config())
    hooks.before_call(model, sharer.take_own_tokens)
    model.register_forward_hook(torch.compiler.disable(sharer.gather_scores), always_call=True)
    base.base_model.register_forward_hook(sharer.take_router_logits)
    for module in base.get_decoder().modules():
        if hasattr(module, "rope_type"):
            hooks.before_call(module, sharer.add_last_position)
            module.register_forward_hook(sharer.drop_last_position)
    vars(model)[_MARK] = True


def shares_tokens(model: nn.Module) -> bool:
    """Whether `share_tokens` was given this model."""
    return _MARK in vars(model)


@dataclass
class _Pass:
    """A forward pass that is running on this rank's tokens.

    Attributes:
        split: How the line's tokens are divided.
        is_shifted: Whether the caller gave `shift_labels`, and so expects a score for each row's last token too.
    """

    line: Line
    split: Split
    attention: SharedAttention
    is_shifted: bool
    aux_loss: Tensor | None = None


class _Sharer:
    """Serves the hooks of one model. `config` is its language model's."""

    def __init__(self, mesh: Mesh, kernel: attention.Varlen, config: Any) -> None:
        self._mesh = mesh
        self._kernel = kernel
        self._config = config
        self._running: _Pass | None = None

    def take_own_tokens(self, args: tuple, kwargs: hooks.Keywords) -> tuple[tuple, hooks.Keywords] | None:
        cp = self._mesh.cp
        line = Line.of(kwargs) if kwargs.get("fused_lm_head") and not args else None
        if line is None or len(line.ids) < self._mesh.worker_size:  # each rank needs a token
            return None
        split = Split(0, shares(len(line.ids), cp.size))
        shared = SharedAttention(self._kernel, cp, split.sizes, line.bounds)
        self._running = _Pass(line, split, shared, is_shifted=kwargs.get("shift_labels") is not None)
        attention.note_packed(attention.Packed(shared, torch.empty(0), longest=0))  # `shared` knows the sequences

        ids = split.take(line.ids, cp.rank)
        positions = split.take(line.positions, cp.rank)
        targets = split.take(line.targets, cp.rank).clone()
        targets[:1].clamp_(min=0)  # the head's collectives need every rank, so each scores at least this token
        others = {name: value for name, value in kwargs.items() if name not in LINE_KEYS}
        return args, others | {"input_ids": ids[None], "position_ids": positions[None], "shift_labels": targets[None]}

    def gather_scores(self, _model: nn.Module, _args: tuple, outputs: Any) -> Any:
        running = self._running
        self._running = None
        if running is None or outputs is None:  # the pass has raised
            return outputs
        if running.attention.calls != self._config.num_hidden_layers:
            layers = f"{running.attention.calls} of the {self._config.num_hidden_layers} layers"
            raise Failure(Finding("cp-unsupported", f"Only {layers} attended to the other ranks' tokens.", FIX))

        line = running.line
        is_target = line.targets != IGNORED_LABEL
        by_token = {"label_mask": is_target}
        for name in _SCORES:
            if outputs.get(name) is not None:
                own = outputs[name][0]
                scores = self._gathered(own.float(), running.split)
                by_token[name] = scores.masked_fill(~is_target, 0).to(own.dtype)
        width = line.shape[1] if running.is_shifted else line.shape[1] - 1
        in_batch = {name: line.in_batch_shape(values)[:, :width] for name, values in by_token.items()}
        return type(outputs)(**in_batch, aux_loss=running.aux_loss)

    def _gathered(self, own: Tensor, split: Split) -> Tensor:
        """All ranks' values. The engine averages the group's gradients, which should add up, so they are scaled."""
        cp = self._mesh.cp

        def own_gradient(gradient: Tensor) -> Tensor:
            return cp.size * collectives.local_shard(gradient, split, cp.group)

        gather = partial(collectives.all_gather, split=split, group=cp.group)
        return collectives.with_backward(own, gather, own_gradient)

    def take_router_logits(self, _backbone: nn.Module, _args: tuple, outputs: Any) -> None:
        """The routers' auxiliary loss is a product of two means over all tokens, so the ranks add up their sums."""
        if self._running is None or not outputs.get("router_logits"):
            return
        choices = probabilities = torch.zeros((), device=self._mesh.device)
        for logits in outputs.router_logits:
            weights = logits.softmax(-1)
            chosen = weights.topk(self._config.num_experts_per_tok).indices
            choices = choices + torch.zeros_like(weights).scatter(1, chosen, 1).float().sum(0)
            probabilities = probabilities + weights.float().sum(0)
        one_each = Split(0, (1,) * self._mesh.cp.size)
        sums = self._gathered(torch.stack([choices, probabilities])[None], one_each).sum(0)
        means = sums / (len(self._running.line.ids) * len(outputs.router_logits))
        self._running.aux_loss = len(choices) * (means[0] * means[1]).sum()
        outputs.router_logits = (logits[:1].detach(),)  # TRL needs some, for a loss that `gather_scores` replaces

    def add_last_position(self, args: tuple, kwargs: hooks.Keywords) -> tuple[tuple, hooks.Keywords] | None:
        """Some rotary embeddings choose their frequencies by the largest position, which may be another rank's."""
        if self._running is None:
            return None
        last = self._running.line.last_position

        def extended(positions: Tensor) -> Tensor:
            return torch.cat([positions, last.expand(*positions.shape[:-1], 1)], dim=-1)

        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
        hidden, positions, *others = args
        return (hidden, extended(positions), *others), kwargs

    def drop_last_position(self, _rotary: nn.Module, _args: tuple, angles: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self._running is None:
            return angles
        return tuple(each[..., :-1, :].contiguous() for each in angles)
