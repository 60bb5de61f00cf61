# Every finding code, with its meaning, by topic. `make generated` writes docs/findings.md from this.
# A signature of `explain` that has no line here is listed with its own summary.

Preflight:
  master-address-invalid: The master address is malformed, loopback, or not node 0's.
  master-unresolvable: The master's name does not resolve to node 0.
  master-unreachable: A node cannot reach the master port.
  port-in-use: Node 0 cannot listen on the master port.
  secret-mismatch: A node's `MNLAUNCH_SECRET` is not node 0's.
  node-missing: A node did not arrive in time, or left.
  duplicate-node-rank: Two nodes claim one rank.
  world-size-mismatch: Nodes or files disagree on the cluster's size.
  job-mismatch: Nodes hold different jobs or scripts.
  version-mismatch: Versions differ between nodes, or do not suit the code.
  env-mismatch: NCCL's settings differ between nodes, or override `cluster.interface`.
  interface-missing: A named interface is absent, down or without an address.
  interface-unreachable: NCCL's or gloo's interface does not reach the peers.
  hostname-loopback: gloo would advertise a loopback address.
  peer-blocked: The master port is open, but ephemeral ports are not.
  mtu-blackhole: Small messages pass and large ones vanish.
  slow-link: A node's bandwidth is under half the median.
  slow-network: The network with the fastest links measures slower than another.
  gpu-unhealthy: A GPU reports faults, or computes wrongly or slowly.
  gpu-unavailable: A GPU is missing, busy, shared or unsupported.
  host-limit: Too little `/dev/shm`, locked memory, open files or CPUs, or a bad RDMA port.
  rdma-unused: NCCL chose TCP sockets although an RDMA port is active.
  path-missing: A file or folder is missing.
  path-unwritable: A file or folder cannot be written.
  storage-hung: A file system does not answer.
  output-not-shared: The nodes do not share `output_dir`.
  collective-failed: The test collective failed, stalled or gave a wrong result.
  hub-unavailable: Neither the cache nor the hub gives the model.
  compiler-missing: Triton finds no C compiler or no `Python.h`.
  interface-bypassed: Traffic leaves by another interface than the chosen one.

Job files and other files:
  file-unreadable: A file is absent, not text, of an unknown kind, or too large.
  file-exists: The command would replace a file.
  syntax-error: The file is not valid YAML or JSON.
  unknown-key: A key is misspelt, misplaced or no longer exists.
  duplicate-key: A key is set twice.
  missing-key: A required key is absent.
  invalid-value: A value has the wrong type or is out of range.
  contradiction: Two settings state the same fact differently.
  secret-in-job: The job file holds a token or a password.
  tp-indivisible: tp does not divide the world size.
  cp-indivisible: cp does not divide the number of TP groups.
  nodes-unequal: The nodes have different numbers of ranks.
  tp-spans-nodes: A TP group crosses nodes, which is slow.
  engine-unsupported: '`parallel.engine` cannot train this model on this layout.'
  shard-indivisible: A shard size does not fit the cluster.
  batch-indivisible: '`batch.global` is not a multiple of micro x dp.'

Launch files:
  file-rejected: The file's real reader would refuse it.
  option-retired: A script gets an option that transformers or TRL no longer has.
  quoted-number: A number or a switch is read as text.
  setting-ignored: A setting has no effect where it stands.
  multinode-launcher: '`deepspeed_multinode_launcher: standard` is missing.'
  set-in-both: The accelerate config sets what belongs in its DeepSpeed file.
  batch-mismatch: DeepSpeed's batch sizes do not agree.
  precision-conflict: fp16 in one place and bf16 in another.
  weights-not-gathered: ZeRO-3 or TP will save shards and no model.
  tp-stock-trainer: TP settings that stock TRL trains wrongly, or cannot load.
  sbatch-variable: An `#SBATCH` line holds a variable, which nothing expands.
  rank-expanded-early: The batch shell expands the node's rank, so every node gets 0.
  several-launchers: srun starts more than one launcher on a node.
  srun-missing: A script for several nodes starts nothing on the others.
  option-retired: A script is given an option that the installed transformers or TRL no longer has.
  not-imported: '`init --from` could not carry a setting or a command over.'
  value-assumed: A value was not stated, and one was assumed or changed.

Slurm and ssh:
  node-rank-missing: Nothing says which node this is, as without `srun`.
  master-address-missing: Nothing says where node 0 is.
  allocation-mismatch: The job does not fit its allocation's nodes, GPUs or time.
  slurm-tasks-per-node: Slurm started more than one task on a node.
  slurm-gpu-binding: '`--gpus-per-task` or `--gpu-bind` hides some of the node''s GPUs.'
  submit-failed: sbatch or kubectl is absent, refused the job, or stopped answering.
  job-failed: The followed job failed, or will never start.
  host-unreachable: ssh cannot log in to a host, or the connection broke.
  install-missing: A host cannot start mnlaunch.
  model-not-cached: The job will have to download its model.

