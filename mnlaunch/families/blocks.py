"""TP blocks: how TP splits a module in Megatron's pattern, and how to read the same from a transformers TP plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mnlaunch.job.layout import shares

KV = ("k_proj", "v_proj")


class Unsplittable(Exception):
    """A model cannot be split correctly. The text is the reason, as a clause that follows a colon."""


@dataclass(frozen=True)
class TPBlock:
    """A module with column-parallel projections and then a row-parallel one, and no collective between them.

    Attributes:
        module: A glob over module names.
        columns: The children whose outputs are split.
        row: The child whose inputs are split, and whose outputs are summed over the ranks.
        by_head: Whether to split only between attention heads. Otherwise any feature will do.
        kv: The columns that have fewer heads under grouped-query attention.
        sections: How many projections of equal width each column fuses.
        qkv: The children that fuse queries, keys and values of unequal widths.
        groups_values: Whether in those the values outnumber the keys. Otherwise the queries do.
        convolutions: Depthwise convolutions over a column's outputs.
        norms_across_heads: Pairs of a column and the RMSNorm over all of its outputs.
        head_tables: Embeddings with a column for each head.
        head_vectors: Parameters with an entry for each head.
        replicated: Children that every rank holds in full, and whose results reach only its own heads.
        compressors: In latent attention, the projections from the module's input to the latents that the columns read.
            All heads share a latent, so every rank holds these in full.
        gathered: Whether the module needs full activations, so that each projection communicates by itself.
        heads_key: The config's key for the number of heads.
        kv_heads_key: The config's key for the number of KV heads.
        reads_heads_from_config: Whether the module's forward pass reads that number from its config.
    """

    module: str
    columns: tuple[str, ...]
    row: str
    by_head: bool = False
    kv: tuple[str, ...] = ()
    sections: int = 1
    qkv: tuple[str, ...] = ()
    groups_values: bool = False
    convolutions: tuple[str, ...] = ()
    norms_across_heads: tuple[tuple[str, str], ...] = ()
    head_tables: tuple[str, ...] = ()
    head_vectors: tuple[str, ...] = ()
    replicated: tuple[str, ...] = ()
    compressors: tuple[str, ...] = ()
    gathered: bool = False
    heads_key: str = "num_attention_heads"
    kv_heads_key: str = "num_key_value_heads"
    reads_heads_from_config: bool = False

    @property
    def members(self) -> set[str]:
        """The children and parameters of the module that this description accounts for."""
        norms = dict(self.norms_across_heads).values()
        layers = {*self.compressors, *self.columns, self.row, *self.convolutions, *norms}
        return layers | {*self.head_tables, *self.head_vectors, *self.replicated}

    def name_of(self, child: str) -> str:
        """A child's name as a LoRA target would give it, such as `self_attn.q_proj`."""
        return f"{self.module.rpartition('.')[2]}.{child}"

    def check_heads(self, heads: int, kv_heads: int, tp: int) -> None:
        """Raises Unsplittable if a rank would get no head. Ranks can share a KV head only if `kv` names its columns."""
        limit = heads if self.kv else kv_heads
        if self.by_head and tp > limit:
            kind = "attention" if limit == heads else "KV"
            raise Unsplittable(f"it has only {limit} {kind} heads")


class HeadSplit(NamedTuple):
    """How attention heads are dealt to the ranks of a TP group.

    Attributes:
        counts: Each rank's number of query heads.
        kv_head_of_rank: Where ranks outnumber the KV heads, the one that each rank uses. Otherwise empty.
    """

    counts: tuple[int, ...]
    kv_head_of_rank: tuple[int, ...]


def split_heads(heads: int, kv_heads: int, tp: int) -> HeadSplit:
    """Deals out the heads as evenly as it can, keeping each query head on a rank that has its KV head."""
    heads_per_kv_head = heads // kv_heads
    if tp <= kv_heads:
        return HeadSplit(tuple(count * heads_per_kv_head for count in shares(kv_heads, tp)), ())
    counts: list[int] = []
    kv_head_of_rank: list[int] = []
    for kv_head, ranks in enumerate(shares(tp, kv_heads)):
        counts += shares(heads_per_kv_head, ranks)
        kv_head_of_rank += [kv_head] * ranks
    return HeadSplit(tuple(counts), tuple(kv_head_of_rank))


def blocks_of_plan(tp_plan: Mapping[str, str]) -> tuple[TPBlock, ...]:
    """The TP blocks of a transformers TP plan, which maps globs over layer names to styles. Raises Unsplittable."""
    styles_by_module: dict[str, dict[str, str]] = {}
    for path, style in tp_plan.items():
        module, _, child = path.rpartition(".")
        if "*" in module:  # the embedding and the head are split the same way in every model
            styles_by_module.setdefault(module, {})[child] = style
    if not styles_by_module:
        raise Unsplittable("transformers has no TP plan for it")
    return tuple(_block_of(module, styles) for module, styles in styles_by_module.items())


def _block_of(module: str, styles: dict[str, str]) -> TPBlock:
    """The block of one module of a plan, given the style of each of its children."""

    def children_with(wanted: str) -> tuple[str, ...]:
        return tuple(child for child, style in styles.items() if style == wanted)

    gathered = "rowwise_split_input" in styles.values()
    if gathered:
        columns = children_with("colwise_gather_output")
        rows = children_with("rowwise_split_input")
    else:
        columns = children_with("colwise")
        rows = children_with("rowwise")
    replicated = children_with("replicated_with_grad_allreduce")
    has_other_styles = len(columns) + len(rows) + len(replicated) != len(styles)
    if not columns or len(rows) != 1 or has_other_styles:
        raise Unsplittable(f"its TP plan splits {module} as {', '.join(sorted(set(styles.values())))}")

    name = module.rpartition(".")[2]
    is_attention = "attn" in name or "attention" in name
    kv = KV if set(columns) == {"q_proj", *KV} else ()
    by_head = is_attention and not gathered
    return TPBlock(module, columns, rows[0], by_head=by_head, kv=kv, replicated=replicated, gathered=gathered)
