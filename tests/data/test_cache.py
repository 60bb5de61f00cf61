"""One process fills a folder of the cache, and no other waits in vain. What is damaged is made again."""

import errno
import fcntl
import multiprocessing
import os
import time

import pytest

from mnlaunch.artifacts import known_hashes
from mnlaunch.data import cache as cache_module
from mnlaunch.data.cache import Cache
from mnlaunch.findings import Failure
from tests.support.data import chat

FORK = multiprocessing.get_context("fork")


def write(folder):
    (folder / "file").write_text("whole")


def test_of_several_processes_one_fills(tmp_path):
    def fill(folder):
        (tmp_path / f"filled-{os.getpid()}").touch()
        time.sleep(0.3)
        write(folder)

    def read():
        assert (Cache(tmp_path / "cache").folder("a", fill) / "file").read_text() == "whole"

    processes = [FORK.Process(target=read) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(list(tmp_path.glob("filled-*"))) == 1


@pytest.mark.parametrize("killed", [True, False])
def test_a_filler_that_dies_or_hangs_leaves_nothing_half_done(tmp_path, monkeypatch, killed):
    started = FORK.Event()

    def hang(folder):
        (folder / "file").write_text("half")
        started.set()
        time.sleep(120)

    other = FORK.Process(target=Cache(tmp_path).folder, args=("a", hang))
    other.start()
    try:
        assert started.wait(60)
        if killed:
            other.kill()
        else:
            monkeypatch.setattr(cache_module, "IDLE_SECONDS", 0.2)
        assert (Cache(tmp_path).folder("a", write) / "file").read_text() == "whole"
    finally:
        other.kill()
        other.join()


def test_storage_without_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert (Cache(tmp_path).folder("a", write) / "file").exists()


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Failure, match="HF_DATASETS_CACHE"):
        Cache(tmp_path / "file/cache").folder("a", write)


def test_a_remembered_digest_follows_an_edit_that_keeps_size_and_date(tmp_path, monkeypatch):
    monkeypatch.setattr(known_hashes, "REMEMBERED_BYTES", 0)
    monkeypatch.setattr(known_hashes, "SETTLED_SECONDS", 0)
    digests = set()
    for text in ("one", "two"):
        time.sleep(0.02)  # a tick of the file system's clock
        (tmp_path / "data").write_text(text)
        os.utime(tmp_path / "data", (0, 0))
        digests.add(Cache(tmp_path / "cache").digest(tmp_path / "data"))
    assert len(digests) == 2


def zero_a_block(files):
    time.sleep(0.02)  # a tick of the file system's clock
    for path in files:
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(bytes(min(16 << 10, path.stat().st_size // 4)))


def remove(files):
    for path in files:
        path.unlink()


@pytest.mark.parametrize(
    ("harm", "pattern"),
    [
        (zero_a_block, "tokens-*/tokens.arrow"),
        (zero_a_block, "*/*"),
        (remove, "*/*"),
        (remove, "tokens-*/report.json"),
    ],
)
def test_a_damaged_or_purged_cache_is_filled_again(data, data_cache, monkeypatch, harm, pattern):
    monkeypatch.setattr(known_hashes, "REMEMBERED_BYTES", 1000)
    rows = [chat(number) for number in range(50)]

    def tokens():
        return [prepared.rows.to_dict() for prepared in data.preview(rows).splits.values()]

    expected = tokens()
    files = list(data_cache.glob(pattern))
    assert files
    harm(files)
    assert tokens() == expected


def test_what_has_not_been_used_for_a_month_is_pruned(tmp_path):
    def use(names, using, done):
        for name in names:
            Cache(tmp_path).folder(name, write)
        using.set()
        done.wait(60)

    using, done, at_once = FORK.Event(), FORK.Event(), FORK.Event()
    at_once.set()
    ended = FORK.Process(target=use, args=(["unused", "used-again"], FORK.Event(), at_once))
    ended.start()
    ended.join(60)
    running = FORK.Process(target=use, args=(["of-a-long-job"], using, done))
    running.start()
    try:
        assert using.wait(60)
        Cache(tmp_path).hashes.put("old", "hash")
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, time.time() - 31 * 24 * 3600))
        ended = FORK.Process(target=use, args=(["used-again"], FORK.Event(), at_once))
        ended.start()
        ended.join(60)
        Cache(tmp_path).folder("new", write)
    finally:
        done.set()
        running.join(60)

    assert sorted(os.listdir(tmp_path)) == ["hashes", "new", "new.lock", "of-a-long-job", "used-again"]
    assert not os.listdir(tmp_path / "hashes")