Kubernetes:
  output-not-kept: '`output_dir` would vanish with the container.'
  pod-unschedulable: No node takes a pod.
  image-pull-failed: A container's image cannot be fetched.
  pod-not-started: A pod lacks a Secret or a mount, or is refused.
  pod-disrupted: A pod was evicted, deleted or killed.

Running:
  rank-failed: A rank failed with an unknown error.
  rank-killed: A signal killed a rank.
  host-out-of-memory: A node ran out of memory.
  rank-left-early: A rank exited while the others still needed it.
  rank-stalled: No progress for `supervise.stall_timeout`.
  rank-slow: The other ranks keep waiting for one.
  collective-mismatch: The ranks wait for each other in different collectives.
  no-progress: Ranks are busy without progress.
  node-lost: A node's supervisor was killed, or has been silent for 10 s.
  launcher-failed: A node's `accelerate launch` failed.
  launcher-killed: A signal killed a node's `accelerate launch`.
  run-stopped: A signal stopped the run.
  run-finished: The job has already finished.
  output-taken: '`output_dir` holds another job''s results.'
  output-in-use: Another run is writing to `output_dir`.

Logs, save and stop:
  not-running: No such job is running or queued.
  not-owner: The run belongs to another user.
  not-saved: The run had no step to save, or ended first.
  run-unresponsive: The run did not carry out the request in time.
  log-missing: There is no such log, or not yet.
  scheduler-unreachable: Slurm or Kubernetes could not be asked about the job.

Training:
  tp-unsupported: The model or its adapter cannot be split at this tp.
  cp-unsupported: Context parallelism cannot serve this model, option or script.
  model-unsupported: The model, or a feature of it, is not supported.
  optimizer-unsupported: The optimizer needs full matrices, and would get shards.
  attention-unavailable: '`attn_implementation` is not installed, or not usable on this device.'
  script-unsupported: A script would not train the job's layout correctly.
  non-finite-loss: The loss or the gradients are NaN or infinite.
  tp-batch-mismatch: TP peers were fed different batches.
  replica-drift: TP peers' copies of an unsharded weight differ.
  non-finite-layer: The first module whose output is not finite.
  layer-mismatch: The first module whose output differs between TP peers.
  kernels-fallback: The run goes on without fused kernels.
  verify-mismatch: The layout's results differ from one process's.
  verify-failed: The shrunken model did not train.
  verify-unsupported: '`verify` cannot run this script safely.'
  verify-micro-batch: The script's result depends on `batch.micro`.
  verify-partial: '`verify` left out part of the script''s work.'
  verify-built-in: '`verify` ran the built-in trainer, not the script.'
  script-unchecked: Only TRL's script can judge some options.
  tp-unchecked: Only the ranks can tell whether this works under TP.

Data:
  data-invalid: A file or a row cannot be read or rendered.
  data-template-drops: The chat template leaves out part of a row.
  data-column-unread: A column's content would be ignored.
  data-image-missing: A row has an image's placeholder, and no image.
  images-unsupported: This model, method or option cannot train on images.
  data-shards-incomplete: Numbered shards lack one, or are of two sets.
  chat-template-missing: The rows are conversations, and the model has no chat template.
  chat-template-unmarked: The turns to train cannot be found in the template's output.
  data-rows-dropped: Rows are dropped for their length.
  data-too-long: A row is longer than the limit.
  data-earlier-rules: The run keeps the rows and labels of the release that began it.
  packing-unsupported: This model cannot keep packed rows apart.
  packing-unchecked: Packing is untested on this model.
  data-no-rows: A split has nothing to train on.
  data-not-conversational: '`assistant_only_loss` is set for plain text.'
  data-rows-cut: '`max_length` cuts rows short.'
  data-nothing-to-learn: A row's answer is empty, or a pair's answers are the same.
  data-weight-ignored: An earlier release's run goes on training masked turns.
  data-no-end-of-turn: A row's trained tokens lack an end-of-turn token.
  data-overlap: Evaluation rows are among the training rows.
  data-files-left-out: The folder has data files that belong to no split.
  data-rows-skipped: The bad rows that `dataset_skip_invalid` leaves out.
  data-template-unused: Rows that look like conversations are trained as plain text.
  data-paragraphs: The rows of a `.txt` file are its paragraphs.
  data-mixture: How many rows each data set contributes.
  data-held-out: How many rows are held out for evaluation.
  data-not-checked: What could not be checked, and why.
  data-cache-unwritable: The cache of prepared data cannot be written.
  data-process-killed: A tokenizing process was killed.
  data-role-unknown: A message has an unusual role.

