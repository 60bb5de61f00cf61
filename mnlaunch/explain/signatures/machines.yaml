# Memory
- code: collective-mismatch
  patterns:
    - Tried to allocate more than 1EB memory
  summary: >-
    A rank tried to allocate more than an exabyte: the size that it was given is nonsense.
  fix: >-
    ranks that are out of step read a peer's tensor as an object's length. Look for a gather or a broadcast that only
    some ranks run, and call torch.cuda.set_device(LOCAL_RANK) before the first one. TORCH_DISTRIBUTED_DEBUG=DETAIL
    names the call.
- code: output-not-gatherable
  repeats: true
  patterns:
    - Unsupported types? \(.{1,200}\) passed to .(_pad_across_processes|_gpu_gather|_gpu_broadcast)|Can.t apply _(pad_across_processes|gpu_gather|gpu_broadcast)\w* on object|Unsupported type for concatenation
  summary: Something that is no tensor was to be sent between ranks.
  fix: >-
    in evaluation, set use_cache to false, drop such outputs in preprocess_logits_for_metrics, or use gather_object. For
    strings or None in a batch, set dispatch_batches to false.
- code: collective-misuse
  repeats: true
  patterns:
    - Tensors must be (contiguous|non-overlapping and dense)|input tensor must be the same size as output size times world size
    - Argument .{1,2}(gather|scatter)_list.{1,2} must (NOT )?be specified|Must provide object_gather_list|Invalid function argument\. Expected parameter
    - (Global|Group) rank \d+ is not part of (the )?group|Invalid process group specified|The given group does not exist|is not registered, please create group with
    - ProcessGroup(Gloo|NCCL|MPI) does not support|Backend (gloo|nccl) does not support|no support for _(allgather|reduce_scatter)_base|Cannot use ReduceOp\.AVG with Gloo|monitored_barrier is only implemented|data type is not supported for NCCL
    - Parent communicator missing in eager initialization|Tensor list input to scatter/gather must match|All tensor operands to scatter/gather must have the same
    - device_ids not supported for the selected backend
  summary: A collective was called with a tensor, a list or a group that it or its backend does not accept.
  fix: >-
    change what the line names: pass contiguous tensors and one output a rank, use a live group that holds this rank,
    and NCCL for GPU tensors.
- code: collective-mismatch
  kind: unknown
  patterns:
    - Invalid mt19937 state
  summary: A rank got an invalid state for its random number generator.
  fix: >-
    accelerate broadcasts that state when a prepared data loader starts, so iterate it on every rank, not only the main
    one. If you do, try NCCL_P2P_DISABLE=1 and run `mnlaunch preflight`.
- code: gpu-out-of-memory
  repeats: true
  patterns:
    - (CUDA|HIP) out of memory
    - Cuda failure (2 )?.out of memory
    - CUBLAS_STATUS_ALLOC_FAILED
    - Failed to CUDA calloc
    - Failed to CUDA malloc
    - torch\.(cuda\.)?OutOfMemoryError
    - CUDNN_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation
    - (NPU|XPU) out of memory|CUDA (driver|runtime) error.{0,8} out of memory|cuda runtime error \(2\)|Triton Error \[CUDA\]. out of memory
    - No executable batch size found
    - Evaluation hit an out-of-memory error|Error out of memory at line \d+ in file|CUSOLVER_STATUS_ALLOC_FAILED
  summary: A GPU ran out of memory.
  fix: >-
    run `mnlaunch plan JOB` for a layout that fits: a smaller batch.micro or max_length, activation checkpointing,
    a higher ZeRO stage or more tp. Check with nvidia-smi that no other process holds the GPU.
- code: gpu-out-of-memory
  repeats: true
  patterns:
    - (CUDA|HIP) error. out of memory
  summary: A CUDA call ran out of memory, on the GPU or in pinned host memory.
  fix: >-
    check with nvidia-smi that no other process holds the GPU, and run `mnlaunch plan JOB` for a layout that fits. If
    the traceback ends in pin_memory, turn that off or offload less.
- code: gpu-out-of-memory
  repeats: true
  patterns:
    - No available memory for the cache blocks|larger than the (maximum number of tokens that can be stored in|available) KV cache
    - Free memory on device .{1,60} is less than desired GPU memory utilization
  summary: vLLM has too little GPU memory for its weights and its KV cache.
  fix: >-
    lower its max_model_len, or fit gpu_memory_utilization to what training leaves free, or give it GPUs of its own.
