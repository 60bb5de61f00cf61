# An mnlaunch job. Paths are relative to the folder that you run mnlaunch in.
name: smol-sft
method: sft                # sft | dpo, which trains on `prompt`, `chosen` and `rejected`

cluster:
  # nodes: 2               # default: from Slurm, `hosts` or the environment, else 1
  # procs_per_node: 8      # or one for each node, as in [4, 2]; default: the GPUs visible on each
  # master_addr: node-a    # node 0's name or address; default: from Slurm, `hosts` or the environment
  # master_port: 29500
  interface: auto          # or a name; auto picks on each node the one that reaches its peers
  device: auto             # auto | cuda | cpu
  # hosts: [node-a, node-b]  # start every node over ssh; a DeepSpeed hostfile's path works too

parallel:
  engine: deepspeed        # deepspeed | fsdp2
  tp: 1                    # ranks that split each layer; dp = nodes x procs_per_node / (tp x cp)
  cp: 1                    # ranks that share the tokens of a long sequence
  zero_stage: 3            # shard nothing (0), the optimizer (1), also gradients (2), also weights (3)
  sequence_parallel: false # with tp > 1, also split activations along the sequence
  mlp_tiles: 1             # for long sequences: run each MLP in this many pieces, to save memory
  offload: none            # none | optimizer | all (needs stage 3)
  # shard_nodes: 1         # with fsdp2, shard inside groups of this many nodes, and replicate across them

precision: bf16            # bf16 | fp16 | fp32
kernels: auto              # auto (fused on GPUs) | on (on CPUs too) | off

batch:
  global: 32               # sequences per optimizer step; accumulation = global / (micro x dp)
  # micro: 2               # bounds a forward pass, in rows of the longest length; unset, the device's memory does
  # balance: auto          # auto | off: regroup a step's rows into balanced micro-batches without padding

train:                     # TRL's own option names, passed through
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  dataset_name: data/train.jsonl   # a hub name, a folder, or a JSONL, JSON, CSV or Parquet file
  output_dir: runs/smol-sft
  learning_rate: 2e-5
  num_train_epochs: 1
  # max_length: 4096            # cuts longer rows; without it, none is cut
  logging_steps: 10
  save_steps: 500

script: null               # null: the built-in trainer; or a script's path or module, which gets `train` as flags
# script_args: []          # words that your script gets as they are
# trainer_flags: true      # false: it gets no --output_dir, batch or precision flags

supervise:
  stall_timeout: 600       # seconds without progress before the run is stopped
  max_restarts: 0          # how often to check the cluster again and resume after a failure
  spare_nodes: 0           # how many more than cluster.nodes wait to replace one
  # min_nodes: 2           # with no spare left, go on with as few as this

deepspeed: {}              # merged into the generated DeepSpeed config
env: {}                    # variables for every rank; export secrets in your shell instead
slurm: {}                  # sbatch options (partition, account, time, ...); `setup` holds shell lines

kubernetes:                # with an image, `submit` goes to Kubernetes
  # image: registry.example.com/me/mnlaunch:1
  # kind: job              # job | jobset | trainjob
  # volumes: {/work: my-claim}          # the first is the folder that the pods start in, unless workdir: is set
  # secrets: {HF_TOKEN: huggingface/token}   # a Secret's name and key, never the value
  # Where: context:, namespace:, queue:, node_selector:, service_account:, pull_secret:, runtime:
  # For each pod: cpu:, memory:, shm:, gpu_resource:, rdma:
  # After a fault: retries:, grace_seconds:, wait_seconds:
  # patch: {}              # any other field of the manifests
