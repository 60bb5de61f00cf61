# What each key of a job file means. `make generated` writes docs/job-file.md from this, with the schema's choices and
# defaults. Say here what an unset key means. An option that mnlaunch adds to `train` may rely on its flag's help instead.

name: Names the Slurm job and the default output folder, `runs/NAME`. It defaults to the file's name.
method: The built-in trainer.
precision: The type that training computes in.
kernels: Fused kernels. `auto` uses them on GPUs, and `on` on CPUs too, which takes a C++ compiler.
train: The trainer's options, under TRL's names.
script: A training script's path or module, in place of the built-in trainer.
script_args: Words that the script gets as they are, before `train`'s flags.
trainer_flags: Whether the script also gets the output, batch and precision flags.
deepspeed: DeepSpeed's own keys, merged into the generated config. They may not contradict the job.
env: Variables for every rank.
slurm: sbatch options, and `setup` and `srun`.

cluster.nodes: The number of machines. Unset, it comes from Slurm, `hosts` or the environment, or is 1.
cluster.procs_per_node: Ranks on each machine, or a list with a number for each. Unset, each visible GPU gets one.
cluster.master_addr: Node 0's name or address. Unset, it comes from Slurm, `hosts` or the environment.
cluster.master_port: The port on which the nodes meet. Unset, it comes from the environment or Slurm's job id, or is 29500.
cluster.interface: The network interface. `auto` finds one that reaches the peers.
cluster.device: What to train on.
cluster.hosts: Host names, or a DeepSpeed hostfile's path, for a launch over ssh.

parallel.engine: What shards the model over the data-parallel ranks.
parallel.tp: The ranks that split each layer.
parallel.cp: The ranks that share the tokens of each sequence.
parallel.zero_stage: Shard nothing (0), the optimizer (1), also the gradients (2), or also the weights (3).
parallel.sequence_parallel: Under TP, also split the activations along the sequence.
parallel.mlp_tiles: Run each MLP on this many chunks of the sequence in turn.
parallel.offload: What stays in host memory. `optimizer` needs stage 1 or more, and `all` stage 3.
parallel.shard_nodes: With FSDP2, shard inside groups of this many nodes, and replicate across the groups.

batch.global: Sequences in an optimizer step. Unset, it is micro x dp.
batch.micro: Rows in a forward pass. Unset, it is 1, and a balanced micro-batch fills the spare memory.
batch.balance: Whether a step's rows are regrouped into even micro-batches without padding.

supervise.stall_timeout: Seconds without progress before the run is stopped.
supervise.max_restarts: How often to resume after a failure.
supervise.spare_nodes: Extra nodes that wait to replace a lost one.
supervise.min_nodes: With no spare left, go on with as few nodes as this.

kubernetes.kind: An Indexed Job, a JobSet or a Kubeflow TrainJob.
kubernetes.image: An image with mnlaunch.
kubernetes.context: The kubectl context, if not the current one.
kubernetes.namespace: The namespace, if not the current one.
kubernetes.queue: A Kueue LocalQueue.
kubernetes.runtime: The ClusterTrainingRuntime of a TrainJob. Unset, the job brings its own.
kubernetes.volumes: Mount paths, each with a claim's name or a volume source.
kubernetes.workdir: The working folder. Unset, it is the first writable volume.
kubernetes.secrets: "`VARIABLE: SECRET/KEY` pairs, or a list of Secrets whose keys all become variables."
kubernetes.cpu: CPUs to request for each pod. Unset, one for each rank.
kubernetes.memory: Each pod's request and limit, such as `900Gi`.
kubernetes.shm: The size of `/dev/shm`. Unset, the pod's memory.
kubernetes.gpu_resource: The resource that stands for a GPU.
kubernetes.rdma: "An RDMA resource, or `RESOURCE: COUNT` pairs."
kubernetes.node_selector: The pods' node selector.
kubernetes.service_account: The pods' service account.
kubernetes.pull_secret: The Secret for pulling the image.
kubernetes.retries: How many lost pods are replaced. Evictions that saved do not count.
kubernetes.grace_seconds: An evicted pod's time to save. Unset, 300 plus a second for each GB of checkpoint.
kubernetes.wait_seconds: How long pods wait for a missing one.
kubernetes.patch: Any other field of the manifests.

train.sample_max_new_tokens: The most tokens in an answer to a sample prompt. Unset, it is 128.
train.early_stopping_threshold: The least gain that counts as an improvement.
