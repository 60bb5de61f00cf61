"""sft/sft.py, with a trap."""

import os

from transformers import TrainerCallback

from mnlaunch.training.sft import load_splits, make_trainer, parse_options, reporting

# isort: split
from trap import Trap

trap = Trap(int(os.environ["RANK"]))


class CountEvents(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        trap.step = state.global_step
        trap.count("step")

    on_substep_end = on_pre_optimizer_step = on_optimizer_step = on_step_end = on_step_begin


with reporting():
    data_args, args, model_args = parse_options()
    train, evaluation = load_splits(data_args, args)
    trainer = make_trainer(args, model_args, train_dataset=train, eval_dataset=evaluation, callbacks=[CountEvents()])
    trainer.train(args.resume_from_checkpoint)
    trainer.save_model()
    trap.spring()
    trainer.end()
