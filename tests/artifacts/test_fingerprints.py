"""What a fingerprint reads, and what it notices."""

import json
import os
import time
from pathlib import Path

import pytest

from mnlaunch.artifacts import fingerprints, known_hashes
from mnlaunch.artifacts.fingerprints import Fingerprint, model_files
from mnlaunch.artifacts.known_hashes import KnownHashes

TENSORS = {"small": 16_384, "large": 3 << 30, "odd": 123_457, "last": 2 << 30}


@pytest.fixture
def shard(tmp_path):
    """A sparse safetensors file of 5 GiB, and where each tensor starts."""
    spans, end = {}, 0
    for name, size in TENSORS.items():
        spans[name], end = {"data_offsets": [end, end + size]}, end + size
    header = json.dumps({"__metadata__": {}, **spans}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + end)
    yield path, {name: 8 + len(header) + span["data_offsets"][0] for name, span in spans.items()}
    path.unlink()


def bytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.parametrize("tensor", TENSORS)
def test_a_change_at_the_middle_of_any_tensor_shows_in_a_few_megabytes(shard, tensor):
    path, starts = shard
    before = bytes_read()
    first = Fingerprint.of_file(path, whole=False)
    assert bytes_read() - before < 4 << 20
    with path.open("r+b") as file:
        file.seek(starts[tensor] + TENSORS[tensor] // 2)
        file.write(b"x")
    assert not first.matches(Fingerprint.of_file(path, whole=False))


def test_one_byte_shows_in_a_file_that_is_read_whole(tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_bytes(bytes(1 << 20))
    first = Fingerprint.of_file(path, whole=True)
    assert first.matches(Fingerprint.of_file(path, whole=False))
    path.write_bytes(bytes(300_000) + b"x" + bytes((1 << 20) - 300_001))
    assert not first.matches(Fingerprint.of_file(path, whole=True))


def test_stored_fingerprints_stay_valid():
    path = Path(__file__).parents[1] / "released/0fc37e3/model/model.safetensors"
    assert Fingerprint.of_file(path, whole=True) == Fingerprint(106936, "acdee1a93cc56fe9", "a33c91286a21a25e")


@pytest.mark.parametrize("header", [b"", b"[]", b'{"a": 1}', b'{"a": {"data_offsets": [-9, 1e400]}}', b"[" * 100_000])
def test_a_broken_header_is_only_bytes(tmp_path, header):
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    assert Fingerprint.of_file(path, whole=False).size == 8 + len(header)


@pytest.mark.parametrize("place", [0, 99_999, 100_000, 250_000])
def test_one_byte_shows_in_any_piece(tmp_path, monkeypatch, place):
    monkeypatch.setattr(fingerprints, "PIECE_BYTES", 100_000)
    content = bytearray(250_001)
    (tmp_path / "a").write_bytes(content)
    content[place] = 1
    (tmp_path / "b").write_bytes(content)
    assert fingerprints.full_hash(tmp_path / "a") != fingerprints.full_hash(tmp_path / "b")


def test_a_file_is_read_once_until_it_is_written_to(tmp_path, monkeypatch):
    monkeypatch.setattr(known_hashes, "SETTLED_SECONDS", 0)
    path = tmp_path / "weights"
    path.write_bytes(bytes(4 << 20))
    os.utime(path, (0, 0))
    first = KnownHashes(tmp_path / "hashes").hash(path)

    before = bytes_read()
    assert KnownHashes(tmp_path / "hashes").hash(path) == first
    assert bytes_read() - before < 1 << 20

    (note,) = (tmp_path / "hashes").iterdir()
    note.write_text(note.read_text().replace(first, "0" * 16))
    assert KnownHashes(tmp_path / "hashes").hash(path) == first

    time.sleep(0.02)  # a tick of the file system's clock
    with path.open("r+b") as file:
        file.write(b"x")
    os.utime(path, (0, 0))
    assert KnownHashes(tmp_path / "hashes").hash(path) != first


def test_a_file_that_could_still_change_within_its_timestamp_is_not_remembered(tmp_path, monkeypatch):
    monkeypatch.setattr(known_hashes, "SETTLED_SECONDS", 600)
    (tmp_path / "weights").write_bytes(bytes(2 << 20))
    KnownHashes(tmp_path / "hashes").hash(tmp_path / "weights")
    assert not (tmp_path / "hashes").exists()


def test_only_the_weights_that_would_be_loaded_count(tmp_path):
    for name in ("config.json", "README.md", "pytorch_model.bin", "a.safetensors", "consolidated.safetensors"):
        (tmp_path / name).touch()
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "a.safetensors"}}')
    names = [path.name for path in model_files(tmp_path)]
    assert names == ["config.json", "model.safetensors.index.json", "a.safetensors"]
