"""A user who cannot write in the home folder, as in a pod that is not root's."""

import os
from pathlib import Path

import pytest

from mnlaunch.cluster import home_cache
from mnlaunch.cluster.home_cache import data_cache_problem, home_cache_environment


@pytest.fixture
def home(tmp_path, monkeypatch):
    """It is read-only. Root may write anywhere, so the kernel's answer is faked."""
    folder = tmp_path / "home"
    folder.mkdir()
    access = os.access

    def as_another_user(path, mode):
        return access(path, mode) and not (mode & os.W_OK and Path(path).is_relative_to(folder))

    monkeypatch.setattr(os, "access", as_another_user)
    monkeypatch.setattr(home_cache, "local_cache_folder", lambda _: tmp_path / "local")
    return folder


def test_the_caches_move_to_local_storage(home, tmp_path):
    assert home_cache_environment({"HOME": str(home)}) == {"XDG_CACHE_HOME": str(tmp_path / "local/home")}
    assert data_cache_problem({"HOME": str(home)}) is None


def test_models_that_the_image_holds_are_still_found(home):
    hub = home / ".cache/huggingface/hub"
    hub.mkdir(parents=True)
    assert home_cache_environment({"HOME": str(home)})["HF_HUB_CACHE"] == str(hub)
    assert "HF_HUB_CACHE" not in home_cache_environment({"HOME": str(home), "HF_HOME": "/cache"})


def test_a_writable_home_and_the_user_s_own_choice_stay(home, tmp_path):
    assert home_cache_environment({"HOME": str(tmp_path)}) == {}
    assert home_cache_environment({"HOME": str(home), "XDG_CACHE_HOME": str(home)}) == {}
