"""A DPO job's options are TRL's, and what TRL would refuse on the nodes is refused before the queue."""

import inspect
import re

import pytest

from mnlaunch.configs.accelerate import script_flags
from mnlaunch.findings import UsageError
from mnlaunch.job.load import job_from, layout_of
from mnlaunch.methods import dpo
from mnlaunch.validation.validate import validate


def job_with(train, method="dpo", **sections):
    return job_from({"method": method, "train": {"model_name_or_path": "m", "dataset_name": "d", **train}, **sections})


@pytest.mark.parametrize(
    ("train", "verdict"),
    [
        ({"packing": True}, "not an option of TRL's DPO.*set `method: sft`"),
        ({"bta": 0.1}, "did you mean beta"),
        ({"beta": 0}, "above 0"),
        ({"loss_type": "Sigmod"}, "did you mean sigmoid"),
        ({"loss_type": []}, "is empty"),
        ({"loss_weights": ["heavy"]}, "a list of numbers"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": 1}, "one weight for each loss"),
        ({"f_divergence_type": "kl"}, "f_divergence_type has 'kl'"),
        ({"f_divergence_type": "forward_kl", "loss_type": "apo_zero"}, "must be reverse_kl"),
        ({"loss_type": "exo_pair"}, "needs label_smoothing"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "less than 0.5"),
        ({"loss_type": "aot", "use_weighting": True}, "sort the pairs"),
        ({"sync_ref_model": True, "use_peft": True}, "with use_peft there is none"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "there is none"),
        ({"precompute_ref_log_probs": True, "dataset_streaming": True}, "streamed"),
        ({"use_peft": True, "lora_target_modules": ["lm_head"]}, "adapter on lm_head"),
    ],
)
def test_is_refused(train, verdict):
    with pytest.raises(UsageError, match=f"(?s){verdict}") as refusal:
        validate(job_with(train))
    assert len(refusal.value.findings) == 1


def test_an_option_of_dpo_in_an_sft_job_names_the_method():
    with pytest.raises(UsageError, match="set `method: dpo`"):
        job_with({"beta": 0.1}, "sft")


def test_an_encoder_decoder_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5", "is_encoder_decoder": true}')
    with pytest.raises(UsageError, match="DPO trains decoders"):
        validate(job_with({"model_name_or_path": str(tmp_path)}))


def test_the_losses_and_divergences_are_trls():
    import trl

    source = inspect.getsource(trl.DPOTrainer._compute_loss)
    assert set(re.findall(r'loss_type == "(\w+)"', source)) | {"udpo"} == set(dpo.LOSSES)  # TRL 1.17 lacks udpo
    assert set(re.findall(r'f_divergence_type == "(\w+)"', source)) == set(dpo.DIVERGENCES)


def test_the_options_reach_the_ranks(tmp_path):
    from mnlaunch.training.options import parse_flags

    train = {"beta": "5e-2", "loss_type": ["ipo", "sft"], "loss_weights": [1, "2e-1"], "output_dir": str(tmp_path)}
    job = job_with(train, "DPO", precision="fp32")
    assert validate(job) == []
    args = parse_flags(script_flags(job, layout_of(job, 1, 1))).training
    assert (args.beta, args.loss_type, args.loss_weights) == (0.05, ["ipo", "sft"], [1, 0.2])
