"""Runs `verify` on each causal-LM family that has a TP plan, and writes the table in docs/families.md.

    python -m scripts.verify_families [MODEL_TYPE ...]

The families share the tests' four ranks, so it needs what those need: root, for two network namespaces.
"""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mnlaunch.families.catalog import family_named, tested_family
from mnlaunch.families.recorded import recorded
from mnlaunch.findings import Failure
from mnlaunch.job.load import job_from
from mnlaunch.validation.validate import job_findings
from mnlaunch.verify.shrinking import shrink
from mnlaunch.verify.trial import Trial
from scripts.record_families import default_configs
from tests.support.real_runs import own_pool

PAGE = Path(__file__).parent.parent / "docs/families.md"
START = "<!-- generated: start -->\n"
END = "<!-- generated: end -->\n"
HEADER = "| Model type | Split by | tp 2 x dp 2, ZeRO-3 | tp 4, ZeRO-1 |\n|---|---|---|---|\n"
LAYOUTS = ({"tp": 2, "zero_stage": 3}, {"tp": 4, "zero_stage": 1})
UNKNOWN = "its default config builds no model here. `check` only warns, and `plan` offers no TP"
HEADS = 6
KV_HEADS = 3  # uneven at tp 2, and shared at tp 4


def candidates():
    """Each model type that has a TP plan or a description, with its default config."""
    for model_type, config in default_configs():
        text = config.get_text_config()
        is_causal_lm = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or family_named(model_type).language_models
        if is_causal_lm and (text.base_model_tp_plan or tested_family(model_type, text.model_type)):
            yield model_type, config


def awkward(config):
    """A tiny version of the config, with heads and a vocabulary that do not divide evenly among the ranks."""
    small = shrink(config, tp=2)
    text = small.get_text_config()
    text.hidden_size = text.hidden_size // text.num_attention_heads * HEADS
    text.num_attention_heads = HEADS
    if hasattr(text, "num_key_value_heads"):
        text.num_key_value_heads = HEADS if hasattr(text, "kv_lora_rank") else KV_HEADS
    if text.vocab_size % 2 == 0:
        text.vocab_size += 1
    text.pad_token_id = None
    return shrink(small, tp=2)  # for the sizes that follow from the heads


def trial_of(config, folder):
    """The tiny job that `verify` would train for this model type."""
    awkward(config).save_pretrained(folder / "config")
    family = tested_family(config.model_type, config.get_text_config().model_type)
    parallel = {"tp": 2, "sequence_parallel": bool(family and family.sequence_parallel_layers)}
    train = {"model_name_or_path": str(folder / "config"), "dataset_name": "unused.jsonl"}
    return Trial.of(job_from({"parallel": parallel, "train": train}), folder)


def outcome(pool, trial, layout):
    """Trains on one layout, and returns the table's cell."""
    shutil.rmtree(trial.folder / "layout", ignore_errors=True)
    job = trial.job | {"cluster": {"device": "cpu"}, "parallel": trial.job["parallel"] | layout}
    if not trial.has_routers:  # whose loss depends on the micro-batch
        job["batch"] = job["batch"] | {"micro": layout["tp"]}
    sized = job | {"cluster": {"device": "cpu", "nodes": 2, "procs_per_node": 2}}
    if any(finding.code == "tp-unsupported" for finding in job_findings(job_from(sized))):
        return "refused before the queue"
    try:
        pool.run(job, timeout=240)
    except (Failure, pytest.fail.Exception) as problem:
        print(problem, file=sys.stderr)
        return "FAILS"
    differences, findings = trial.compare()
    largest = f"{max(differences.loss, differences.weights):.0e}"
    return f"FAILS: {largest}" if findings else largest


def row_of(pool, config, folder):
    """A model type's row of the table. Each figure is the largest difference in a loss or a weight."""
    family = tested_family(config.model_type, config.get_text_config().model_type)
    start = f"| `{config.model_type}` | {'its description' if family else 'its TP plan'} |"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            trial = trial_of(config, folder)
            trial.train_reference()
    except Exception as problem:  # whatever a model's own code raises
        print(repr(problem), file=sys.stderr)
        return f"{start} FAILS in one process | |"
    return f"{start} {' | '.join(outcome(pool, trial, layout) for layout in LAYOUTS)} |"


def read_rows():
    """The page's rows for the types that are split, by model type."""
    _, table, _ = _parts()
    return {match[1]: match[0] for match in re.finditer(r"^\| `(\S+)` \|.*", table, re.M)}


def _parts():
    """The page's text before, inside and after the generated part."""
    before, _, rest = PAGE.read_text().partition(START)
    table, _, after = rest.partition(END)
    return before, table, after


def write_page(rows, refusals):
    """Rewrites the generated part of the page. `refusals` has the reason for each type that is not split."""
    by_reason = {}
    for model_type, reason in refusals.items():
        by_reason.setdefault(reason, []).append(f"`{model_type}`")
    accepted = "".join(f"{rows[name]}\n" for name in sorted(rows))
    refused = "".join(f"| {reason.replace('*', 'N')} | {', '.join(names)} |\n" for reason, names in by_reason.items())
    before, _, after = _parts()
    tables = f"{HEADER}{accepted}\n| Refused under TP, since | Model types |\n|---|---|\n{refused}"
    PAGE.write_text(f"{before}{START}{tables}{END}{after}")


def sorted_out(configs):
    """The types that `plan` offers TP for, and why it refuses the others."""
    accepted = []
    refusals = {}
    unknown = {}
    for name in configs:
        record = recorded(name)
        if not record:
            unknown[name] = UNKNOWN
        elif record.refusal:
            refusals[name] = record.refusal
        else:
            accepted.append(name)
    return accepted, refusals | unknown


def main(wanted):
    configs = dict(candidates())
    accepted, refusals = sorted_out(configs)
    unknown = set(wanted) - set(accepted)
    if unknown:
        sys.exit(f"Not among the model types that are split: {', '.join(sorted(unknown))}")
    rows = {name: row for name, row in read_rows().items() if name in accepted}
    with own_pool() as (pool, scratch):
        for name in wanted or accepted:
            rows[name] = row_of(pool, configs[name], scratch / name)
            print(rows[name], flush=True)
            write_page(rows, refusals)
    sys.exit(any("FAILS" in row for row in rows.values()))


if __name__ == "__main__":
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TQDM_DISABLE": "1"}
    main(sys.argv[1:])
