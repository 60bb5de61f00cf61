# llama-8b.yaml on Kubernetes. It has not been run on GPUs. Change the image, and make the claim and the Secret first:
#   kubectl create secret generic huggingface --from-literal=token="$HF_TOKEN"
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

env:
  HF_HOME: /work/hf        # on the volume, so that a replaced pod downloads nothing again

kubernetes:
  image: registry.example.com/me/mnlaunch:1   # built from the Dockerfile
  volumes:
    /work: training        # a ReadWriteMany claim; runs/llama-8b is under it
  secrets:
    HF_TOKEN: huggingface/token
  cpu: 64
  memory: 512Gi
  grace_seconds: 450       # a step, and a checkpoint of about 130 GB at 1 GB/s
  # rdma: rdma/hca_shared  # as `kubectl describe node` lists it
  # queue: research        # a Kueue LocalQueue
