# A full fine-tune of Llama 3.1 8B on 2 nodes of eight 80 GB GPUs. The model is gated: export HF_TOKEN.
# The layout is `mnlaunch plan`'s best for DeepSpeed at 100 Gbit/s between nodes; docs/plan.md has the figures.
# They are estimates: this job has not been run on GPUs.
name: llama-8b

cluster:
  nodes: 2
  procs_per_node: 8
  device: cuda

parallel:
  tp: 1
  zero_stage: 3
  sequence_parallel: false
  offload: none

precision: bf16

batch:
  global: 128

train:
  model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
  dataset_name: trl-lib/Capybara
  output_dir: runs/llama-8b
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
