"""Direct preference optimization, with TRL's DPOTrainer."""

from collections.abc import Iterator, Sequence

from mnlaunch.findings import nearest
from mnlaunch.methods.spec import MethodSpec, OptionProblem, TrainOptions

_ANY_DIVERGENCE = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "sft", "udpo")
_REVERSE_KL_ONLY = ("nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down")
LOSSES = (*_ANY_DIVERGENCE, *_REVERSE_KL_ONLY)
DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
# With these, a pair's loss depends on the other pairs of its micro-batch.
BATCH_LOSSES = frozenset({"aot", "aot_unpaired", "sft"})


def _losses(train: TrainOptions) -> list[str]:
    """The names in `loss_type`, which may be one name or a list."""
    given = train.get("loss_type")
    if given is None:
        return ["sigmoid"]
    return given if isinstance(given, list) else [given]


def _option_problems(train: TrainOptions) -> Iterator[OptionProblem]:
    yield from _invalid_values(train)
    yield from _loss_contradictions(train)
    yield from _reference_contradictions(train)


def _invalid_values(train: TrainOptions) -> Iterator[OptionProblem]:
    yield from _first_unknown("loss_type", _losses(train), LOSSES)
    yield from _first_unknown("f_divergence_type", [train.get("f_divergence_type") or "reverse_kl"], DIVERGENCES)
    if not _losses(train):
        yield OptionProblem("invalid-value", "loss_type", "is empty", "name a loss, such as sigmoid.")
    for option in ("beta", "ref_model_sync_steps", "precompute_ref_batch_size"):
        value = train.get(option)
        if value is not None and value <= 0:
            yield OptionProblem("invalid-value", option, f"is {value}", "give a number above 0.")


def _first_unknown(option: str, names: Sequence[str], known: Sequence[str]) -> Iterator[OptionProblem]:
    for name in names:
        if name not in known:
            guess = nearest(name.lower(), known)
            fix = f"did you mean {guess}?" if guess else f"use one of {', '.join(known)}."
            yield OptionProblem("invalid-value", option, f"has {name!r:.80}", fix)
            return


def _loss_contradictions(train: TrainOptions) -> Iterator[OptionProblem]:
    losses = _losses(train)
    weights = train.get("loss_weights")
    if weights is not None and len(weights) != len(losses):
        problem = f"has {len(weights)} for {len(losses)} in loss_type"
        yield OptionProblem("contradiction", "loss_weights", problem, "give one weight for each loss.")

    need_reverse_kl = sorted(set(losses) & set(_REVERSE_KL_ONLY))
    if need_reverse_kl and train.get("f_divergence_type") in DIVERGENCES[1:]:
        problem = f"must be reverse_kl for the {need_reverse_kl[0]} loss"
        yield OptionProblem("contradiction", "f_divergence_type", problem, "remove it.")

    smoothing = train.get("label_smoothing") or 0
    if "exo_pair" in losses and smoothing <= 0:
        problem = "has exo_pair, which needs label_smoothing above 0"
        yield OptionProblem("contradiction", "loss_type", problem, "set train.label_smoothing to 1e-3.")
    if {"udpo", "robust"} & set(losses) and not 0 <= smoothing < 0.5:
        problem = f"is {smoothing}, the share of wrong labels"
        yield OptionProblem("contradiction", "label_smoothing", problem, "give 0 or more, and less than 0.5.")

    if train.get("use_weighting") and {"aot", "aot_unpaired"} & set(losses):
        problem = "weighs each pair, and the aot losses sort the pairs"
        yield OptionProblem("contradiction", "use_weighting", problem, "remove one of the two.")


def _reference_contradictions(train: TrainOptions) -> Iterator[OptionProblem]:
    for other in ("use_peft", "precompute_ref_log_probs"):
        if train.get("sync_ref_model") and train.get(other):
            problem = f"needs a reference model, and with {other} there is none"
            yield OptionProblem("contradiction", "sync_ref_model", problem, "remove one of the two.")
    if train.get("precompute_ref_log_probs") and train.get("dataset_streaming"):
        problem = "needs all rows beforehand, and they are streamed"
        yield OptionProblem("contradiction", "precompute_ref_log_probs", problem, "remove one of the two.")


def _runs_reference(train: TrainOptions) -> bool:
    return not train.get("precompute_ref_log_probs")


def _disables_dropout(train: TrainOptions) -> bool:
    return train.get("disable_dropout") is not False


def _has_batch_loss(train: TrainOptions) -> bool:
    return not BATCH_LOSSES.isdisjoint(_losses(train))


DPO = MethodSpec(
    name="dpo",
    config_class="trl:DPOConfig",
    stock_trainer="trl:DPOTrainer",
    trainer="mnlaunch.training.trainers.dpo:DPOTrainer",
    text_collator="trl.trainer.dpo_trainer:DataCollatorForPreference",
    row_form="pair",
    option_problems=_option_problems,
    runs_reference=_runs_reference,
    disables_dropout=_disables_dropout,
    has_batch_loss=_has_batch_loss,
    loss_options=(
        "beta",
        "loss_weights",
        "ld_alpha",
        "f_",
        "use_weighting",
        "discopop_",
        "precompute_ref_",
        "sync_ref_",
    ),
    recorded_options=(
        "loss_weights",
        "beta",
        "label_smoothing",
        "ld_alpha",
        "use_weighting",
        "f_divergence_type",
        "f_alpha_divergence_coef",
        "discopop_tau",
        "ref_model_mixup_alpha",
        "ref_model_sync_steps",
    ),
    fixed_options={"sync_ref_model": "it decides whether checkpoints hold the reference model"},
    incidental_options=("precompute_ref_log_probs", "precompute_ref_batch_size"),
)
