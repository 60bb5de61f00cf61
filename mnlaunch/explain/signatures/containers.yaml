# Containers that do not start: Pyxis and enroot, Apptainer, Docker and Kubernetes
- code: container-failed
  patterns:
    - (unrecognized|invalid) option.{0,5}--(no-)?container-|SPANK plugin .pyxis. option .{1,40} not found
  summary: Slurm does not know Pyxis's container options here.
  fix: >-
    check that `srun --help` lists --container-image, on the login node and on the others. If not, ask the cluster's
    administrators to install Pyxis and enroot, or use the cluster's own runtime, such as Apptainer.
- code: container-failed
  patterns:
    - (pyxis|enroot|FATAL. |failed to register layer|failed to (pull and unpack|extract layer)).{0,600}(No space left on device|Disk quota exceeded)
  summary: A disk or a quota filled up while the container's image was fetched or unpacked.
  fix: >-
    free some space, or move the runtime's folders: ENROOT_CACHE_PATH, ENROOT_DATA_PATH and ENROOT_TEMP_PATH;
    APPTAINER_CACHEDIR and APPTAINER_TMPDIR; or Docker's data-root.
- code: container-failed
  patterns:
    - mount source \S+ doesn.t exist|bind source path does not exist|destination \S+ doesn.t exist in container|enroot-mount. failed to
    - (FATAL. |Error response from daemon. |container init. ).{0,300}(while mounting|error mounting|unable to add \S+ to mount list|invalid (mount config|volume spec)|mounts denied|creating mount source path|while applying mount|while parsing (bind|mount))
    - pyxis. .{0,40}(invalid (format for )?--container-mounts|invalid mount|--container-mounts. )
  summary: The container did not start, because a folder could not be mounted into it.
  fix: >-
    make the source of that mount on every node before the container starts, or correct it (--container-mounts, --bind
    or -v). A read-only image must hold the destination already.
- code: container-failed
  patterns:
    - (nvidia-container-cli. ((\w+ ){1,2}error|detection error|mount error)|could not select device driver|unknown or invalid runtime name. nvidia|unresolvable CDI devices|failed to discover GPU vendor from CDI)
    - Command not found. nvidia-container-cli|nvidia-container-runtime-hook.{0,80}(not found|no such file)
  summary: The container did not start, because NVIDIA's container toolkit is missing or could not give it the GPUs.
  fix: >-
    run `nvidia-smi` and `nvidia-container-cli info` on that node, outside the container. If the line names a CUDA
    requirement, use an image for the driver's CUDA version. Otherwise tell the node's administrators.
- code: image-pull-failed
  patterns:
    - pyxis. .{0,40}\[ERROR\] (URL \S+ returned error code|Could not process JSON|Invalid image|No such file or directory|Not a valid squashfs|Architecture)
    - pyxis. +(curl. \(\d+\)|Can.t find a SQUASHFS superblock)|\[ERROR\] URL \S+/v2/\S+ returned error code
    - FATAL. .{0,300}(could not open image|image format not recognized|failed to retrieve path for|failed to get checksum|the image.s architecture|conveyor failed to get|reading manifest|pinging container registry|While pulling \w+ image)
    - pull access denied for|manifest (for \S+ not found|unknown)|no matching manifest for|toomanyrequests. |Error response from daemon. (Get|Head|No such image|unauthorized|denied)
    - ErrImage(Never)?Pull|ImagePullBackOff|InvalidImageName|Failed to pull image|Back-off pulling image|trying and failing to pull image
  summary: The container's image could not be found, fetched or read.
  fix: >-
    check the image's name and tag, or that its file is at that path on every node. A private registry needs credentials
    there. Where the nodes have no internet, fetch the image to shared storage first.
- code: container-failed
  patterns:
    - enroot-switchroot. failed to (execute|change directory)|FATAL. .{0,200}(executable file not found|failed to (change|set working) directory)
    - (OCI runtime|container process|container init).{0,400}(executable file not found|exec. .{1,300}(no such file|permission denied|is a directory)|chdir to cwd)
    - exec (user process caused|/\S+). .?(exec format error|no such file or directory)
  summary: The container could not run its command, or enter its working folder.
  fix: >-
    check that both are in the image or in one of its mounts, and that the image was built for this processor (x86-64 or
    ARM).
- code: container-failed
  patterns:
    - Cannot connect to the Docker daemon|permission denied while trying to connect to the docker (daemon|API)
  summary: Docker's daemon does not run on this node, or this user may not use it.
  fix: start it, or join the group `docker`. On a shared cluster, use its own runtime, such as Pyxis or Apptainer.
- code: container-failed
  patterns:
    - (enroot-(nsenter|unshare). failed to create user namespace|(FATAL|ERROR) ?. .{0,100}(Failed to create user namespace|user namespace disabled|Could not write info to setgroups))
  summary: The container did not start, because this node does not let users create namespaces.
  fix: ask the node's administrators to allow unprivileged user namespaces.
- code: pod-not-started
  patterns:
    - CreateContainerConfigError|MountVolume\.\w+ failed|Unable to (attach or )?mount volumes|FailedAttachVolume|Error. (secret|configmap) .{1,260} not found
    - is forbidden. (exceeded quota|failed quota|violates PodSecurity)|container has runAsNonRoot|Failed to create pod sandbox|UnexpectedAdmissionError
  summary: Kubernetes could not start the pod, for the reason that this line gives.
  fix: read `kubectl describe pod`, and create the Secret or the volume, or change the setting, that it names.
- code: pod-unschedulable
  kind: place  # a node may still become free
  patterns:
    - FailedScheduling
  summary: Kubernetes found no node for the pod.
  fix: compare the pod's GPUs, memory, selectors and tolerations with `kubectl describe nodes`, or wait for a free node.
- code: pod-disrupted
  patterns:
    - The node was low on resource|ephemeral local storage usage exceeds|Usage of EmptyDir volume .{1,80} exceeds
  summary: Kubernetes evicted the pod, for the lack of the resource that this line names.
  fix: request more of it. For ephemeral storage, put the caches and output_dir on a volume.

# Only the runtime's own words say why.
- &unstarted
  code: container-failed
  patterns:
    - FATAL. +container creation failed|(^|\d. |\] )FATAL. {3}\S  # Apptainer pads its levels to this width
    - OCI runtime (create|start) failed|docker. Error response from|Error response from daemon. (failed to (create|start|set up)|Conflict)|RunContainerError|CreateContainerError|ContainerCannotRun
  summary: The container did not start, for the reason that this line gives.
  fix: run `true` in the same container on that node alone, to tell the image from the node and the job.
- <<: *unstarted
  kind: place
  patterns:
    - 'error. pyxis. {3,}(?!\[(INFO|WARN)\])\S'
  summary: Pyxis could not start the container. This is from enroot's log.
- <<: *unstarted
  kind: symptom
  patterns:
    - pyxis. (container start failed|couldn.t (start|execute|mkdir|create|get)|failed to (import|create)|child \d+ (failed|terminated)|seccomp filter failed)
    - required plugin spank_pyxis\.so. (?!job_epilog|task_exit|exit)
  summary: Pyxis could not start the container.
  fix: >-
    read enroot's log, which follows that line or is in slurmd's. Try `enroot import` and `enroot start` with the image
    on that node.
- code: rank-failed
  kind: consequence
  patterns:
    - CrashLoopBackOff|Back-off restarting failed container|BackoffLimitExceeded
  summary: A pod's container failed again and again, but its own error is not in this log.
  fix: pass the output of `kubectl logs --previous POD` too.
