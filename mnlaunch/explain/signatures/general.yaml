# Where it stopped
- code: zero3-first-broadcast
  kind: place
  needs: zero3-init
  patterns:
    - '\bdist\.broadcast\(|, in broadcast\b'
  summary: The run stopped inside ZeRO-3's broadcast of the model's weights.
  fix: >-
    suspect the network before the model, since this is the first traffic between the ranks. Run `mnlaunch preflight` on
    every node; it tests the interfaces, ports and packet sizes that this broadcast uses.
- code: checkpoint-failed
  kind: place
  patterns:
    - CheckpointException ranks
  summary: Saving or loading a distributed checkpoint failed on the ranks that the line lists.
  fix: >-
    pass the whole log, where their own errors follow. Check that every node sees the checkpoint's folder, and that the
    model is the one that saved it.
- code: command-missing
  kind: place
  explains: [module-missing, binary-mismatch, op-build-failed, version-mismatch, cuda-version, variable-missing]
  patterns:
    - execve\(\). \S{0,300}(\.(ba)?sh|activate|conda|mamba|pip3?|source|module|\buv). (No such file|Permission denied|Exec format)
    - (line \d+|sh|sh. \d+). (source. |\.. )?\S{0,300}(activate|\.(ba)?sh|bashrc). (No such file|Permission denied|not found)
    - \b(conda|mamba|micromamba|module|ml|source|spack|uv). (command )?not found
    - CondaError. Run .conda init|CommandNotFoundError. Your shell has not been|EnvironmentNameNotFound|EnvironmentLocationNotFound|Could not find conda environment
    - Lmod has detected the following error|ERROR. Unable to locate a modulefile
  summary: A command or a script that sets up the environment could not be run.
  fix: >-
    put it at that path on every node. A batch job does not read your shell's start-up files: source conda.sh or the
    module system's profile first. `set -e` stops a script at such a line.
- code: command-missing
  kind: place
  patterns:
    - ': command not found|execve\(\). .{1,300}No such file|can.t open file .{1,400}No such file|exit(ed with exit)? code 127\b'
    - (bash|sh|slurm_script). (line \d+. |\d+. )?.{1,300}(No such file or directory|. not found$)
  summary: A shell or a launcher could not find a command, a script or a folder.
  fix: >-
    install it at the same path on every node, and activate the environment there (slurm.setup, or .deepspeed_env). ssh
    and pdsh start without your environment or working folder.
- code: script-invalid
  kind: place
  patterns:
    - line \d+. .{1,300}(unbound variable|bad substitution|cannot execute)|bad interpreter|sh. \d+. (Bad substitution|set. Illegal option)
  summary: The shell could not run a line of a script, or the script itself.
  fix: >-
    correct the line that is named. Start the script with bash, and save it with Unix line ends (`dos2unix`).
    `mnlaunch check` reads launch scripts.
- code: flag-unknown
  kind: place
  patterns:
    - '\w: (unrecognized option|invalid option|unknown option)\b|^(Error. )?unknown (option|flag|shorthand flag). '
  summary: A command does not know one of its options.
  fix: compare the option with that command's --help on that node, where another release may be installed.
- code: data-loading-failed
  kind: place
  patterns:
    - Caught \w+ in (DataLoader worker process|pin memory thread)
  summary: The error was raised while a data loader read samples or made a batch.
  fix: >-
    run with no data loader workers and print the sample; look for a missing field or file in that row.
- code: data-loading-failed
  kind: unknown
  frame: data_collator\.py|_utils/collate\.py|, in \w{0,40}collate\w{0,40}$
  patterns:
    - (Key|Index|Type|Value|Attribute|Assertion)Error
  summary: The collator could not make a batch of these samples.
  fix: >-
    print the samples that it got; look for a missing field, a None, or a column of text that should have been removed.
- code: data-loading-failed
  kind: unknown
  frame: ^(?!.*(-packages/|/lib/python|<frozen)).*, in __getitem__$
  patterns:
    - (Key|Index|Type|Value|Attribute|Assertion)Error
  summary: The error was raised in the script's own __getitem__.
  fix: print the index and the row there; look for an empty or malformed one.
- code: data-parallel-failed
  kind: place
  patterns:
    - Caught \w+ in replica \d+ on device
  summary: The error was raised under nn.DataParallel, where one process drives every GPU.
  fix: >-
    start one process a GPU with `mnlaunch run` or `accelerate launch`, or leave one GPU visible. The Trainer falls back
    to nn.DataParallel when no launcher starts it.
