# Makes a reward model of SmolLM2-135M-Instruct that prefers answers without a sign-off, with tp 2 x dp 2, on CPUs too.
#   mnlaunch run sft/smollm2-135m-reward.yaml --local
# The rows under sft/data are model-written.
name: smollm2-135m-reward
script: trl.scripts.reward
cluster:
  nodes: 2
  procs_per_node: 2
parallel:
  tp: 2
  zero_stage: 1
precision: fp32
batch:
  global: 8                # pairs
  micro: 4
train:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset_name: sft/data/preference
  learning_rate: 1e-5
  max_steps: 4
  logging_steps: 1
  gradient_checkpointing: false
  save_strategy: "no"
