# SmolLM2-135M-Instruct on two unequal nodes: 4 ranks on one and 2 on the other, as tp 2 x dp 3 ZeRO-3.
#   One machine:   mnlaunch run sft/smollm2-135m-unequal-nodes.yaml --local
#   Two machines:  mnlaunch run sft/smollm2-135m-unequal-nodes.yaml --main_process_ip ADDR --node-rank 0   (and 1)
# The rows under sft/data are model-written.
name: smollm2-135m-unequal-nodes
cluster:
  procs_per_node: [4, 2]   # by node rank. Leave it out, and each node uses the GPUs that it has
parallel:
  tp: 2                    # must divide each node's count
  zero_stage: 3
precision: fp32
batch:
  global: 12               # a multiple of micro x dp
  micro: 4
train:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset_name: sft/data/chat
  output_dir: runs/smollm2-135m-unequal-nodes
  learning_rate: 2e-4
  max_steps: 6
  logging_steps: 1
  activation_checkpointing: false
  save_strategy: no
