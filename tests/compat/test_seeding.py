"""An adapter starts from the same values, whether TRL loads the model or mnlaunch does."""

from functools import partial

import pytest

from tests.support.families import workload_of


@pytest.mark.slow
def test_a_family_that_draws_numbers_while_it_loads(tmp_path):
    import datasets
    import peft
    import trl

    from mnlaunch.compat.trl.loading import loading_with
    from mnlaunch.training.model.loading import load_mapped, read_config, skeleton_of

    name = str(workload_of("qwen3_5_text", tmp_path).model)
    rows = datasets.Dataset.from_dict({"input_ids": [[5, 6, 7]]})
    args = trl.SFTConfig(str(tmp_path / "out"), use_cpu=True, bf16=False)
    load = partial(load_mapped, options={}, skeleton=skeleton_of(read_config(name, {}), {}))

    def first_values(model):
        trainer = trl.SFTTrainer(
            model, args, train_dataset=rows, peft_config=peft.LoraConfig(target_modules=["q_proj"])
        )
        return next(value for key, value in trainer.model.named_parameters() if "lora_A" in key)

    stock = first_values(name)
    with loading_with("trl:SFTTrainer", load):
        assert first_values(name).equal(stock)
    assert not first_values(load(name)).equal(stock), "loading draws nothing any more, so the patch can go"
