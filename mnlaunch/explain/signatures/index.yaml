# What mnlaunch knows about failures. `explain` and the supervisor both read it.
#
# A line belongs to the first signature with a pattern that is found in it, so narrow ones come before wide ones.
# Letter case does not count in signatures and clues.
#   summary  only what every one of the entry's patterns proves. Likely reasons belong in the fix.
#   kind     cause (the default); unknown, for a wide sort of error that ranks like one that nothing knows; place, where
#            a run stopped, or a fault that a run may survive; symptom, which has several possible causes;
#            consequence, which follows from a failure elsewhere. Each yields to the kinds before it.
#   repeats  a restart would fail the same way.
#   needs    a clue that must be somewhere in the logs too.
#   unless   a clue after which these lines no longer count.
#   explains codes that an earlier line of this entry outranks, since they follow from it.
#   frame    a pattern for the innermost frame of the traceback that the line ends.
#   fallback with a frame: only for an error that no other signature knows, not even a wide one.

# Only lines that hold one of these, in any letter case, are read. That is what makes a scan fast.
words: [error, exception, warn, exit, signal, nan, kill, timeout, timed out, fail, memory, assert, traceback, interrupt,
        core dumped, broadcast, zero_init, sequence, duplicate gpu, got completion, "✗", fatal, abort, terminat,
        denied, refused, not found, no such, "ssh", unable to, hangup, panick, train_runtime, training complet,
        "finished:", finalizers, recomputed, mismatch, "nccl info bootstrap", "net/", segmentation, illegal, too many,
        not set, async thread, unexpectedly, corrupt, in replica, inconsistent compute,
        has died, "✓ finished", preflight, "mnlaunch: started", " option", " flag:", backoff, back-off, errimage, invalidimage,
        docker daemon, "low on resource", " exceeds ", unbound variable, bad interpreter, bad substitution, cannot execute]

# Printed by healthy runs too, or by a step that is tried again.
harmless:
  - NCCL INFO(?! Bootstrap ?. Using |.{0,60}\[Async thread\])
  - \b[A-Z]\w{0,40}Warning\b
  - The hostname of the client socket cannot be retrieved
  - 'errno: 97 - Address family not supported'
  - will retry|willRetry=1| - retrying \(try=
  - since the APIs are compatible|\[(WARNING|NO|OKAY)\]  |^df. |TF-TRT|Unable to register cu\w+ factory|dso_loader
  - Failed to open libibverbs|Could not find a path for pattern|initialization failed$|OFI .{0,60}[Nn]o eligible providers
  - ^\s*(File "|self\.|return )|\bframe #\d
  - '(^|  )(except |assert (?!len\(self\.ckpt_list\)|all_groups?_norm|param\.ds_status == Zero))'  # but for bare assertions that are known
  - Last error:\s*$
  - non-fatal async event|Got async event ?. (port active|client reregistration|GID table change|communication established)
  - collect2. error|compiler_compat/ld|libaio\.h  # DeepSpeed's probes for optional ops; a failed build says more
  - from LD_PRELOAD cannot be preloaded
  - '^│ +\d+ │|^\d+ {2,}\S'  # source lines that rich and IPython print around a frame
  - error_file|To enable traceback see

# The end of training. Errors above it were survived.
finished:
  - '[''"]train_runtime[''"]: |train_runtime +='
  - Training completed\. Do not forget|Process \d+ exits successfully|✓ Finished

clues:
  no-connection:
    - connectFullMesh failed|Connect timeout|Connection refused|No route to host|Network is unreachable
    - client socket has (timed out|failed to connect)|connect.{0,80}(failed|timed out)
  nccl-error:
    - nccl(System|Internal|UnhandledCuda)Error|ncclInvalid(Usage|Argument)|NCCL error|NCCL failure
  forced-kill:  # torchrun itself kills the ranks that ignore its SIGTERM
    - forcefully exiting via
  step-ended:  # Slurm itself kills the tasks that are left
    - srun. (forcing job termination|Job step aborted|Terminating (job step|StepId)|Force Terminated|got SIGCONT)
    - (STEP|JOB) \S+ ON \S+ CANCELLED AT
  zero3-init:
    - partition_parameters\.py.{0,30} in _zero_init_param
  sequence-parallel:
    - '(?i:sequence[_ -]?parallel(ism|_enabled)?["'']?[\s.:=]{1,80}["'']?(true|on|enabled|1)\b)'
    - '(?i:sequence[_ -]?parallel_(size|degree)["'']?[\s.:=]{1,80}([2-9]|1\d))'
    - '--(enable[_-])?sequence[_-]parallel(ism)?(\s+--|\s*$)'
    - \bSequenceParallel\b

# The files of signatures beside this one, in the order in which they are tried.
topics: [containers, machines, launch, network, setup, packages, inputs, checkpoints, sharding, model, parallelism,
         numerics, wide, general]
