# A full fine-tune of Llama 3.1 8B on rows of 131,072 tokens, on one node of eight 80 GB GPUs.
# The model is gated: export HF_TOKEN. `mnlaunch plan` estimates that it fits: this job has not been run on GPUs.
name: llama-8b-long

cluster:
  nodes: 1
  procs_per_node: 8
  device: cuda

parallel:
  cp: 4                    # four GPUs share each row, so dp is 2
  zero_stage: 3
  mlp_tiles: 4

precision: bf16

batch:
  global: 8

train:
  model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
  dataset_name: THUDM/LongAlign-10k
  output_dir: runs/llama-8b-long
  max_length: 131072
  packing: true
  activation_checkpointing: true
  learning_rate: 1e-5
  num_train_epochs: 1
  logging_steps: 1
  save_steps: 50
  save_total_limit: 2

slurm:
  time: "12:00:00"
  mem: 0                   # all of the node's memory
