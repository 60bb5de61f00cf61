"""The ranks' batches hold one process's rows of each step, once each."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from mnlaunch.training.length_groups import for_all_ranks
from mnlaunch.training.mesh import Axis
from mnlaunch.training.sampler import LoaderPlan, counted, exact_loader, shard_loader
from mnlaunch.training.trainers.own_loss import _ignores_label_count

LENGTHS = st.lists(st.integers(1, 50), min_size=1, max_size=70)


def trainer_with(global_batch, micro, log_history=()):
    return SimpleNamespace(
        args=SimpleNamespace(seed=5, per_device_train_batch_size=micro, dataloader_persistent_workers=False),
        state=SimpleNamespace(log_history=log_history),
        get_total_train_batch_size=lambda _args: global_batch,
    )


@given(LENGTHS, st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_rebalanced_steps_have_the_rows_of_one_process(lengths, dp, accumulation, drop_last):
    global_batch = 2 * dp * accumulation
    stock = BatchRebalanceSampler(lengths, global_batch, 1, 1, drop_last=drop_last)
    loader = DataLoader(
        range(len(lengths)), batch_sampler=for_all_ranks(stock, trainer_with(global_batch, 2)), collate_fn=list
    )

    steps = [[] for _ in stock]
    for rank in range(dp):
        mesh = SimpleNamespace(device=torch.device("cpu"), batch=Axis(dp, rank, None))
        own = exact_loader(shard_loader(loader, mesh, LoaderPlan(0, 0, accumulation, True), False))
        batches = [counted(item) for item in own] if len(own) else []
        assert len(batches) == len(own)
        for index, (rows, real) in enumerate(batches):
            steps[index // accumulation] += rows[:real]
    assert list(map(sorted, steps)) == list(map(sorted, stock))


@given(LENGTHS, st.lists(st.integers(0, 2), min_size=3, max_size=3))
def test_length_groups_are_those_of_one_process_in_any_epoch(lengths, evaluations):
    stock = LengthGroupedSampler(8, lengths=lengths)
    torch.manual_seed(5)
    orders = []
    history = []
    for epoch, count in enumerate(evaluations):
        orders.append([int(row) for row in DataLoader(range(len(lengths)), sampler=stock)])
        for _ in range(count):
            list(DataLoader([0]))
            history.append({"eval_runtime": 1.0, "epoch": epoch + 1})

    ours = for_all_ranks(LengthGroupedSampler(2, lengths=lengths), trainer_with(8, 2, history))
    for epoch in (2, 0, 1):  # as after a resume
        ours.set_epoch(epoch)
        assert list(ours) == orders[epoch]


def test_a_loss_is_taken_for_a_mean_only_if_it_cannot_have_read_the_count():
    def mean(self, model, inputs, return_outputs=False, num_items_in_batch=None, **kwargs):
        return model(**inputs, num_items_in_batch=None).loss

    def summed(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model / num_items_in_batch

    def passed_on(self, model, inputs, **more):
        return model(**more)

    def in_a_closure(self, model, inputs, num_items_in_batch=None):
        return lambda: num_items_in_batch

    assert [_ignores_label_count(each) for each in (mean, summed, passed_on, in_a_closure)] == [
        True,
        False,
        False,
        False,
    ]
