"""Times the hashing of a 70B model and a checkpoint's checksums, and measures the memory of `export`.

python -m benchmarks.checkpoints [FOLDER]    # needs 6 GB of disk there
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from mnlaunch.artifacts.fingerprints import Fingerprint, full_hash
from mnlaunch.artifacts.known_hashes import FileVersion, KnownHashes
from mnlaunch.artifacts.manifest import describe
from mnlaunch.compat.transformers.hub_kernels import make_opt_in

# Llama 3 70B.
HIDDEN = 8192
MLP = 28672
KV = 1024
VOCABULARY = 128256
LAYERS = 80
FILE_BYTES = 5e9

# Exports an adapter, and prints its resident bytes after the imports and at the peak.
_EXPORT = """
import sys
from pathlib import Path
import psutil
from transformers import LlamaForCausalLM
from mnlaunch.export import merge, model, request
before = psutil.Process().memory_info().rss
model.write_model(request.Request.of(Path(sys.argv[1]), Path(sys.argv[2]), shard_size=sys.argv[3]), lambda _: None)
print(before, 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]))
"""


def sparse_model(folder: Path) -> list[Path]:
    """Writes safetensors files of the model's size in bf16. Their tensors are holes, which take no room on disk."""
    layer = [HIDDEN * size for size in (1, 1, HIDDEN, HIDDEN, KV, KV, MLP, MLP, MLP)]
    sizes = [2 * count for count in (HIDDEN * VOCABULARY, *layer * LAYERS, HIDDEN, HIDDEN * VOCABULARY)]
    files = []
    while sizes:
        tensors = {}
        end = 0
        while sizes and end + sizes[-1] <= FILE_BYTES:
            name = f"tensor.{len(sizes)}"
            start = end
            end += sizes.pop()
            tensors[name] = {"data_offsets": [start, end]}
        header = json.dumps(tensors).encode()
        file = folder / f"model-{len(files)}.safetensors"
        file.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(file, 8 + len(header) + end)
        files.append(file)
    return files


def time_first_start(folder: Path) -> None:
    """Prints how fast a real file of two pieces, 4.3 GB, is hashed, and how long the model would take at that rate."""
    file = folder / "weights"
    block = os.urandom(1 << 24)
    with file.open("wb") as written:
        for _ in range(256):
            written.write(block)
        os.fsync(written.fileno())
        os.posix_fadvise(written.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    for place in ("on disk", "in the page cache"):
        began = time.perf_counter()
        cpu_began = time.process_time()
        full_hash(file)
        gigabytes = file.stat().st_size / 1e9
        rate = gigabytes / (time.perf_counter() - began)
        cpu_rate = gigabytes / (time.process_time() - cpu_began)
        print(f"hashing {place}: {rate:.2f} GB/s, {cpu_rate:.2f} GB a CPU second; 141 GB would take {141 / rate:.0f} s")
    file.unlink()


def time_restart(folder: Path) -> None:
    """Prints how long the model's fingerprints take once its hashes are known, and how much they read."""
    files = sparse_model(folder)
    memory = KnownHashes(folder / "hashes")
    for file in files:
        memory.put(FileVersion.of(file).identity, "the hash from a first start")
    before = psutil.Process().io_counters()
    began = time.perf_counter()
    for file in files:
        Fingerprint.of_file(file, whole=False)
        memory.hash(file)
    seconds = time.perf_counter() - began
    after = psutil.Process().io_counters()
    megabytes = (after.read_chars - before.read_chars) / 1e6
    print(
        f"restart with {sum(file.stat().st_size for file in files) / 1e9:.0f} GB in {len(files)} files: "
        f"{seconds:.1f} s, {megabytes:.0f} MB, {after.read_count - before.read_count} reads"
    )
    for file in files:
        file.unlink()


def measure_export(folder: Path) -> None:
    """Prints the speed of checksums, and the memory that merging an adapter into a 2.2 GB model takes."""
    make_opt_in()  # or importing PEFT asks the hub for a kernel
    import peft
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from mnlaunch.verify import tiny

    tiny.write_model(tiny.llama(), folder / "base")  # for its tokenizer
    config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_key_value_heads=4)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(folder / "base")
    model.name_or_path = str(folder / "base")
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter", save_embedding_layers=False)
    del model

    began = time.perf_counter()
    size = sum(entry["size"] for entry in describe(folder / "base").values())
    print(f"checksums of {size / 1e9:.1f} GB in the page cache: {size / 1e9 / (time.perf_counter() - began):.1f} GB/s")
    command = [sys.executable, "-c", _EXPORT, str(folder / "adapter"), str(folder / "out"), "300MB"]
    before, peak = map(int, subprocess.run(command, check=True, capture_output=True, timeout=900).stdout.split())
    print(f"export in 300 MB shards: {before / 1e6:.0f} MB after imports, {(peak - before) / 1e6:.0f} MB more at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        time_first_start(Path(scratch))
        time_restart(Path(scratch))
        measure_export(Path(scratch))
