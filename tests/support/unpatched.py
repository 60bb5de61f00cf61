"""Cases for the pool that train with one of mnlaunch's fixes taken out."""

import contextlib
from unittest import mock


def trained(argv, without):
    from mnlaunch.training import sft

    with mock.patch(without):
        trainer = sft.prepare(argv)
        trainer.train()
        trainer.save_model()


def with_trl_kernel(argv, guarded=False):
    import trl.trainer.utils
    from trl.kernels import ChunkedLogProbFunction

    trl.trainer.utils._ChunkedLogProbFunction = ChunkedLogProbFunction
    with contextlib.nullcontext() if guarded else mock.patch("mnlaunch.training.monitoring.guard.Guard.check_step"):
        trained(argv, without="mnlaunch.compat.trl.scoring.score_heads_with")