- code: host-out-of-memory
  repeats: true
  patterns:
    - DefaultCPUAllocator. (can't allocate|not enough) memory
    - \bMemoryError\b
    - std::bad_alloc
    - \[Errno 12\] Cannot allocate memory
    - Detected \d+ oom[-_]kill event
    - tasks? [\d,-]+. Out Of Memory
    - Out of memory. Killed process
    - Exceeded (job|step) memory limit
    - OOMKilled|killed due to the node running low on memory|ArrowMemoryError
    - unable to mmap .{0,300}Cannot allocate memory
    - Failed to malloc \d+ bytes|Cannot allocate memory \(os error 12\)
    - ray\.exceptions\.OutOfMemoryError|The paging file is too small|Unable to allocate [\d.]+ [MGT]iB for an array
  summary: A process could not get the host memory that it needed (RAM, not the GPU's).
  fix: >-
    ask for more memory (under Slurm, `mem: 0` takes the whole node's), offload less, or use fewer data loader
    workers. `mnlaunch plan JOB` estimates the host memory.
- code: shared-memory-full
  repeats: true
  patterns:
    - (exit ?code|return code)\s*[:=]?\s*(-7|135)\b
    - Signal 7 \(SIGBUS\)|Bus error
  summary: >-
    A process died of a bus error (SIGBUS, exit code -7): memory that it had mapped, from /dev/shm or a file, was not
    there.
  fix: >-
    enlarge /dev/shm (docker run --shm-size=16g or --ipc=host; in Kubernetes, an emptyDir with medium Memory). If it is
    large already, check whether a memory-mapped data or model file changed during the run.
- code: shared-memory-full
  repeats: true
  patterns:
    - insufficient shared memory
    - Error while creating shared memory segment
    - Error while attaching to shared memory segment|failed to extend /dev/shm|posix_fallocate failed
    - No space left on device.{0,40}/dev/shm
    - unable to (write to file|allocate shared memory).{0,20}</?torch_
    - failed to create shared memory file|Could not map /dev/shm|shm_open failed|unable to open shared memory object(?!.*Too many)
    - unable to (allocate shared memory\(shm\)|mmap \d+ bytes from file </torch_)
  summary: Shared memory (/dev/shm) could not be created, enlarged or opened.
  fix: >-
    enlarge /dev/shm (docker run --shm-size=16g or --ipc=host; in Kubernetes, an emptyDir with medium Memory). For NCCL,
    NCCL_SHM_DISABLE=1 gets round it.
- code: worker-died
  patterns:
    - is killed by signal. Killed
  summary: A data loader's worker process was killed from outside (SIGKILL).
  fix: look for "Killed process" in `dmesg -T` on that node. If it is there, ask for more memory or use fewer workers.
- &killed
  code: rank-killed
  patterns:
    - (\(exitcode:|return code =|exit code) (-9|137)\b
    - died with <Signals.SIGKILL
    - ^Killed$|line \d+. +\d+ Killed\b
    - terminated with signal SIGKILL|exited on signal 9\b
    - Child process with PID \d+ terminated with code -9\b
  summary: A process of the run was killed from outside (SIGKILL, exit code -9).
  fix: >-
    the kernel does that when host memory runs out: look for "Killed process" in `dmesg -T` on that node, or
    OUT_OF_MEMORY in `sacct`. If it is there, ask for more memory, offload less, or use ZeRO stage 3, where no rank
    loads the full model.
- <<: *killed
  unless: step-ended
  patterns:
    - tasks? [\d,-]+. Killed$
- <<: *killed
  unless: forced-kill
  patterns:
    - exitcode +. -9\b|Signal 9 \(SIGKILL\)
- code: worker-died
  patterns:
    - Unexpected (segmentation fault|floating-point exception) encountered in worker|is killed by signal. (Segmentation|Floating|Illegal|Aborted)
  summary: A data loader's worker process crashed in native code.
  fix: run with no workers and PYTHONFAULTHANDLER=1 to see where.
- code: rank-crashed
  patterns:
    - (exit ?code|return code)\s*[:=]?\s*(-11|-4|-8|139)\b
    - Signal (11|4|8) \(SIG|Segmentation fault|Illegal instruction(?! was)|Floating point exception|died with <Signals.SIG(SEGV|ILL|FPE)
    - double free or corruption|free\(\). invalid (pointer|size)|malloc\(\). (corrupted|invalid)
    - terminated with signal SIG(SEGV|ILL|FPE)|Caught signal 11\b
    - corrupted (size vs\. prev_size|double-linked list)|munmap_chunk\(\). invalid pointer|stack smashing detected|(exit ?code|return code)\s*[:=]?\s*3221225477
    - Fatal Python error. (PyGILState|PyThreadState|_enter_buffered_busy|\w+_dealloc)
  summary: A process of the run crashed in native code.
  fix: >-
    set PYTHONFAULTHANDLER=1 to see where. Rebuild compiled extensions (flash-attn, DeepSpeed's ops in
    ~/.cache/torch_extensions) for this torch and this processor.
- code: disk-full
  repeats: true
  patterns:
    - No space left on device|Disk quota exceeded
    - Not enough disk space
  summary: A write failed because a disk or a quota is full.
  fix: free some space or move train.output_dir, and set train.save_total_limit.
- code: disk-full
  repeats: true
  patterns:
    - PytorchStreamWriter failed writing
    - inline_container\.cc.{0,20}unexpected pos
  summary: torch.save could not write its file.
  fix: check the free space and the quota there, and that only one rank writes the file. Set train.save_total_limit.
- code: open-files-limit
  repeats: true
  patterns:
    - Too many open files
    - received 0 items of ancdata
  summary: A process reached its limit of open files.
  fix: raise `ulimit -n` on every node (under Slurm, before you submit), or use fewer data loader workers.
- code: process-limit
  patterns:
    - can't start new thread|pthread_create failed|libgomp. Thread creation failed|ThreadPoolBuildError
    - fork. (retry. )?Resource temporarily unavailable
  summary: A process could not start another thread or process.
  fix: raise `ulimit -u` or the container's pids limit, or lower OMP_NUM_THREADS and the numbers of workers.

# Shared file systems
- code: stale-file-handle
  patterns:
    - Stale (NFS )?file handle
  summary: A file on a network file system was replaced or deleted while this process used it.
  fix: >-
    put TRITON_CACHE_DIR and TORCH_EXTENSIONS_DIR on each node's own disk, as `mnlaunch run` does. For a data or model
    cache, fill it once before the job.
- code: checkpoint-race
  patterns:
    - (No such file or directory|Directory not empty|File exists).{0,400}tmp-checkpoint-
    - (Directory not empty|File exists).{0,400}checkpoint-\d+
  summary: >-
    A checkpoint folder was gone, or already there and not empty, when this rank came to write, rename or delete it.
  fix: >-
    ranks that share output_dir race for it: upgrade transformers (4.36 to 4.38 renamed on every node), and leave
    save_on_each_node off where the nodes share it.
- &race
  code: cache-race
  patterns:
    - (FileNotFoundError|FileExistsError|Directory not empty|Text file busy).{0,400}(\.triton|triton/|torchinductor|\.incomplete|\.arrow\b|huggingface/datasets|/\.locks/)
    - Device or resource busy.{0,300}\.nfs[0-9a-f]
    - has no attribute .{1,80}transformers_modules|module .transformers_modules\S{1,200} has no attribute|No module named .transformers_modules
    - (FileNotFoundError|FileExistsError|Directory not empty).{0,400}(torch_extensions/.{0,100}lock|huggingface/modules|unsloth_compiled_cache)
    - another evaluation module instance is already using the local cache file
  summary: A file in a cache was missing, incomplete or in use.
  fix: >-
    ranks that fill one cache at once do that to each other: fill it before the job, or let one rank go first
    (main_process_first). Keep compilers' caches (TRITON_CACHE_DIR) on each node's own disk.
- <<: *race
  frame: triton/runtime/cache|_inductor/codecache|file_baton
  patterns:
    - FileNotFoundError|FileExistsError|OSError|JSONDecodeError|EOFError
- code: file-lock-failed
  patterns:
    - No locks available|FileSystem does not appear to support flock
    - file lock .{1,400} could not be acquired
  summary: A file lock could not be taken.
  fix: >-
    move HF_HOME and HF_DATASETS_CACHE to a local disk, or have the file system mounted with flock. Some network file
    systems have no locks.
- code: storage-failed
  patterns:
    - \[Errno (5|107|108|121)\] (Input/output error|Transport endpoint|Cannot send after|Remote I/O)|Input/output error \(os error
  summary: The file system returned an I/O error.
  fix: check the mount on that node (`dmesg -T`), and tell its administrators.

# The scheduler
- code: time-limit
  patterns:
    - CANCELLED AT \S+ DUE TO TIME LIMIT
  summary: Slurm ended the job at its time limit.
  fix: raise slurm.time, or submit again to resume from the last checkpoint.
- code: preempted
  patterns:
    - CANCELLED AT \S+ DUE TO (PREEMPTION|JOB REQUEUE)
  summary: Slurm preempted or requeued the job.
  fix: let it start again; it resumes from the last checkpoint.
- code: node-failed
  patterns:
    - (actor|task|worker).{0,40}because its node has died|NodeDiedError
  summary: Ray lost a node.
  fix: read raylet.out and `dmesg -T` on that node. Preemption and a lack of host memory are the usual reasons.
- code: node-failed
  patterns:
    - DUE TO NODE FAILURE|Node failure on \S
  summary: Slurm lost a node of the job.
  fix: submit again with that node in slurm.exclude, and tell the cluster's administrators.
- code: slurm-authentication
  patterns:
    - Munge (en|de)code failed|If munged is up, restart with
    - error. .{0,200}(Job credential (expired|revoked)|Invalid job credential|Protocol authentication error)
  summary: Slurm could not authenticate a request or a job's credential.
  fix: >-
    check with `munge -n | unmunge` that munged runs there; a container needs its socket mounted. If it does, ask the
    cluster's administrators to compare the nodes' clocks and keys. A credential also expires in a slow prolog.
- code: sbatch-refused
  repeats: true
  patterns:
    - (sbatch|srun|salloc). error. (Batch job submission failed|Unable to allocate resources|Unable to create step|Invalid generic resource)
    - (sbatch|srun). (error|fatal). (Batch script contains DOS|invalid partition|CPU binding outside of job step|SLURM_MEM_PER_CPU.{1,80}mutually exclusive)
  summary: Slurm refused the job or its step.
  fix: compare the request with `sinfo` and your account's limits. A step cannot ask for more than its job has.
- code: sbatch-refused
  repeats: true
  patterns:
    - (sbatch|srun|salloc). (unrecognized option|invalid option|option .{1,60} (requires an argument|is ambiguous|doesn.t allow))
    - (sbatch|srun|salloc). (error|fatal). (Invalid (--\S+ specification|numeric value|node count|time limit)|No command given|Invalid directive)
  summary: Slurm's command does not know this option, or cannot use its value.
  fix: >-
    compare it with `srun --help` on this cluster: plugins add options, and releases differ. An empty shell variable is a
    common reason.
- code: sbatch-refused
  kind: symptom
  patterns:
    - srun. error. (Task launch for|Application launch failed|.{0,60}Job credential|task \d+ launch failed)|slurmstepd\S{0,70} error. spank. required plugin \S+ (?!job_epilog|task_exit|exit)
  summary: Slurm could not start the tasks on a node.
  fix: try `srun -w NODE true` there, and ask the cluster's administrators for that node's slurmd log.

# Signals and remote commands
- code: terminal-closed
  patterns:
    - got signal. 1\b|Received (1|Signals.SIGHUP) death signal|closing signal SIGHUP
    - tasks? [\d,-]+. Hangup|^Hangup$
  summary: The run got SIGHUP, the signal that a closed terminal or ssh session sends.
  fix: >-
    start it inside tmux or screen, with setsid, or as a batch job. nohup does not protect torchrun, which sets its own
    handler.
- &ssh
  code: ssh-failed
  repeats: true
  patterns:
    - ssh -o PasswordAuthentication=no .{1,300}non-zero exit|was not reachable via ssh
    - Permission denied \((publickey|password|gssapi)|Permission denied, please try again|Host key verification failed
    - ssh. (connect to host|Could not resolve hostname)|(kex|ssh)_exchange_identification
    - rcmd. socket. Permission denied|pdsh@.{1,200}(connect. (Connection refused|timed out|No route)|No such rcmd module)
  summary: The launcher could not log in to a host without a password, or lost its session there.
  fix: >-
    make `ssh HOST hostname` work without a prompt from the launching node to every host, itself included. For pdsh,
    export PDSH_RCMD_TYPE=ssh. Under Slurm, use srun and no hostfile.
- <<: *ssh
  kind: place
  repeats: false
  patterns:
    - ssh exited with exit code 255
- code: hostfile-invalid
  repeats: true
  patterns:
    - Hostfile (contains|is empty|is not formatted)|host \S+ is already defined
    - no extra nodes available via hostfile|not found in hostfile|No slot .{1,20} specified on host|Cannot specify num_nodes/gpus
  summary: DeepSpeed's launcher cannot use the hostfile, or its flags ask for hosts or slots that are not in it.
  fix: give each host one line, such as `node-a slots=8`. Use either --include or --num_gpus.
