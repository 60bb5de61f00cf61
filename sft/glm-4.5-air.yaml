# A full fine-tune of GLM-4.5-Air on 4 nodes of eight 80 GB GPUs. After a dense first layer, each layer has
# 128 routed experts, of which a rank holds 16, and a shared expert, of which it holds an eighth.
# The layout is the best that `mnlaunch plan` finds at 100 Gbit/s, and a checkpoint takes 1.5 TB.
# These are estimates: this job has not been run on GPUs.
name: glm-4.5-air

cluster:
  nodes: 4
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
  model_name_or_path: zai-org/GLM-4.5-Air
  dataset_name: trl-lib/Capybara
  output_dir: runs/glm-4.5-air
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
