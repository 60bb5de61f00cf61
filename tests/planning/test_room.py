"""How a rank spends its spare memory, and what that does to a step's micro-batches and traffic."""

from dataclasses import replace
from itertools import product

import pytest

from mnlaunch.planning import traffic
from mnlaunch.planning.batches import micro_batches
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.lengths import Lengths
from mnlaunch.planning.memory import device_memory
from mnlaunch.planning.room import GPU_SHARE, Room, room_for
from tests.planning.jobs import setup_of

TP_8 = {"parallel": {"tp": 8}}
INSTRUCTIONS = Lengths(mean=178, longest=719)


@pytest.mark.parametrize(("engine", "method"), list(product(("deepspeed", "fsdp2"), ("sft", "dpo"))))
def test_whatever_is_spent_leaves_a_quarter_of_the_device(tmp_path, engine, method):
    rooms = set()
    for tp, stage, recomputes in product((1, 8), (2, 3), (False, True)):
        parallel = {"engine": engine, "tp": tp, "zero_stage": stage}
        train = {"activation_checkpointing": recomputes, "max_length": 256}
        setup = setup_of(tmp_path, method=method, parallel=parallel, train=train, batch={"global": 2048})
        for gibibytes in (8, 16, 24, 40, 80, 141):
            room = room_for(setup, gibibytes * GIB)
            rooms.add(room)
            assert room == Room() or device_memory(room.spent_in(setup)).total <= GPU_SHARE * gibibytes * GIB
    assert {Room(), Room(32768, True, True)} < rooms


def test_llama_8b_at_tp_8_gathers_and_reduces_once_a_step(tmp_path):
    assert room_for(setup_of(tmp_path, **TP_8), 80 * GIB) == Room(32768, keeps_gathered=True, reduces_once=True)


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({"batch": {"micro": 1}}, Room(0, True, True)),
        ({"batch": {"balance": "off"}}, Room(0, True, True)),
        ({"batch": {"global": 2, "micro": 1}}, Room(0, True, False)),
        ({"batch": {"global": 8}}, Room(4 * 4096, True, False)),
        ({"parallel": {"tp": 8, "zero_stage": 2}}, Room(32768, False, True)),
        ({"parallel": {"tp": 8, "zero_stage": 1}}, Room(32768, False, False)),
        ({"parallel": {"tp": 8, "offload": "optimizer"}}, Room(32768, False, False)),
        ({"train": {"neftune_noise_alpha": 5}}, Room(0, True, True)),
        ({"method": "dpo", "train": {"loss_type": "aot"}}, Room(0, True, True)),
        ({"config": {"model_type": "unheard-of"}}, Room()),
    ],
)
def test_memory_goes_only_to_what_the_job_can_use(tmp_path, sections, expected):
    assert room_for(setup_of(tmp_path, **(TP_8 | sections)), 80 * GIB) == expected


def test_rows_of_any_length_are_still_joined_but_nothing_is_kept(tmp_path):
    setup = setup_of(tmp_path, {"max_position_embeddings": 1 << 20}, train={"max_length": None})
    assert room_for(setup, 80 * GIB) == Room(tokens=32768)
    assert room_for(replace(setup, seen_lengths=INSTRUCTIONS), 80 * GIB) == Room(8 * 719, keeps_gathered=True)


@pytest.mark.parametrize("sections", [{"script": "train.py"}, {"train": {"attn_implementation": "eager"}}])
def test_full_logits_and_attention_scores_leave_room_for_fewer_tokens(tmp_path, sections):
    stock = setup_of(tmp_path, **TP_8)
    hungrier = replace(setup_of(tmp_path, **TP_8, **sections), trainer_balances=True)
    assert 0 < room_for(hungrier, 32 * GIB).tokens < room_for(stock, 32 * GIB).tokens


@pytest.mark.parametrize(
    ("batch", "number", "times_the_ideal"),
    [({"balance": "off"}, 8, 2.8), ({"balance": "off", "micro": 8}, 1, 4.0), ({"micro": 1}, 2, 1), ({}, 1, 1)],
)
def test_a_step_waits_for_its_slowest_rank_unless_it_is_balanced(tmp_path, batch, number, times_the_ideal):
    setup = replace(setup_of(tmp_path, batch=batch), seen_lengths=INSTRUCTIONS)
    batches = micro_batches(room_for(setup, 80 * GIB).spent_in(setup))
    assert batches.number == number
    assert batches.number * batches.tokens / (8 * 178) == pytest.approx(times_the_ideal, abs=0.05)


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2"])
def test_once_a_step_sends_the_weights_and_the_gradients_once(tmp_path, engine):
    setup = setup_of(tmp_path, parallel={"engine": engine}, batch={"micro": 1})
    model_bytes = 2 * setup.model.parameters
    once = traffic.between_nodes(Room(0, True, True).spent_in(setup))
    assert once == pytest.approx(2 * model_bytes * 15 / 16, rel=1e-3)
    assert traffic.between_nodes(setup) > 8 * once
