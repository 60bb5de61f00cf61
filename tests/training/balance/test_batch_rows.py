"""A batch is taken apart only where its rows, put together again, have the same loss."""

import pytest
import torch

from mnlaunch.training.balance.rows import Row, padded, rows_of

IDS = torch.tensor([[5, 6, 7, 8], [9, 3, 0, 0]])
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
EXAMPLES = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
PAIRS = {
    "input_ids": IDS,
    "attention_mask": MASK,
    "completion_mask": torch.tensor([[0, 1, 1, 1], [0, 1, 0, 0]]),
    "ref_chosen_logps": torch.tensor([-1.25]),
    "ref_rejected_logps": torch.tensor([-7.1]),
}
PACK = {
    "input_ids": torch.tensor([[5, 6, 7, 9, 3, 0]]),
    "labels": torch.tensor([[-100, 6, 7, -100, 3, -100]]),
    "position_ids": torch.tensor([[0, 1, 2, 0, 1, 0]]),
    "cu_seq_lens_q": torch.tensor([0, 3, 5, 6]),
}


@pytest.mark.parametrize("batch", [EXAMPLES, PAIRS], ids=["examples", "pairs"])
def test_rows_that_were_sent_to_another_rank_make_the_same_batch(batch):
    received = [Row.decoded(row.encoded(), row.lengths) for row in rows_of(batch)]
    torch.testing.assert_close(padded(received), batch, atol=0, rtol=0)


def test_a_pack_is_one_row_and_a_padding_free_batch_one_for_each_example():
    assert [row.lengths for row in rows_of(PACK)] == [[5]]
    assert [row.lengths for row in rows_of(PACK, splits_packs=True)] == [[3], [2]]


LEFT_ALONE = {
    "padded on the left": {key: value.flip(1) for key, value in EXAMPLES.items()},
    "labels on the padding": EXAMPLES | {"labels": IDS},
    "an empty row": EXAMPLES | {"attention_mask": MASK * torch.tensor([[1], [0]]), "labels": IDS * 0 - 100},
    "an image": EXAMPLES | {"pixel_values": torch.zeros(2, 3)},
    "positions of its own": EXAMPLES | {"position_ids": IDS},
    "a mask of its own": EXAMPLES | {"attention_mask": torch.ones(2, 1, 4, 4, dtype=torch.long)},
    "a class for each row": EXAMPLES | {"labels": torch.tensor([0, 1])},
    "a label across a pack's border": PACK | {"labels": PACK["input_ids"]},
    "no mapping": [IDS],
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_other_batches_are_left_alone(name):
    assert rows_of(LEFT_ALONE[name]) is None