- &replicas
  code: data-parallel-failed
  kind: unknown
  patterns:
    - 'zip argument #\d+ must support iteration|Gather got an input of invalid size|Input tensor at index \d+ has invalid shape|chunk expects at least a 1-dimensional tensor|Gather function not implemented for CPU|All dicts must have the same number of keys'
  summary: nn.DataParallel could not split the inputs or join the outputs of its GPUs.
  fix: >-
    return only such tensors from forward(), or start one process a GPU with `mnlaunch run` or `accelerate launch`.
- <<: *replicas
  frame: torch/nn/parallel/(scatter_gather|_functions|comm)\.py
  patterns:
    - (Type|Assertion)Error
- code: worker-died
  kind: place
  patterns:
    - DataLoader worker \(pid.{0,40}exited unexpectedly|One of the subprocesses has abruptly died|Pin memory thread exited
  summary: A process that loads or prepares data died.
  fix: use fewer workers, or none to see its error. Check the free memory and the size of /dev/shm.
- code: worker-died
  kind: place
  patterns:
    - ray\.exceptions\.(ActorDiedError|RayActorError|WorkerCrashedError|ActorUnavailableError)|Engine core initialization failed|EngineDeadError|BrokenProcessPool
  summary: A worker process of Ray, vLLM or a process pool died, or did not start.
  fix: >-
    read that worker's own log (for Ray, under /tmp/ray/session_latest/logs), and look for the OOM killer in `dmesg -T`
    on its node.
- code: nccl-failed
  kind: place
  patterns:
    - (Last error.|NCCL WARN) +Cuda failure
  summary: A CUDA call inside NCCL failed, with the error that this line names.
  fix: >-
    run `mnlaunch preflight`, then the job with NCCL_DEBUG=INFO. Check that NCCL's build suits the driver and the GPU,
    and try NCCL_CUMEM_ENABLE=0 or NCCL_P2P_DISABLE=1.
- &nccl
  code: nccl-failed
  kind: place
  patterns:
    - Last error. +(?!.*(closed|reset) by (remote )?peer|.*Broken pipe|.*(NCCL e|nccl\w+E)rror|.*Last error|Exception raised)\S
  summary: NCCL failed, for a reason that mnlaunch does not know. This is NCCL's last warning.
  fix: run `mnlaunch preflight`, then the job with NCCL_DEBUG=INFO, which prints what led up to it.

# Symptoms
- code: collective-timeout
  kind: symptom
  patterns:
    - watchdog got stuck for
    - Heartbeat monitor timed out
  summary: torch's NCCL watchdog stopped responding, and its monitor timed out.
  fix: >-
    take the stacks with py-spy, and look for a hung CUDA call or a thread that holds the GIL. If the rank was only
    slow, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.
- code: collective-timeout
  kind: symptom
  patterns:
    - Watchdog caught collective operation timeout
    - Timeout at NCCL work|ran for \d+ milliseconds before timing out
    - Timed out waiting \d+ms|store->get\(.{1,20}\) got error. (wait timeout|Socket Timeout)
    - Timed out waiting \d+ms for (recv|send) operation
    - failed to pass monitoredBarrier
    - setting up NCCL communicator.{0,300}([Tt]imeout|timed out)
    - wait timeout after \d+ms|Socket Timeout
  summary: A wait for other ranks timed out.
  fix: >-
    start with the ranks that did not report it: read their logs, or take their stacks with py-spy. If it happened at
    the start, run `mnlaunch preflight`. If one rank was only slow (preparing data, saving), raise train.ddp_timeout.
- code: collective-timeout
  kind: symptom
  patterns:
    - while rank \d+ has inconsistent 0 params
  summary: When DDP compared the ranks' models, a peer's count of parameters read 0.
  fix: >-
    that peer may have been late, dead or unreachable: read its log, and run `mnlaunch preflight`. If it was only slow
    to load, raise train.ddp_timeout.
- &unexplained
  code: nccl-error
  kind: symptom
  patterns:
    - nccl(System|Internal|UnhandledCuda)Error|ncclInvalid(Usage|Argument)
    - NCCL [Ee]rror.{0,200}(unhandled (system|cuda) error|internal error|invalid (usage|argument))
    - NCCL failure|-> [1-5] \[Async thread\]
    - NCCL error in. (?!.*(remote process|aborted))
  summary: NCCL failed, and this log does not say why.
  fix: run `mnlaunch preflight`, then the job with NCCL_DEBUG=WARN, which prints the call that failed.
- code: cuda-error
  kind: place
  patterns:
    - device-side assert triggered
    - thread. \[[\d,]+\] Assertion
  summary: An assertion failed inside a CUDA kernel. The traceback may point at a later line.
  fix: read the assertion, and run with CUDA_LAUNCH_BLOCKING=1 or on the CPU to find the line.
- code: cuda-error
  kind: place
  patterns:
    - an illegal memory access was encountered
    - misaligned address|an illegal instruction was encountered|CUBLAS_STATUS_\w+ when calling|cuDNN error|CUDA error. (invalid (argument|configuration)|unknown error)
    - CUDA error. (the launch timed out|invalid resource handle)|Unable to find a valid cuDNN algorithm|unable to find an engine to execute
    - CUDA error. (operation not (permitted|supported)|device not ready|invalid (program counter|device function)|too many resources requested|hardware stack error)|cuDNN Frontend error|CUSOLVER_STATUS_\w+|CUFFT_INTERNAL_ERROR|HIP error. (invalid|an illegal)|Error \w[\w ]{1,40} at line \d+ in file \S{0,100}(ops\.cu|pythonInterface)
    - (Error|exception|what\(\)). +CUDA (driver )?error. \w
  summary: >-
    CUDA or one of its libraries reported an error. The traceback may point at a later line than the one at fault.
  fix: >-
    run with CUDA_LAUNCH_BLOCKING=1 to find the line. If it keeps to one node, look for Xid lines in `dmesg -T` there.
- &stopped
  code: stopped
  kind: symptom
  patterns:
    - got signal. (2|15)\b|Received .{0,20} death signal|failed \(exitcode. -(2|15)\)
    - JOB \S+ ON \S+ CANCELLED AT
    - free variable .kill_cmd.
  summary: The run was told to stop (SIGTERM or Ctrl-C).
  fix: >-
    if nobody cancelled it, pass the logs of every node, since a launcher stops its ranks when another fails, and look
    at the scheduler's record.

# Consequences
- code: peer-lost
  kind: consequence
  patterns:
    - Connection (closed|reset) by (remote )?peer
    - Broken pipe|BrokenPipeError
    - Failed to (recv|send), (got|sent) 0 bytes
    - ncclRemoteError|remote process exited|NCCL communicator was aborted
    - Rendezvous(Connection|Closed)Error
    - Connection was likely closed|Observed flight recorder dump signal|Received a dump signal|Connection closed by (localRank|peer)
    - -> 6 \[Async thread\]
    - successfully reached monitoredBarrier, but received errors
  summary: A connection to another process broke. The reason is not in this log.
  fix: >-
    pass the logs of every node; a peer has usually failed first. If it left no log, look at its `dmesg -T` and the
    scheduler's record.
- <<: *unexplained
  kind: consequence
  patterns:
    - Some NCCL operations have failed or timed out|Exception \(either an error or timeout\) detected by watchdog
    - NCCL WARN \S+ -> ?\d
- <<: *stopped
  kind: consequence
  patterns:
    - STEP \S+ ON \S+ CANCELLED AT|tasks? [\d,-]+. (Terminated|Killed)$|srun. (forcing job termination|Force Terminated)
  summary: >-
    Slurm ended the step and killed its tasks. That is only a consequence, of another failure or of a cancellation. The
    reason is not in this log.
  fix: pass the logs of every node, with standard error, and read `sacct -j JOB -o JobID,State,ExitCode,NodeList`.
- <<: *stopped
  kind: consequence
  patterns:
    - \bKeyboardInterrupt\b|^Terminated$
- code: rank-failed
  kind: consequence
  patterns:
    - (exit ?code|return code)\s*[:=]?\s*(-6|134)\b|Signal 6 \(SIGABRT\)|(died with <Signals.|terminated with signal )SIGABRT
    - line \d+. +\d+ Aborted\b|(tasks? [\d,-]+. |^)Aborted( +\(core dumped\))?$
  summary: A rank aborted (SIGABRT, exit code -6). The reason is not in this log.
  fix: >-
    pass the ranks' standard error too. Native code prints its reason before it aborts, as NCCL's watchdog does after a
    time-out.
- code: rank-failed
  kind: consequence
  patterns:
    - ChildFailedError
    - (exitcode|return code)\s*[:=]\s*-?[1-9]
    - Exited with exit code [1-9]|RuntimeError. .{0,60}exited with non-zero (exit )?(status|code) \d+$
    - CalledProcessError. Command .{0,300}(python|deepspeed|torchrun)
    - ProcessExitedException. process \d+ terminated with exit code|Child process with PID \d+ terminated with code|An issue was found when launching the training
  summary: A launcher saw a rank fail, but the rank's own error is not in this log.
  fix: pass the ranks' standard error too; the cause is printed above the launcher's summary.

# Last, so that they take only the warnings that nothing above knows.
- <<: *nccl
  needs: nccl-error
  patterns:
    - NCCL WARN (?!\[(Service thread|Proxy)|Proxy|Socket recv failed|comm)
- <<: *nccl
  kind: unknown
  patterns:
    - NCCL WARN (?!\[(Service thread|Proxy)|Proxy|Socket recv failed|comm)
