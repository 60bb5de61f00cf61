# A full fine-tune of Qwen3-30B-A3B, a mixture of 128 experts, on 2 nodes of eight 80 GB GPUs.
# The layout is the best that `mnlaunch plan` finds for DeepSpeed at 100 Gbit/s; docs/plan.md has the figures.
# They are estimates: this job has not been run on GPUs.
name: qwen3-30b-a3b

cluster:
  nodes: 2
  procs_per_node: 8
  device: cuda

parallel:
  tp: 8
  zero_stage: 3
  sequence_parallel: true
  offload: none

precision: bf16

batch:
  global: 128
  micro: 32

train:
  model_name_or_path: Qwen/Qwen3-30B-A3B
  dataset_name: trl-lib/Capybara
  output_dir: runs/qwen3-30b-a3b
  max_length: 4096
  packing: true
  activation_checkpointing: true
  learning_rate: 1e-5
  num_train_epochs: 1
  logging_steps: 1
  save_steps: 100
  save_total_limit: 2

supervise:
  max_restarts: 2

slurm:
  time: "04:00:00"
  mem: 0                   # all of each node's memory
