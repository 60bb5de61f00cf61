"""What the device saw, for the test to read: a file of JSON lines for each process, in $SIMULATED_CUDA_LOG."""

import json
import os
import traceback

_STACK_DEPTH = 14


def write(kind, text):
    frames = [frame for frame in traceback.extract_stack() if not _is_plumbing(frame.filename)]
    stack = "".join(traceback.format_list(frames[-_STACK_DEPTH:]))
    event = {"kind": kind, "text": text, "rank": os.environ.get("RANK"), "stack": stack}
    with open(f"{os.environ['SIMULATED_CUDA_LOG']}/{os.getpid()}.jsonl", "a") as log:
        log.write(json.dumps(event) + "\n")


def _is_plumbing(filename):
    return filename.startswith(("<frozen", os.path.dirname(__file__))) or filename.endswith("nn/modules/module.py")
