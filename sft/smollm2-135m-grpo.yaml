# GRPO teaches SmolLM2-135M-Instruct to name a capital in few words, with tp 2 x dp 2, on CPUs too.
#   mnlaunch run sft/smollm2-135m-grpo.yaml --local
# The rows under sft/data are model-written.
name: smollm2-135m-grpo
script: trl.scripts.grpo
cluster:
  nodes: 2
  procs_per_node: 2
parallel:
  tp: 2
  zero_stage: 1
precision: fp32
batch:
  global: 16               # completions: 4 for each of 4 prompts
  micro: 8
train:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset_name: sft/data/prompts
  reward_funcs: [sft.rewards.names_the_capital, sft.rewards.brevity]   # functions of sft/rewards.py
  num_generations: 4
  max_completion_length: 20
  learning_rate: 2e-5
  max_steps: 8
  logging_steps: 1
  gradient_checkpointing: false
  save_strategy: "no"
