# Gemma 3 12B on questions about images, on 2 nodes of eight 80 GB GPUs. The model is gated: export HF_TOKEN.
# Run `mnlaunch data` first: it opens every image, and counts the images' tokens for `mnlaunch plan`.
# The layout is `mnlaunch plan`'s best for DeepSpeed. That is an estimate: this job has not been run on GPUs.
name: gemma3-12b-images

cluster:
  nodes: 2
  procs_per_node: 8
  device: cuda

parallel:
  tp: 1
  zero_stage: 3

precision: bf16

batch:
  global: 128
  micro: 8

train:
  model_name_or_path: google/gemma-3-12b-it
  # Or a file of your own, in which rows with and without images may mix. Paths start at the file's folder:
  #   {"messages": [{"role": "user", "content": "<image>What is this?"}, ...], "images": ["photos/0001.jpg"]}
  dataset_name: trl-lib/llava-instruct-mix
  output_dir: runs/gemma3-12b-images
  freeze_vision_tower: true   # false trains the vision tower and its projector too
  max_length: 2048            # each image takes 258 of them
  dataloader_num_workers: 4   # they open and scale the next images while the GPU trains
  activation_checkpointing: true
  learning_rate: 1e-5
  num_train_epochs: 1
  logging_steps: 1
  save_steps: 200
  save_total_limit: 2

supervise:
  max_restarts: 2

slurm:
  time: "08:00:00"
  mem: 0                      # all of each node's memory
