"""One rank of the pool: runs each case that appears in a folder, through the product's own entry points."""

import gc
import itertools
import json
import logging
import os
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from deepspeed.runtime.tensor_parallel import init_utils
from deepspeed.runtime.zero import partition_parameters
from deepspeed.utils import groups
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from mnlaunch.configs.rank import RANK_FILE, RankConfig
from mnlaunch.findings import Failure
from mnlaunch.training import sft
from mnlaunch.training.engines.fsdp2.groups import make_groups
from mnlaunch.training.process import RankProcess, this_rank

IDLE_LIMIT = 3600


def train(argv):
    trainer = sft.prepare(argv)
    trainer.train(trainer.args.resume_from_checkpoint)
    trainer.save_model()


def forget_device_meshes():
    """DTensor's caches take a new mesh for an equal old one, whose groups are gone."""
    from torch.distributed.tensor import _redistribute, debug

    getattr(debug, "_clear_sharding_prop_cache", lambda: None)()
    getattr(_redistribute, "clear_redistribute_planner_cache", lambda: None)()
    _redistribute._gen_transform_infos.cache_clear()


def forget_the_last_case():
    """accelerate and DeepSpeed keep one job's settings for the life of the process."""
    AcceleratorState._reset_state()
    GradientState._reset_state()
    unset_hf_deepspeed_config()  # a case under FSDP2 would take itself to be under the last one's ZeRO-3
    groups.mpu = groups._TENSOR_MODEL_PARALLEL_GROUP = groups._MODEL_PARALLEL_GROUP = None
    groups._DATA_PARALLEL_GROUP = groups._WORLD_GROUP = None
    dist.barrier()
    # Each group has threads that keep polling. NCCL needs all ranks to destroy them in the same order.
    for group in list(dist.distributed_c10d._world.pg_map)[1:]:
        dist.destroy_process_group(group)
    make_groups.cache_clear()
    forget_device_meshes()
    init_utils._TP_MODEL_INIT_ARGS = None
    partition_parameters.Init.apply_param_persistence = False
    gc.collect()
    gc.freeze()


def run(case):
    order = json.loads((case / "case.json").read_text())
    env = {"ACCELERATE_DEEPSPEED_CONFIG_FILE": str(case / "ds_config.json")}
    vars(this_rank).update(vars(RankProcess(job_config=RankConfig.read(case / RANK_FILE))))
    # `datasets` swaps os.environ for a copy when it maps in parallel, which would keep this case's variables.
    with mock.patch.object(os, "environ", os.environ), mock.patch.dict(os.environ, env | order["env"]):
        try:
            if not order["call"]:
                return {"value": train(order["argv"])}
            file, name, arguments = order["call"]
            return {"value": runpy.run_path(file)[name](order["argv"], **arguments)}
        except Failure as failure:
            return {"findings": [finding.to_dict() for finding in failure.findings]}


def main(folder, first):
    rank = os.environ["RANK"]
    logging.getLogger("mnlaunch").addHandler(logging.StreamHandler())
    logging.getLogger("mnlaunch").setLevel(logging.INFO)
    gc.freeze()
    for number in itertools.count(first):
        case, deadline = folder / str(number), time.monotonic() + IDLE_LIMIT
        while not (case / "case.json").exists():
            if time.monotonic() > deadline:
                return
            time.sleep(0.1)
        log = os.open(case / f"log-{rank}", os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1), os.dup2(log, 2), os.close(log)
        result = run(case)
        sys.stdout.flush()
        (case / f"draft-{rank}").write_text(json.dumps(result))
        (case / f"draft-{rank}").rename(case / f"result-{rank}.json")
        forget_the_last_case()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
