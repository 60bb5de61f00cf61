"""A healthy accelerate config, DeepSpeed config and sbatch script, to be spoilt one way at a time."""

import json

ACCELERATE = """\
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_config_file: ds.json
  deepspeed_multinode_launcher: standard
  zero3_init_flag: true
num_machines: 2
num_processes: 8
machine_rank: 0
main_process_ip: 10.0.0.1
main_process_port: 29500
"""

DEEPSPEED = """\
{
  "train_micro_batch_size_per_gpu": 2,
  "gradient_accumulation_steps": 4,
  "train_batch_size": 64,
  "gradient_clipping": 1.0,
  "bf16": {"enabled": true},
  "fp16": {"enabled": false},
  "zero_optimization": {
    "stage": 3,
    "reduce_bucket_size": 5e8,
    "stage3_gather_16bit_weights_on_model_save": true
  }
}
"""

SBATCH = """\
#!/bin/bash
#SBATCH --job-name=tune
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1  # the launcher starts $GPUS processes
#SBATCH --gres=gpu:4
#SBATCH --output=logs/%x-%j.out
module load cuda
export NCCL_SOCKET_IFNAME=^docker,lo
GPUS=4
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
LAUNCH="accelerate launch --config_file accelerate.yaml \\
    --num_machines $SLURM_NNODES \\
    --num_processes $((SLURM_NNODES * GPUS)) \\
    --main_process_ip $HEAD \\
    --machine_rank \\$SLURM_NODEID"
srun bash -c "$LAUNCH train.py --bf16 --per_device_train_batch_size 2 --learning_rate=2e-5" 2>&1 | tee log
"""

HEALTHY = {"accelerate.yaml": ACCELERATE, "ds.json": DEEPSPEED, "train.sbatch": SBATCH}


def write_files(folder, *edits):
    """Each edit is (file, old, new). A file that is not one of the three is written whole, as `new`."""
    texts = dict(HEALTHY)
    for name, old, new in edits:
        assert old in texts.get(name, "")
        texts[name] = texts[name].replace(old, new) if old else new
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text, indent=2))
