# ZeRO, and the placement of the model
- code: zero3-device-map
  repeats: true
  patterns:
    - Zero-3 is not compatible with
  summary: from_pretrained got device_map or low_cpu_mem_usage under ZeRO-3, which places the weights itself.
  fix: remove both arguments.
- code: device-mismatch
  repeats: true
  patterns:
    - DistributedDataParallel device_ids and output_device.{1,300}module parameters \{device\(type=.(cpu|meta).\)\}
  summary: The model was not yet on the rank's GPU when DDP wrapped it.
  fix: call model.to(LOCAL_RANK) before DistributedDataParallel.
- code: quantization-unsupported
  repeats: true
  patterns:
    - is not supported for .?(4|8)-bit
  summary: A quantized model was to be moved or cast, which it does not support.
  fix: >-
    remove the call to .to() or .cuda(), load it with device_map={"": LOCAL_RANK}, and upgrade accelerate, transformers
    and bitsandbytes together.
- code: device-map-distributed
  repeats: true
  patterns:
    - parameters, which is incompatible with DDP
  summary: DDP cannot wrap a model whose parameters are DTensors.
  fix: remove tp_plan and device_map="auto", or use FSDP2 for the data-parallel axis.
- code: device-map-distributed
  repeats: true
  patterns:
    - You can.t train a model that has been loaded (with .device_map|in 8-bit)|DistributedDataParallel device_ids and output_device arguments only work
    - You can.t move a model that has some modules offloaded|Some modules are dispatched on the CPU or the disk
    - not compatible with (MP|model parallel)|device_map.{0,60}(not compatible|incompatible|not supported)
    - You are trying to offload the whole model to the disk|input module must be on the same type of devices
  summary: The way that the model is placed on devices does not go with this use of it.
  fix: >-
    remove device_map="auto". For a quantized model, pass device_map={"": LOCAL_RANK}.
- code: zero3-recompute
  repeats: true
  patterns:
    - recomputed metadata.{0,40}Size\(\[0\]\)
  summary: >-
    Activation checkpointing got an empty tensor when it recomputed a layer, which is what ZeRO-3 leaves of a
    partitioned weight.
  fix: >-
    set gradient_checkpointing_kwargs to {use_reentrant: true}, or upgrade DeepSpeed. It happens to frozen weights, as
    under LoRA.
