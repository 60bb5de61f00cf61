# After sft/smollm2-135m.yaml: its model teaches SmolLM2-135M-Instruct, on the student's own answers.
#   mnlaunch run sft/smollm2-135m-distillation.yaml --local
# The rows under sft/data are model-written.
name: smollm2-135m-distillation
script: trl.scripts.distillation
cluster:
  nodes: 2
  procs_per_node: 2
parallel:
  tp: 2
  zero_stage: 1
precision: fp32
batch:
  global: 8                # prompts
  micro: 4
train:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  teacher_model_name_or_path: runs/smollm2-135m   # it must have the student's vocabulary
  dataset_name: sft/data/prompts
  max_completion_length: 20
  learning_rate: 1e-4
  max_steps: 4
  logging_steps: 1
  gradient_checkpointing: false
  save_strategy: "no"