Checkpoints and export:
  checkpoint-mismatch: The checkpoint cannot be resumed with this change.
  disk-full: A disk is full, or will be.
  input-mismatch: An input differs between nodes, or from the checkpoint's.
  save-failed: A checkpoint could not be written.
  save-blocking: Training waits for its saves.
  save-too-slow: A save would not finish before the job is killed.
  checkpoint-damaged: A checkpoint's file is missing, changed or unsafe to load.
  nothing-to-resume: '`--resume` found results and no checkpoint.'
  export-failed: The model cannot be read, merged or written.
  export-rounding: 16 bits would lose part of the adapter's update.

Libraries:
  library-missing: A library that the command needs is not installed.
  library-unsupported: A library has changed under a patch, or lacks an option.
  library-untested: A library is outside the tested range.

Planning:
  does-not-fit: The layout needs too much memory.
  estimate-rough: The estimate rests on an assumption.
  layout-slow: Another layout would be at least 1.5 times as fast.
  model-unknown: config.json lacks a size that `plan` needs.
  measure-failed: '`plan --measure` could not run rank 0.'
  layout-written: '`plan --write` changed the job file.'
  layout-not-written: '`plan --write` left the job file alone, and says why.'

Logs:
  unknown-error: No signature knows the error.
  traceback-cut-off: A traceback begins, and the log ends before its error.
  other-errors: The logs' other errors.
  no-error-found: The logs hold no error.
  gpu-out-of-memory: CUDA out of memory.
  shared-memory-full: Exit code -7 (SIGBUS), or another sign of a small `/dev/shm`.
  rank-crashed: A segmentation fault or an illegal instruction.
  open-files-limit: Too many open files.
  process-limit: No more threads or processes.
  stale-file-handle: A file on NFS, often Triton's cache, was replaced by another node.
  checkpoint-race: Ranks raced to rename or delete a checkpoint folder.
  cache-race: Ranks raced to fill one cache.
  file-lock-failed: A file system without locks.
  storage-failed: An I/O error.
  time-limit: Slurm's time limit.
  preempted: Slurm preempted or requeued the job.
  node-failed: Slurm or Ray lost a node.
  slurm-authentication: munge or a job's credential failed.
  sbatch-refused: Slurm refused the job or a step.
  container-failed: A container did not start.
  terminal-closed: 'SIGHUP: the launcher''s terminal closed.'
  ssh-failed: ssh or pdsh could not reach a host without a password.
  hostfile-invalid: DeepSpeed cannot use the hostfile.
  launcher-missing: No rank variables or process group, or a fall-back to MPI or pdsh.
  launch-sizes-invalid: Wrong node, process or rank numbers.
  launch-unsupported: Unsloth, Windows or a notebook refuses.
  memlock-limit: RDMA could not pin memory.
  rdma-failed: An InfiniBand or RoCE error.
  net-plugin-failed: An error of NCCL's network plugin, such as aws-ofi-nccl on EFA.
  nvls-failed: NVLink SHARP could not be set up.
  fabric-manager-down: 'CUDA error 802: the fabric manager is not running.'
  gpu-p2p-failed: A node's GPUs cannot reach each other directly.
  nccl-topology: NCCL cannot map the GPUs and network cards.
  nccl-rank-clash: Two processes with one rank, or different world sizes.
  nccl-version: NCCL is missing, or differs between nodes.
  gpu-fault: ECC, NVLink and similar faults, or an unspecified launch failure.
  cuda-version: torch, CUDA, the driver and the GPU do not match.
  collective-misuse: A collective's invalid arguments.
  output-not-gatherable: Non-tensors sent between ranks.
  config-conflict: DeepSpeed's config is invalid, or contradicts accelerate's or the flags.
  trainer-options-invalid: Trainer options that are invalid, or exclude each other.
  layout-indivisible: The ranks, heads or batch do not divide by the parallel sizes.
  config-unreadable: A YAML, Hydra or OmegaConf config is malformed.
  op-build-failed: An op of DeepSpeed, torch or Triton did not compile.
  module-missing: A package or library is missing.
  binary-mismatch: A compiled package was built for another torch or libc.
  flag-unknown: The script does not take a flag, or reads one that it lacks.
  precision-unsupported: The precision does not suit the device or the weights.
  attention-unsupported: The attention kernel does not suit the model or the batch.
  process-group-twice: '`init_process_group` was called twice.'
  accelerator-state-reset: accelerate's state was reset or never made.
  engine-not-prepared: No DeepSpeed engine yet.
  worker-start-failed: Fork after CUDA, or something that cannot be pickled.
  tracker-failed: W&B or MLflow could not log in or connect.
  vllm-unreachable: No vLLM server.
  lora-target-missing: The adapter or its modules are not in the model.
  hub-rate-limit: HTTP 429 from the hub.
  hub-unreachable: No network, and nothing in the cache.
  hub-access: A gated or missing model or data set.
  remote-code-refused: The model or data set needs to run its own code.
  model-files-missing: A model's folder lacks weights, config or tokenizer.
  file-corrupt: Weights or a checkpoint are cut off.
  chat-template-mismatch: The template or the special tokens do not suit the data.
  dataset-invalid: The data cannot be read or batched.
  media-unreadable: Bad images, video or audio.
  shared-tensors-save: safetensors refuses tied or non-contiguous weights.
  generation-config-invalid: Contradictory sampling settings.
  not-serializable: JSON refuses a value.
  resume-world-size: The checkpoint has another DP size.
  resume-weights-only: torch.load's `weights_only` refuses the checkpoint.
  resume-incomplete: The checkpoint or a shard is not on this node.
  zero3-device-map: '`device_map` under ZeRO-3.'
  device-map-distributed: '`device_map` in another distributed run.'
  zero3-recompute: Frozen weights under ZeRO-3 with non-reentrant checkpointing.
  zero3-trace: ZeRO-3's parameters are in flight or not gathered.
  zero-incompatible: A feature that the ZeRO stage lacks.
  nvme-offload-failed: DeepSpeed's NVMe offload failed.
  quantization-unsupported: Quantized weights sharded or cast.
  wrapper-hides-attribute: A model confused with its wrapper.
  batch-norm-one-sample: Batch normalisation got one sample on a rank.
  autograd-misuse: An in-place change, or an invalid backward pass.
  ddp-unused-parameters: DDP got no gradient, or two.
  ddp-reducer-failed: DDP's internal assertions.
  no-trainable-parameters: The loss has no gradient.
  optimizer-misuse: Parameter groups, scaler or scheduler.
  device-mismatch: Tensors on different devices, or on meta.
  dtype-mismatch: Tensors of different dtypes.
  fsdp-prepare-order: FSDP2 was not given one model with its optimizer.
  fsdp-wrap-failed: FSDP cannot wrap the layers as asked.
  dtensor-mixed-clipping: Tensor and DTensor mixed in gradient clipping.
  dtensor-mixed-matmul: The same in a matrix product.
  dtensor-mixed: The same anywhere else.
  dtensor-unsupported: An operation DTensor lacks, or another error inside it.
  weight-not-gathered: '`''weight'' must be 2-D`.'
  device-mesh-mismatch: A device mesh has no such name or index.
  image-tokens-mismatch: A vision model's placeholders and features differ in number.
  logits-labels-mismatch: Logits and labels of different lengths, as in a vocabulary-parallel loss.
  index-out-of-range: A token, label or position beyond its table.
  sequence-too-long: An overlong example.
  loss-scale-exhausted: fp16 overflows at every loss scale.
  nan-sequence-parallel: A NaN loss, where the log shows that sequence parallelism is on.
  nan-loss: Any other NaN loss.
  resume-mismatch: Saved state does not fit the model.
  recompute-mismatch: Checkpointing recomputed other tensors.
  attribute-missing: A trainer, config, tokenizer or optimizer lacks an attribute.
  arguments-mismatch: A call's wrong arguments.
  name-undefined: '`NameError`.'
  division-by-zero: '`ZeroDivisionError`.'
  variable-missing: An unset environment variable.
  value-type-mismatch: Text used as a number, or a list as a tensor.
  script-invalid: A syntax error, or a relative import in a script.
  shape-mismatch: Shapes that do not fit.
  path-exists: '`FileExistsError`.'
  permission-denied: A file may not be read or written.
  text-undecodable: A file is not valid JSON, or not in the encoding expected.
  script-error: Any other Python error or failed check in the script's own code.
  zero-failed: Any other error inside DeepSpeed's ZeRO.
  fsdp-failed: Any other error inside FSDP.
  compile-failed: '`torch.compile` or Triton failed.'
  zero3-first-broadcast: A traceback, even a cut-off one, inside ZeRO-3's first broadcast.
  checkpoint-failed: torch's distributed checkpoint failed, with no known reason.
  command-missing: A shell found no such command or folder, often over ssh.
  data-loading-failed: A data set, a data loader worker or a collator failed.
  data-parallel-failed: An error under `nn.DataParallel`.
  worker-died: A data, Ray or vLLM worker died, crashed or was killed.
  nccl-failed: An NCCL error whose reason no other signature knows; the reason is quoted.
  collective-timeout: NCCL's watchdog, or a gloo or store time-out; names the ranks that did not report it.
  nccl-error: An NCCL error with no reason given.
  cuda-error: A device-side assertion, an illegal access or another CUDA error.
  stopped: SIGTERM, `scancel` or Ctrl-C.
  peer-lost: A connection that a peer closed or reset.
