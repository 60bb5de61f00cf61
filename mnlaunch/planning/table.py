"""Prints a plan as a table of layouts, with its legend."""

from dataclasses import astuple

from mnlaunch.planning.advice import Plan, size
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.search import Estimate

SHOWN = 10  # rows, without --all
OF_OTHER_ENGINE = 3  # of those rows
BAR = 10  # characters for a full device
_HEADS = (
    *("", "engine", "tp", "cp", "ZeRO", "micro", "offload", "ckpt", "tiles", "SP", "once"),
    *("weight", "grad", "optim", "activ", "logit", "buffer", "total", ""),
    *("host", "network", "disk", "time"),
)
_SHORT_NAMES = {"deepspeed": "ds", "none": "-", "optimizer": "optim"}


def render(plan: Plan, everything: bool) -> str:
    """The table as text: with `everything` all layouts, and else the best of each kind."""
    shown = plan.layouts if everything else _selection(plan)
    rows = [_HEADS, *(_row(estimate, plan) for estimate in shown)]
    lines = [
        *_aligned(rows),
        "",
        "> recommended, * the job's, x does not fit. Memory is in GiB: weight to total for a device, host for a node.",
        "engine: ds is DeepSpeed, and fsdp2/N shards inside groups of N nodes. ckpt: host keeps them in host memory.",
        "micro: rows, or with a t the most tokens. once a step: w gathers the weights, g reduces the gradients.",
        "network: sent by a node in a step. disk: one checkpoint. time: of a step, relative.",
    ]
    if len(shown) < len(plan.layouts):
        lines[-1] += f" --all lists all {len(plan.layouts)}."
    return "\n".join(lines)


def _selection(plan: Plan) -> list[Estimate]:
    """The best of each engine, tp, cp and ZeRO stage, and the job's own. Each engine has a share of the rows."""
    if not plan.layouts:
        return []
    best_of_kind: dict[tuple[str, int, int, int], Estimate] = {}
    for estimate in plan.layouts:
        choice = estimate.choice
        best_of_kind.setdefault((choice.engine, choice.tp, choice.cp, choice.zero_stage), estimate)
    engine = plan.layouts[0].choice.engine
    leading = [estimate for estimate in best_of_kind.values() if estimate.choice.engine == engine]
    others = [estimate for estimate in best_of_kind.values() if estimate.choice.engine != engine][:OF_OTHER_ENGINE]
    rows = leading[: SHOWN - len(others)] + others
    if plan.current and plan.current not in rows:
        rows.append(plan.current)
    return rows


def _row(estimate: Estimate, plan: Plan) -> tuple[str, ...]:
    choice = estimate.choice
    engine = _SHORT_NAMES.get(choice.engine, choice.engine)
    if choice.shard_nodes:
        engine += f"/{choice.shard_nodes}"
    checkpointing = _yes(choice.activation_checkpointing)
    if choice.every_n_layers > 1:
        checkpointing = f"1/{choice.every_n_layers}"
    if choice.offloads_activations:
        checkpointing = "host"
    time = "-"
    if plan.recommended:
        time = f"{estimate.seconds.total / plan.recommended.seconds.total:.2f}"
    return (
        _marks(estimate, plan),
        engine,
        str(choice.tp),
        str(choice.cp),
        str(choice.zero_stage),
        _micro_batch(estimate),
        _SHORT_NAMES.get(choice.offload, choice.offload),
        checkpointing,
        str(choice.mlp_tiles) if choice.mlp_tiles > 1 else "-",
        _yes(choice.sequence_parallel),
        _once_a_step(estimate),
        *map(_gib, astuple(estimate.memory)),
        _gib(estimate.memory.total),
        _bar(estimate.memory.total / plan.hardware.device_bytes),
        _gib(estimate.host_bytes),
        size(estimate.network_bytes),
        size(estimate.checkpoint_bytes),
        time,
    )


def _micro_batch(estimate: Estimate) -> str:
    if estimate.room.tokens:
        return f"{estimate.room.tokens}t"
    return str(estimate.layout.micro_batch)


def _once_a_step(estimate: Estimate) -> str:
    letters = ""
    if estimate.room.keeps_gathered:
        letters += "w"
    if estimate.room.reduces_once:
        letters += "g"
    return letters or "-"


def _marks(estimate: Estimate, plan: Plan) -> str:
    marks = ""
    if estimate is plan.recommended:
        marks += ">"
    if not estimate.fits:
        marks += "x"
    if estimate is plan.current:
        marks += "*"
    return marks


def _bar(share: float) -> str:
    filled = min(BAR, round(share * BAR))
    return f"{'█' * filled}{'·' * (BAR - filled)} {share:4.0%}"


def _yes(on: bool) -> str:
    return "yes" if on else "-"


def _gib(count: float) -> str:
    value = count / GIB
    if value < 1:
        return f"{value:.2f}"
    if value < 100:
        return f"{value:.1f}"
    return f"{value:.0f}"


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        lines.append(" ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))
    return lines
