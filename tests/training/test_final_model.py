"""A model that is saved outside a checkpoint appears whole, and takes nobody's files. Also which checkpoints go."""

import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.artifacts import results
from mnlaunch.artifacts.manifest import Manifest
from mnlaunch.training.checkpoint import final_model, model_card
from mnlaunch.training.checkpoint.store import surplus

SHARDED = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
BESIDE = ["config.json", "tokenizer.json"]


def arguments(folder):
    return SimpleNamespace(should_save=True, process_index=0, output_dir=str(folder))


def write(folder, names, text):
    for name in names:
        (folder / name).write_text(text)


def save(folder, names, text):
    with final_model.all_or_nothing(folder, arguments(folder)) as staging:
        write(staging, names, text)


def contents(paths):
    return {path.name: path.read_text() for path in paths}


def kept(folder):
    return contents(folder.glob("mnlaunch/replaced-*/*"))


@pytest.mark.parametrize("earlier", [[], ["model.safetensors"], SHARDED], ids=["none", "one-file", "sharded"])
@pytest.mark.parametrize("weights", [["model.safetensors"], SHARDED], ids=["one-file", "sharded"])
def test_a_save_that_is_cut_anywhere_leaves_one_whole_model_or_none(tmp_path, monkeypatch, earlier, weights):
    old, new = dict.fromkeys(earlier + BESIDE, "old"), dict.fromkeys(weights + BESIDE, "new")
    write(tmp_path, old, "old")
    seen = []

    def watched(change):
        def change_and_look(*paths):
            change(*paths)
            seen.append(contents(results.final_model(tmp_path)))

        return change_and_look

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    save(tmp_path, new, "new")
    assert len(seen) > len(new) and seen[-1] == new and all(model in ({}, old, new) for model in seen)
    assert kept(tmp_path) == old
    assert {path.name for path in tmp_path.iterdir()} == {*new, "mnlaunch"}


def test_every_file_is_synced_before_the_weights_get_their_name(tmp_path, monkeypatch):
    synced = []

    def note(descriptor):
        synced.append((Path(os.readlink(f"/proc/self/fd/{descriptor}")).name, bool(results.final_model(tmp_path))))

    monkeypatch.setattr(os, "fsync", note)
    save(tmp_path, SHARDED + BESIDE, "new")
    assert {(name, False) for name in SHARDED + BESIDE} <= set(synced)
    assert synced[-2:] == [(tmp_path.name, False), (tmp_path.name, True)]


def test_a_save_that_fails_changes_nothing(tmp_path):
    save(tmp_path, ["model.safetensors"], "old")
    with pytest.raises(OSError, match="full"), final_model.all_or_nothing(tmp_path, arguments(tmp_path)) as staging:
        write(staging, ["model.safetensors"], "half")
        raise OSError("full")
    assert contents(tmp_path.iterdir()) == {"model.safetensors": "old"}


def test_a_script_replaces_its_own_save_but_not_a_file_that_was_edited_since(tmp_path):
    save(tmp_path, SHARDED + BESIDE, "first")
    write(tmp_path, ["config.json"], "edited")
    save(tmp_path, ["model.safetensors", *BESIDE], "second")
    assert contents(results.final_model(tmp_path)) == dict.fromkeys(["model.safetensors", *BESIDE], "second")
    assert kept(tmp_path) == {"config.json": "edited"}


def test_an_adapter_leaves_the_base_model_in_its_folder(tmp_path):
    write(tmp_path, ["model.safetensors", *BESIDE], "base")
    save(tmp_path, ["adapter_model.safetensors", "adapter_config.json"], "adapter")
    assert (tmp_path / "model.safetensors").read_text() == "base" and not kept(tmp_path)


def test_a_generated_card_is_replaced_until_it_is_edited(tmp_path):
    card, texts = tmp_path / "README.md", itertools.count()
    trainer = SimpleNamespace(
        args=arguments(tmp_path), create_model_card=lambda: card.write_text(f"card {next(texts)}")
    )
    model_card.spare_users_card(trainer)
    create = trainer.create_model_card
    create()
    create()
    assert card.read_text().startswith("card 1")
    save(tmp_path, ["adapter_model.safetensors", "README.md"], "PEFT's card")
    assert card.read_text().startswith("PEFT's card")

    edited = "Trained for the demo. " + card.read_text()
    card.write_text(edited)
    create()
    save(tmp_path, ["adapter_model.safetensors", "README.md"], "PEFT's card")
    assert card.read_text() == edited


KINDS = {"full": {}, "weights": {"resumable": False}, "interim": {"is_interim": True}}


@given(st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=12), st.sampled_from([None, 1, 2, 3]))
def test_rotation_keeps_the_newest_state_and_the_checkpoints_that_were_asked_for(kinds, limit):
    held = {}
    for step, kind in enumerate(kinds):
        new = Manifest(step=step, **KINDS[kind])
        going = surplus(new, held, limit, best=None, damaged=set())
        held = {step: new} | {step: manifest for step, manifest in held.items() if step not in going}

    asked_for = [step for step, kind in enumerate(kinds) if kind != "interim"][-(limit or len(kinds)) :]
    newest_state = [step for step, kind in enumerate(kinds) if kind != "weights"][-1:]
    assert {*asked_for, *newest_state} <= held.keys()
    assert len(held) <= len(asked_for) + 1
