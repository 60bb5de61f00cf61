# KTO teaches SmolLM2-135M-Instruct from single answers that are marked good or bad, with tp 2 x dp 2, on CPUs too.
#   mnlaunch run sft/smollm2-135m-kto.yaml --local
# The rows under sft/data are model-written.
name: smollm2-135m-kto
script: trl.scripts.kto
cluster:
  nodes: 2
  procs_per_node: 2
parallel:
  tp: 2
  zero_stage: 1
precision: fp32
batch:
  global: 8
  micro: 4                 # KTO estimates its KL term within a micro-batch, so this changes the result
train:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset_name: sft/data/labelled
  beta: 0.1
  learning_rate: 1e-5
  max_steps: 4
  logging_steps: 1
  gradient_checkpointing: false
  save_strategy: "no"
