# DPO of Llama 3.1 8B, with a reference model, on 2 nodes of eight 80 GB GPUs. The model is gated: export HF_TOKEN.
# The layout is what `mnlaunch plan` recommends at 100 Gbit/s between nodes; docs/plan.md has the figures.
# They are estimates: this job has not been run on GPUs.
name: llama-8b-dpo
method: dpo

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
  global: 128              # pairs; each is two sequences

train:
  model_name_or_path: meta-llama/Llama-3.1-8B-Instruct   # or the output_dir of sft/llama-8b.yaml
  dataset_name: trl-lib/ultrafeedback_binarized
  output_dir: runs/llama-8b-dpo
  max_length: 2048
  activation_checkpointing: true
  beta: 0.1
  loss_type: sigmoid
  learning_rate: 5e-7
  warmup_steps: 40
  num_train_epochs: 1
  logging_steps: 1
  eval_strategy: steps
  eval_steps: 100
  save_steps: 100
  save_total_limit: 2

supervise:
  max_restarts: 2

slurm:
  time: "04:00:00"
  mem: 0                   # all of each node's memory
