# SmolLM2-135M-Instruct learns a fixed style of answer, with tp 2 x dp 2 ZeRO-3. It is small enough for CPUs.
#   One machine:   mnlaunch run sft/smollm2-135m.yaml --local
#   Two machines:  mnlaunch run sft/smollm2-135m.yaml --main_process_ip ADDR --node-rank 0   (and 1)
# The rows under sft/data are model-written. The test split asks about other countries than the train split.
name: smollm2-135m
cluster:
  nodes: 2
  procs_per_node: 2
parallel:
  tp: 2
  zero_stage: 3
precision: fp32
batch:
  global: 8
  micro: 4
train:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset_name: sft/data/chat
  output_dir: runs/smollm2-135m
  learning_rate: 2e-4
  max_steps: 6
  logging_steps: 1
  activation_checkpointing: false
  eval_on_start: true
  eval_strategy: steps
  eval_steps: 6
  per_device_eval_batch_size: 4
  save_strategy: no
