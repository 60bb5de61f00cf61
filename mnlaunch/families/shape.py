"""A model's sizes and parameter tensors, and the shard of them that one TP rank holds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Literal, NamedTuple

from mnlaunch.families.blocks import TPBlock, split_heads
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.experts import DOWN, GATE_UP, SharedExpert
from mnlaunch.job.layout import shares

# Parameter tensors of one size: (the elements of each, how many there are).
Tensors = tuple[int, int]


@dataclass(frozen=True)
class Linear:
    """One projection of a layer.

    Attributes:
        name: As a LoRA target would give it.
        split: TP splits a column layer's outputs and a row layer's inputs.
        copies: How many of it the model has, over all layers and experts.
        experts: How many experts' copies are stacked in one tensor. 0 in a dense layer.
    """

    name: str
    inputs: int
    outputs: int
    split: Literal["column", "row", "replicated"]
    bias: bool
    copies: int
    experts: int = 0

    def tensor(self, size: int) -> Tensors:
        """The tensors that hold `size` elements for each copy of this projection."""
        stacked = max(1, self.experts)
        return size * stacked, self.copies // stacked

    @property
    def tensors(self) -> list[Tensors]:
        """Its weights, and its biases if it has any."""
        tensors = [self.tensor(self.inputs * self.outputs)]
        if self.bias:
            tensors.append(self.tensor(self.outputs))
        return tensors


class PerHead(NamedTuple):
    """A width, as so much for each attention head and so much for each KV head."""

    head: int = 0
    kv_head: int = 0

    def times(self, heads: int, kv_heads: int) -> int:
        """The width with these numbers of heads."""
        return self.head * heads + self.kv_head * kv_heads


class Latents(NamedTuple):
    """The widths of latent attention.

    Attributes:
        queries: The latent of the queries. 0 if they are projected straight from the layer's input.
        keys_and_values: The latent of the keys and values.
        rotary_key: The part of a key that carries the position, and that all heads share.
        value_dim: A head's values, which may be narrower than its queries and keys.
    """

    queries: int
    keys_and_values: int
    rotary_key: int
    value_dim: int


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, or of one TP rank's shard of it, from which `plan` estimates memory and time.

    Attributes:
        layers: The decoder's layers.
        ffn: The inner width of the MLP, or of one expert.
        tied: Whether the head shares the embedding's weight.
        gated: Whether the MLP multiplies a gate by a second projection.
        mlp_saved: How many tensors of the MLP's width its activation saves for the backward pass.
        layer_norm: Whether the norms are LayerNorms, with a bias, and not RMSNorms.
        positions: The rows of a learned position embedding.
        position_buckets: The rows of a learned attention bias.
        experts: How many experts the router chooses from.
        held_experts: How many of them this shape holds: all, or a shard's.
        shared: The shared expert, if there is one.
        shared_ffn: Its inner width.
        latents: The widths of latent attention, in a model that has it.
        post_norms: Whether there are norms after the attention and the MLP, as well as before.
        outputs: The widths of the attention's columns, where its TP block does not imply them.
        gated_attention: Whether a gate multiplies the attention's result.
        linear_key_dim: In linear attention, the width of a head's queries and keys. Otherwise 0.
        convolution: The weights of the attention's convolution.
        kinds: Where layers differ, a shape for the layers of each kind. Whatever is in a layer is counted from
            those.
        unsplit: Further tensors of the language model, which TP does not split.
        idle_unsplit: How many elements of those a token does not use.
        towers: The tensors outside a multimodal model's language model.
        replicated_heads: In a shard that shares its KV head with other ranks, the model's heads and KV heads. Such a
            shard holds the KV projections in full.
    """

    config: ModelConfig = field(compare=False, repr=False)
    attention: TPBlock
    mlp: TPBlock
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    tied: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    gated: bool = True
    mlp_saved: int = 3
    layer_norm: bool = False
    encoder_layers: int = 0
    positions: int = 0
    position_buckets: int = 0
    max_length: int | None = None
    dropout: bool = False
    attention_dropout: bool = False
    mlp_dropout: bool = False
    experts: int = 0
    held_experts: int = 0
    experts_per_token: int = 0
    shared: SharedExpert | None = None
    shared_ffn: int = 0
    latents: Latents | None = None
    post_norms: bool = False
    outputs: tuple[PerHead, ...] = ()
    gated_attention: bool = False
    linear_key_dim: int = 0
    convolution: PerHead | None = None
    kinds: tuple["Shape", ...] = ()
    unsplit: tuple[Tensors, ...] = ()
    idle_unsplit: int = 0
    towers: tuple[Tensors, ...] = ()
    replicated_heads: tuple[int, int] | None = None

    @property
    def blocks(self) -> int:
        """The layers of the decoder and the encoder together. Each has one MLP."""
        return self.layers + self.encoder_layers

    @property
    def attentions(self) -> int:
        """The attention modules. With an encoder, each decoder layer has a cross-attention too."""
        cross_attentions = self.layers if self.encoder_layers else 0
        return self.blocks + cross_attentions

    @property
    def norms(self) -> int:
        """The norms on the residual stream, with the one that ends the decoder and the one that ends an encoder."""
        in_layers = self.attentions + self.blocks
        if self.post_norms:
            in_layers *= 2
        final = 2 if self.encoder_layers else 1
        return in_layers + final

    @property
    def layer_kinds(self) -> tuple["Shape", ...]:
        """A shape for each kind of layer that the model has. Together they have all of its layers."""
        return tuple(kind for kind in self.kinds if kind.layers) or (self,)

    @property
    def mixtures(self) -> int:
        """The layers that have experts."""
        return sum(kind.layers for kind in self.layer_kinds if kind.experts)

    @property
    def value_dim(self) -> int:
        """The width of one head's values."""
        return self.latents.value_dim if self.latents else self.head_dim

    @property
    def max_tp(self) -> int:
        """The largest tp at which every rank has a shard."""
        mlp_parts = self.experts if self.experts > 1 else self.ffn
        limits = [kind.max_tp for kind in self.kinds]
        if self.shared_ffn:
            limits.append(self.shared_ffn)
        return min(self.heads, mlp_parts, self.vocab, *limits)

    @property
    def expert_use(self) -> float:
        """The fraction of the tokens that go through each MLP, at an even load."""
        if self.experts <= 1:
            return 1.0
        return min(1.0, self.experts_per_token / self.experts)

    @property
    def active_ffn(self) -> float:
        """The MLP features that a token has here, on average."""
        return self.ffn * max(1, self.held_experts) * self.expert_use + self.shared_ffn

    @property
    def active_weights(self) -> float:
        """The weights of the layers' projections that a token is multiplied by here, on average."""
        total = 0.0
        for linear in self.linears:
            use = self.expert_use if linear.experts else 1
            total += use * linear.inputs * linear.outputs * linear.copies
        return total

    @property
    def largest_mixture(self) -> int:
        """The elements of one layer's routed and shared experts. 0 in a dense model."""
        if not self.mixtures:
            return 0
        sparse = next(kind for kind in self.layer_kinds if kind.experts)
        linears = sparse.mlp_linears + sparse.shared_linears
        return sum(_elements(linear.tensors) for linear in linears) // sparse.layers

    @property
    def score_width(self) -> float:
        """The multiply-adds of causal attention for one token, over all layers, for each token in its row."""
        quadratic = [kind for kind in self.layer_kinds if not kind.linear_key_dim]  # linear attention has no scores
        return sum(kind.attentions * kind.heads * (kind.head_dim + kind.value_dim) / 2 for kind in quadratic)

    def shard(self, tp: int, rank: int) -> "Shape":
        """The part that `rank` of a TP group of `tp` holds."""
        heads = split_heads(self.heads, self.kv_heads, tp)
        kinds = tuple(kind.shard(tp, rank) for kind in self.kinds)
        shard = replace(self, heads=heads.counts[rank], vocab=shares(self.vocab, tp)[rank], kinds=kinds)
        if self.experts > 1:
            shard = replace(shard, held_experts=shares(self.held_experts, tp)[rank])
            shard = replace(shard, shared_ffn=shares(self.shared_ffn, tp)[rank])
        else:
            shard = replace(shard, ffn=shares(self.ffn, tp)[rank])
        if heads.kv_head_of_rank:
            return replace(shard, kv_heads=1, replicated_heads=(self.heads, self.kv_heads))
        return replace(shard, kv_heads=shares(self.kv_heads, tp)[rank])

    @property
    def column_outputs(self) -> tuple[PerHead, ...]:
        """The width of each of the attention's columns."""
        return self.outputs or tuple(self._implied_outputs(name) for name in self.attention.columns)

    def _implied_outputs(self, column: str) -> PerHead:
        if column in self.attention.qkv:
            return PerHead(head=self.head_dim, kv_head=2 * self.head_dim)
        if column in self.attention.kv:
            return PerHead(kv_head=self.head_dim)
        return PerHead(head=self.head_dim * self.attention.sections)

    @cached_property
    def attention_linears(self) -> list[Linear]:
        """The attention's compressors and columns, and then its row."""
        block = self.attention
        attended = self.heads * self.value_dim
        row = Linear(block.name_of(block.row), attended, self.hidden, "row", self.out_bias, self.attentions)
        if self.latents:
            return [*self._latent_linears(self.latents), row]
        linears = []
        for name, per_head in zip(block.columns, self.column_outputs, strict=True):
            outputs = per_head.times(self.heads, self.kv_heads)
            column = Linear(block.name_of(name), self.hidden, outputs, "column", self.qkv_bias, self.attentions)
            if name in block.kv and self.replicated_heads:
                column = replace(column, outputs=per_head.times(*self.replicated_heads), split="replicated")
            linears.append(column)
        return [*linears, row]

    def _latent_linears(self, latents: Latents) -> list[Linear]:
        """The projections that make latent attention's queries, and then those that make its keys and values."""
        block = self.attention
        compress_queries, compress_kv = map(block.name_of, block.compressors)
        project_queries, expand_queries, expand_kv = map(block.name_of, block.columns)
        compressor = partial(Linear, split="replicated", bias=self.qkv_bias, copies=self.attentions)
        column = partial(Linear, split="column", bias=False, copies=self.attentions)

        queries = self.heads * self.head_dim
        if latents.queries:
            linears = [
                compressor(compress_queries, self.hidden, latents.queries),
                column(expand_queries, latents.queries, queries),
            ]
        else:
            linears = [column(project_queries, self.hidden, queries)]
        keys_and_values = self.heads * (self.head_dim - latents.rotary_key + latents.value_dim)
        linears.append(compressor(compress_kv, self.hidden, latents.keys_and_values + latents.rotary_key))
        linears.append(column(expand_kv, latents.keys_and_values, keys_and_values))
        return linears

    @cached_property
    def mlp_linears(self) -> list[Linear]:
        """The MLP's columns, and then its row."""
        block = self.mlp
        experts = self.held_experts if self.experts > 1 else 0
        if experts:
            block = replace(block, module="mlp.experts", columns=(GATE_UP,), row=DOWN, sections=2)
        # T5's block names the columns of both forms: that of a plain MLP first, and the gated pair last.
        names = block.columns[-2:] if self.gated else block.columns[:1]
        linear = partial(Linear, bias=self.mlp_bias, copies=self.blocks * max(1, experts), experts=experts)
        columns = [linear(block.name_of(name), self.hidden, self.ffn * block.sections, "column") for name in names]
        return [*columns, linear(block.name_of(block.row), self.ffn, self.hidden, "row")]

    @cached_property
    def shared_linears(self) -> list[Linear]:
        """The shared expert's gate and columns, and then its row. Empty if there is no shared expert."""
        if not self.shared:
            return []
        block = self.shared.block
        linear = partial(Linear, bias=False, copies=self.blocks)
        linears = []
        if self.shared.gate:
            linears.append(linear(f"mlp.{self.shared.gate}", self.hidden, 1, "replicated"))
        for name in block.columns:
            linears.append(linear(f"mlp.{block.name_of(name)}", self.hidden, self.shared_ffn, "column"))
        return [*linears, linear(f"mlp.{block.name_of(block.row)}", self.shared_ffn, self.hidden, "row")]

    @cached_property
    def linears(self) -> list[Linear]:
        """The projections of every kind of layer."""
        linears = []
        for kind in self.layer_kinds:
            linears += kind.attention_linears + kind.mlp_linears + kind.shared_linears
        return linears

    @cached_property
    def text_tensors(self) -> list[Tensors]:
        """The language model's parameter tensors."""
        vocabulary_tables = 1 if self.tied else 2
        tensors_per_norm = 2 if self.layer_norm else 1
        tensors = [
            (self.vocab * self.hidden, vocabulary_tables),
            (self.positions * self.hidden, 1),
            (self.position_buckets * self.heads, 2),  # the encoder's and the decoder's
            (self.hidden, self.norms * tensors_per_norm),
            *self.unsplit,
        ]
        for kind in self.layer_kinds:
            tensors += [(size, kind.layers) for size in kind._small_tensors()]
        for linear in self.linears:
            tensors += linear.tensors
        return without_empty(tensors)

    def _small_tensors(self) -> list[int]:
        """The sizes of a layer's tensors, besides its projections and the norms on the residual stream."""
        block = self.attention
        if self.latents:  # the norms of the latents
            sizes = [self.latents.queries, self.latents.keys_and_values]
        else:
            sizes = [self.head_dim] * len(block.replicated)
        sizes += [self.heads] * len(block.head_vectors)
        normed_columns = dict(block.norms_across_heads)
        for name, linear in zip(block.columns, self.attention_linears, strict=False):
            if name in normed_columns:
                sizes.append(linear.outputs)
        if self.convolution:
            sizes.append(self.convolution.times(self.heads, self.kv_heads))
        sizes.append(self.hidden * self.experts)  # the router
        if self.mlp_bias:
            sizes.append(self.experts)
        return sizes

    @property
    def tensors(self) -> list[Tensors]:
        """All parameter tensors, the other towers' included."""
        return [*self.text_tensors, *self.towers]

    @property
    def parameters(self) -> int:
        """The elements of all tensors."""
        return _elements(self.tensors)

    @property
    def tower_parameters(self) -> int:
        """The elements outside the language model."""
        return _elements(self.towers)

    @property
    def active_parameters(self) -> int:
        """The parameters that a token of text meets: not the experts that it does not choose, nor the other towers."""
        in_experts = sum(_elements(linear.tensors) for linear in self.linears if linear.experts)
        idle = round(in_experts * (1 - self.expert_use)) + self.idle_unsplit
        return self.parameters - self.tower_parameters - idle


def without_empty(tensors: Iterable[Tensors]) -> list[Tensors]:
    """Leaves out the entries that stand for no elements."""
    return [(size, copies) for size, copies in tensors if size and copies]


def _elements(tensors: Iterable[Tensors]) -> int:
    return sum(size * copies for size, copies in tensors)


@lru_cache(maxsize=256)
def shards(model: Shape, tp: int) -> tuple[tuple[Shape, float], ...]:
    """The distinct shards of a TP group, the largest first, each with the fraction of the ranks that hold one."""
    counts = Counter(model.shard(tp, rank) for rank in range(tp))
    largest_first = sorted(counts, key=lambda shard: -shard.parameters)
    return tuple((shard, counts[shard] / tp) for shard in largest_first)
