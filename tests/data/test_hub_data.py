"""A run keeps the commit of a hub data set, and its downloaded rows stay intact."""

import shutil

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants, hf_api

from mnlaunch.data import downloads
from mnlaunch.data.revisions import PINS
from mnlaunch.findings import Failure
from tests.support.data import load
from tests.support.data_hub import NAME, DataHub


@pytest.fixture
def hub(tmp_path, data_cache, monkeypatch):
    """The libraries have read their variables already, so their settings are replaced one by one."""
    with DataHub(tmp_path / "home") as server:
        address = server.env["HF_ENDPOINT"]
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for owner, name, value in [
            (constants, "ENDPOINT", address),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub")),
            (constants, "HF_HUB_OFFLINE", False),
            (constants, "HF_HUB_DISABLE_XET", True),
            (hf_api.api, "endpoint", address),
            (datasets.config, "HF_ENDPOINT", address),
            (datasets.config, "HF_HUB_OFFLINE", False),
            (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # these two go to other hosts
            (datasets.config, "USE_PARQUET_EXPORT", False),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache/downloads"),
        ]:
            monkeypatch.setattr(owner, name, value)
        yield server
    HfFileSystem.clear_instance_cache()


def texts(name=NAME, **options):
    return [row["text"] for row in load(name, **options)[0]]


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_keeps_its_commit_and_a_new_run_gets_the_newest(hub, tmp_path, monkeypatch, streaming):
    monkeypatch.setattr(downloads, "FRESH_SECONDS", 0)
    hub.commit("a", "b")
    assert texts(output_dir=tmp_path / "run", dataset_streaming=streaming) == ["a", "b"]
    hub.commit("c")
    shutil.rmtree(tmp_path / "cache")  # as on another node

    assert texts(output_dir=tmp_path / "run", dataset_streaming=streaming) == ["a", "b"]
    assert texts(output_dir=tmp_path / "new", dataset_streaming=streaming) == ["c"]
    (tmp_path / "run/checkpoint-5").mkdir()
    assert texts(output_dir=tmp_path / "branch", resume_from_checkpoint=f"{tmp_path}/run/checkpoint-5") == ["a", "b"]


def test_a_job_names_its_own_revision(hub):
    first = hub.commit("a", "b")
    hub.commit("c")
    assert texts(None, datasets=[{"path": NAME, "revision": first, "split": "train[1:]"}]) == ["b"]
    with pytest.raises(Failure, match="no revision v9"):
        texts(None, datasets=[{"path": NAME, "revision": "v9"}])


def test_the_hub_is_asked_once_and_not_needed_with_a_warm_cache(hub, tmp_path, monkeypatch):
    commit = hub.commit("a")
    assert texts() == ["a"]
    hub.requests.clear()
    assert texts() == ["a"]

    monkeypatch.setattr(downloads, "FRESH_SECONDS", 0)
    go_offline(monkeypatch)
    assert texts(output_dir=tmp_path / "run") == ["a"]
    assert commit in (tmp_path / "run" / PINS).read_text()
    assert not hub.requests


def test_another_commit_in_the_cache_does_not_stand_in(hub, tmp_path, monkeypatch):
    hub.commit("a")
    texts(output_dir=tmp_path / "run")
    shutil.rmtree(tmp_path / "cache")
    hub.commit("b")
    texts()
    go_offline(monkeypatch)
    with pytest.raises(Failure, match="the cache has only"):
        texts(output_dir=tmp_path / "run")


@pytest.mark.parametrize("harm", ["edited", "purged"])
def test_downloaded_rows_are_made_again(hub, tmp_path, harm):
    hub.commit("right")
    texts()
    (table,) = (tmp_path / "cache").rglob("*.arrow")
    table.write_bytes(table.read_bytes().replace(b"right", b"wrong"))
    if harm == "purged":
        for path in list((tmp_path / "cache").rglob("*")):
            if not path.is_dir() and path.name != "dataset_info.json":
                path.unlink()
    assert texts() == ["right"]


def test_damaged_pins_are_named(hub, tmp_path):
    (tmp_path / PINS).parent.mkdir()
    (tmp_path / PINS).write_text("")
    with pytest.raises(Failure, match="data-revisions"):
        texts(output_dir=tmp_path)
