# A full fine-tune of Llama 3.1 70B on 4 nodes of eight 80 GB GPUs. The model is gated: export HF_TOKEN.
# The layout is what `mnlaunch plan` recommends at 100 Gbit/s between nodes; docs/plan.md has the figures.
# They are estimates: this job has not been run on GPUs.
name: llama-70b

cluster:
  nodes: 4
  procs_per_node: 8
  device: cuda

parallel:
  tp: 2
  zero_stage: 3
  sequence_parallel: true
  offload: none

precision: bf16

batch:
  global: 128
  micro: 8

train:
  model_name_or_path: meta-llama/Llama-3.1-70B-Instruct
  dataset_name: trl-lib/Capybara
  output_dir: runs/llama-70b
  max_length: 4096
  packing: true
  activation_checkpointing: true
  learning_rate: 5e-6
  num_train_epochs: 1
  logging_steps: 1
  save_steps: 100
  save_total_limit: 2

supervise:
  max_restarts: 2

slurm:
  time: "12:00:00"
  mem: 0                   # all of each node's memory