- code: zero3-trace
  repeats: true
  patterns:
    - still have inflight params|tracing error at step|Cannot partition a param in flight|Cannot free a ZeRO-3 parameter
    - AssertionError. \{.id.. \d+, .status.|expected param .{1,400} to (not )?be (available|inflight)|ZeroParamStatus\.NOT_AVAILABLE, got
    - Invalid to reduce Param|not all parameters for .{1,200} were zero params|has no attribute .(ds_(status|numel|tensor|id|shape|grads_remaining)|_in_forward|all_gather_coalesced|partition_numel).
    - pop from an empty deque
    - RuntimeError. \{.id.. \d+, .status.
    - \} already in registry
    - assert param\.ds_status == ZeroParamStatus|Partitioned Param must be available|Nested GatheredParameters contexts|in-place modification of ZeRO-3 parameters
  summary: A parameter or a module was not in the state that ZeRO-3 expected.
  fix: >-
    make every rank run the same modules at every step, and use a weight only inside its module. Do not copy or add
    modules after zero.Init. Mark blocks that branch (experts, a vision tower) as leaf modules, or set
    stage3_prefetch_bucket_size to 0. ZeRO-2 has no such limits.
- code: zero-incompatible
  repeats: true
  patterns:
    - ZeRO inference only makes sense
  summary: The Trainer was to evaluate or predict without training first, which it does under DeepSpeed only at stage 3.
  fix: use stage 3, or evaluate without DeepSpeed. To evaluate before the first step, set eval_on_start.
- code: zero-incompatible
  repeats: true
  patterns:
    - this function requires ZeRO-3|is only supported with ZeRO Stage
  summary: The script uses something that needs another ZeRO stage.
  fix: use the stage that the line names, or turn that feature off.
- code: zero-incompatible
  repeats: true
  patterns:
    - Cannot get 16bit model weights
  summary: The model was to be saved, but ZeRO-3 is not set to gather its weights.
  fix: set stage3_gather_16bit_weights_on_model_save to true (zero3_save_16bit_model in accelerate's config).
- code: zero-incompatible
  repeats: true
  patterns:
    - has already been reduced
    - Gradient computed twice for this partition
  summary: ZeRO got a parameter's gradient twice in one backward pass.
  fix: use non-reentrant activation checkpointing, or ZeRO stage 1.
- code: zero-incompatible
  repeats: true
  patterns:
    - no_sync context manager is incompatible
    - is not supported with ZeRO|MoE not supported with Stage 3|isn.t supported yet with DeepSpeed|Pipeline parallelism is incompatible|same .Accelerator\(\). instance with multiple models
    - not compatible with ZeRO|do not support .clip_grad_value_|You can.t use multiple models|Direct calls to tensor\.backward\(\) are not supported|does not support ZeRO stage
    - (is|are) (not (yet )?supported|incompatible) with (PEFT \+ )?DeepSpeed|not yet supported with ZeRO|with ZeRO Stage 3 does not support|illegal to call Engine\.step\(\) inside no_sync
    - ZeRO parameter intra parallel group is already initialized|incompatible with (DeepSpeed )?ZeRO-?3|ZeRO-?3 (is incompatible|or FSDP (is|are) incompatible)|None of the param groups are marked as MoE|Error. ZeRO-3 elastic checkpointing is|Muon and reduce scatter
    - ZeRO-3 is enabled and is not compatible with
  summary: The script uses something that DeepSpeed, as it is set up, does not support.
  fix: use a lower stage or turn that feature off. For no_sync, upgrade transformers and accelerate.
- code: nvme-offload-failed
  patterns:
    - csrc/aio/.{0,200}Assertion|deepspeed_aio.{0,200}(failed|error)|NVMe .{0,40}(must be|requires|invalid)|No more swap buffers
    - already assigned swap buffer|No free buffers? (available )?(to|for) swap|Not enough (free )?buffers .{0,40}swap|does not fit in swap buffer
    - num_elems \d+ ?> buffer \d
  summary: DeepSpeed's offload to NVMe failed.
  fix: >-
    check that nvme_path is a local disk with room, that libaio is installed, and raise buffer_size and buffer_count.
- code: quantization-unsupported
  repeats: true
  patterns:
    - You cannot cast a \w+ model in a new .dtype|is not supported for quantized model|that quantization method do(es)? not support training|cannot fine-tune quantized model with .torch\.compile|is quantized with .{1,80} and is not serializable
    - Quantization is only compatible with|Cannot merge (LORA layers when the model is (gptq|loaded in)|adapters to a quantized)|Blockwise (4bit )?quantization only supports|cublasLt ran into an error|Found modules on cpu/disk\. Using Exllama
    - Error. .{0,40}quantization (with .{1,20} )?is (currently )?not supported
  summary: >-
    A quantized model cannot do what was asked of it: this cast, merge, save, kernel or kind of training.
  fix: train LoRA adapters on a 4-bit bitsandbytes model and do not cast it, or load the model unquantized.
- code: quantization-unsupported
  repeats: true
  patterns:
    - Cannot flatten integer dtype|Integer parameters are unsupported|Must flatten tensors with uniform dtype but got .{0,30}int8
    - (Parameter|Params4bit|Int8Params|Tensor). object has no attribute .(absmax|quant_state|compress_statistics|SCB|CB|quant_map).
  summary: Weights have an integer dtype that cannot be sharded, or lack the state that quantized ones have.
  fix: >-
    under FSDP or ZeRO-3 use 4 bits, with bnb_4bit_quant_storage equal to the model's dtype, and upgrade bitsandbytes
    and peft together. Plain DDP needs neither.

# FSDP
- code: fsdp-prepare-order
  repeats: true
  patterns:
    - When using FSDP2, an? (model and optimizer|optimizer) must be passed together|Only one model is supported when using FSDP2
    - FSDP2 preparation should be done via|you need to pass model and optimizer to a single|optimizer couldn.t be switched to its sharded version
  summary: accelerate's FSDP2 was not given exactly one model, in one call with the optimizer of its parameters.
  fix: >-
    call accelerator.prepare(model, optimizer). With the Trainer, do not evaluate before train(), or upgrade
    transformers.
- code: fsdp-wrap-failed
  repeats: true
  patterns:
    - Could not find the transformer layer class
  summary: FSDP was told to wrap a class that the model does not have.
  fix: correct fsdp_transformer_layer_cls_to_wrap, or remove it to use the model's own list.
- code: fsdp-wrap-failed
  repeats: true
  patterns:
    - (FSDP|fully_shard) doesn.t support scalar parameters|does not support containers that do not implement forward|is shared with a parameter already managed by another FSDP group
    - (FlatParameter. requires|FlatParameter requires|flatten tensors with) uniform .?requires_grad
  summary: >-
    FSDP cannot shard a module as it was wrapped: it holds a scalar, a shared weight, or frozen beside trainable
    weights, or has no forward.
  fix: >-
    change the wrap policy or the parameter that the line names. For frozen weights, as under LoRA, set use_orig_params
    or use PEFT's wrap policy.
