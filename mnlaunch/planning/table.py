"""A plan as text."""

from dataclasses import astuple

from mnlaunch.planning.advice import Plan, size
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.search import Estimate
from mnlaunch.planning.setup import elements

SHOWN = 10
OF_OTHER_ENGINE = 3
BAR = 10
_HEADS = (
    ",engine,tp,ZeRO,micro,offload,ckpt,tiles,SP,weight,grad,optim,activ,logit,buffer,total,,host,network,disk,time"
)


def render(plan: Plan, notes: list[str], everything: bool) -> str:
    setup, best = plan.setup, plan.recommended
    model, layout = setup.model, setup.layout
    adapter = f", LoRA of {_count(elements(setup.trained(model)))}" if setup.lora else ""
    parts = [f"{_count(model.active_parameters)} active"] * (model.active_parameters < model.parameters)
    parts += [f"{_count(model.tower_parameters)} in frozen towers"] * bool(model.towers)
    detail = f" ({', '.join(parts)})" if parts else ""
    batch = f"{layout.global_batch} pairs x 2" if setup.method.row_form == "pair" else layout.global_batch
    rows = plan.layouts if everything else _selection(plan)
    lines = [
        f"{model.config.name}, {_count(model.parameters)} parameters{detail}{adapter}, {setup.job.precision}; "
        f"{batch} x {setup.length} tokens a step on {layout.nodes} x {layout.procs_per_node} ranks",
        *notes,
        "",
        *_aligned([tuple(_HEADS.split(",")), *(_row(one, plan) for one in rows)]),
        "",
        "> recommended, * the job's, x does not fit. Memory is in GiB: weight to total for a device, host for a node.",
        "engine: ds is DeepSpeed, and fsdp2/N shards inside groups of N nodes.",
        "network: sent by a node in a step. disk: one checkpoint. time: of a step, relative.",
    ]
    if len(rows) < len(plan.layouts):
        lines[-1] += f" --all lists all {len(plan.layouts)}."
    if best:
        lines += ["", f"Recommended: {best.choice}.", *(f"  {reason}" for reason in plan.reasons)]
    return "\n".join(lines)


def _selection(plan: Plan) -> list[Estimate]:
    """The best of each engine, tp and ZeRO stage, and the job's own. Each engine has a share of the rows."""
    firsts: dict[tuple[str, int, int], Estimate] = {}
    for one in plan.layouts:
        firsts.setdefault((one.choice.engine, one.choice.tp, one.choice.zero_stage), one)
    leading = plan.layouts[0].choice.engine if plan.layouts else ""
    others = [one for one in firsts.values() if one.choice.engine != leading][:OF_OTHER_ENGINE]
    rows = [one for one in firsts.values() if one.choice.engine == leading][: SHOWN - len(others)] + others
    current = plan.current
    return rows if current is None or current in rows else [*rows, current]


def _row(one: Estimate, plan: Plan) -> tuple[str, ...]:
    choice, best = one.choice, plan.recommended
    share = one.memory.total / plan.hardware.device_bytes
    filled = min(BAR, round(share * BAR))
    return (
        (">" if one is best else "" if one.fits else "x") + "*" * (one is plan.current),
        {"deepspeed": "ds"}.get(choice.engine, choice.engine)
        + (f"/{choice.shard_nodes}" if choice.shard_nodes else ""),
        *map(str, (choice.tp, choice.zero_stage, choice.micro)),
        {"none": "-", "optimizer": "optim"}.get(choice.offload, choice.offload),
        f"1/{choice.every_n_layers}" if choice.every_n_layers > 1 else _yes(choice.activation_checkpointing),
        str(choice.mlp_tiles) if choice.mlp_tiles > 1 else "-",
        _yes(choice.sequence_parallel),
        *map(_gib, (*astuple(one.memory), one.memory.total)),
        f"{'█' * filled}{'·' * (BAR - filled)} {share:4.0%}",
        _gib(one.host_bytes),
        size(one.network_bytes),
        size(one.checkpoint_bytes),
        f"{one.seconds.total / best.seconds.total:.2f}" if best else "-",
    )


def _yes(on: bool) -> str:
    return "yes" if on else "-"


def _gib(count: float) -> str:
    value = count / GIB
    return f"{value:.{2 if value < 1 else 1 if value < 100 else 0}f}"


def _count(number: float) -> str:
    return f"{number / 1e9:.3g}B" if number >= 999.5e6 else f"{number / 1e6:.3g}M"


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
