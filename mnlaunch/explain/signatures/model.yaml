# The forward pass, the backward pass and the optimizer
- code: wrapper-hides-attribute
  repeats: true
  patterns:
    - \b(Distributed)?DataParallel. object has no attribute
    - unexpected save model. <class|(DeepSpeedEngine|FullyShardedDataParallel). object (has no attribute .(generate|save_pretrained|config).|is not subscriptable)|DataParallel. object (is not (subscriptable|iterable)|does not support indexing)
  summary: The code asked the wrapper of DDP, DataParallel, FSDP or DeepSpeed for something that it does not have.
  fix: >-
    use model.module, or accelerator.unwrap_model(model).
- code: wrapper-hides-attribute
  repeats: true
  patterns:
    - AttributeError. .\w+. object has no attribute .module.(\.|$)
  summary: The code reads .module, as from a wrapper such as DDP, from an object that has none.
  fix: use accelerator.unwrap_model(model), which works either way, and check that a launcher started several ranks.
- code: version-mismatch
  repeats: true
  patterns:
    - (Model|ForCausalLM|ForConditionalGeneration). object has no attribute .optimizer.
  summary: The code asked a plain model for its optimizer, which only DeepSpeed's engine has.
  fix: pass the model that accelerator.prepare returned. If TRL asked, to generate before the first step, upgrade it.
- code: batch-norm-one-sample
  repeats: true
  patterns:
    - Expected more than 1 value per channel when training
  summary: Batch normalisation got a single sample.
  fix: >-
    give every GPU at least two samples, drop the last batch, or use SyncBatchNorm.
- code: autograd-misuse
  repeats: true
  patterns:
    - modified by an inplace operation|backward through the graph a second time|is being modified inplace|is being used in an in-place operation
  summary: Autograd met a tensor that is changed in place, or a graph that was freed already.
  fix: >-
    find the operation with torch.autograd.set_detect_anomaly(True). Under DDP, two forward passes before one backward
    need broadcast_buffers=False.
- code: autograd-misuse
  repeats: true
  patterns:
    - backward pass is invalid for module in evaluation mode|cudnn RNN backward can only be called in training mode
  summary: The backward pass ran through a module that was left in evaluation mode.
  fix: call model.train() after evaluating or generating.
- code: autograd-misuse
  repeats: true
  patterns:
    - (checkpoint is incompatible|Checkpointing is not compatible) with \.grad\(\)|Error. torch\.utils\.checkpoint. please pass in use_reentrant
  summary: This use of activation checkpointing needs its non-reentrant kind to be asked for.
  fix: pass use_reentrant=False (gradient_checkpointing_kwargs in the Trainer).
- code: autograd-misuse
  repeats: true
  patterns:
    - Inference tensors (cannot be saved for backward|do not track version)|Inplace update to inference tensor|Setting requires_grad=True on inference tensor
  summary: A tensor made under torch.inference_mode was used in training.
  fix: >-
    evaluate and generate under torch.no_grad instead. ZeRO-3 and FSDP make such tensors when they gather weights there.
- code: autograd-misuse
  repeats: true
  patterns:
    - grad can be implicitly created only for scalar outputs|loss must be a scalar tensor
  summary: The loss is not a single number.
  fix: call loss.mean() before the backward pass. Under nn.DataParallel the model returns one for each GPU.
- code: ddp-unused-parameters
  repeats: true
  patterns:
    - Expected to mark a variable ready only once
    - has been marked as ready twice
  summary: DDP got a parameter's gradient twice in one backward pass.
  fix: >-
    use non-reentrant activation checkpointing, set ddp_find_unused_parameters to false, and use parameters only inside
    forward().
- code: ddp-unused-parameters
  repeats: true
  patterns:
    - Expected to have finished reduction in the prior iteration
    - Your training graph has changed in this iteration|Encountered gradient which is undefined, but still allreduced
    - has parameters that were not used in producing|did not receive grad for rank
  summary: DDP did not get gradients for the parameters that it expected.
  fix: >-
    freeze what the loss does not use or set ddp_find_unused_parameters, and use non-reentrant activation
    checkpointing.
- code: ddp-reducer-failed
  repeats: true
  patterns:
    - (expect_autograd_hooks_|grad_accumulator_\.expired\(\)) INTERNAL ASSERT|ASSERT FAILED at \S{1,200}c10d/reducer\.cpp
  summary: An internal assertion of DDP's gradient reducer failed.
  fix: turn static_graph off, call the model through its DDP wrapper, and move, cast or quantize it before wrapping.
- &frozen
  code: no-trainable-parameters
  repeats: true
  patterns:
    - does not require grad and does not have a grad_fn|optimizer got an empty parameter list
    - No inf checks were recorded
    - You cannot perform fine-tuning on purely quantized|not needed when a module doesn.t have any parameter that requires
    - none of output has requires_grad=True|differentiated Tensors does not require grad|No trainable param(eter)?s (found|in)
  summary: >-
    There is nothing to train: the loss has no gradient, or the model or a group of the optimizer has no trainable
    parameter.
  fix: >-
    with LoRA and activation checkpointing, call enable_input_require_grads() or use non-reentrant checkpointing.
    Check what is frozen.
- <<: *frozen
  frame: deepspeed/runtime/|_flatten_dense_tensors
  patterns:
    - empty sequence|iterable argument is empty|expected a non-empty list
- code: optimizer-misuse
  repeats: true
  patterns:
    - Tried to step \d+ times\. The specified number of total steps
  summary: The scheduler was stepped more times than it was built for.
  fix: >-
    a prepared scheduler steps once for each rank: multiply its total steps by their number, and step it only with the
    optimizer.
- code: optimizer-misuse
  repeats: true
  patterns:
    - KeyError. .bias_correction.$
  summary: The optimizer needs bias_correction in each parameter group, as DeepSpeed's Adam does, and a group has none.
  fix: >-
    name the optimizer in the DeepSpeed config, or add bias_correction to each group. Resume with the optimizer that
    saved.
- code: optimizer-misuse
  repeats: true
  patterns:
    - is not instantiated but Client LR Scheduler is
  summary: DeepSpeed got a learning rate scheduler, but no optimizer object for it.
  fix: pass the optimizer too, or name both in the DeepSpeed config.
- code: optimizer-misuse
  repeats: true
  patterns:
    - (ZeroOptimizer\w*|FP16_\w*Optimizer|BF16_Optimizer|DeepSpeedOptimizerWrapper) is not an Optimizer
  summary: A learning rate scheduler was built on DeepSpeed's wrapper, which torch does not take for an optimizer.
  fix: >-
    build it on the plain optimizer and pass both to prepare or deepspeed.initialize, or name it in the DeepSpeed
    config.
- code: optimizer-misuse
  repeats: true
  patterns:
    - parameters appear in more than one parameter group|occurs multiple times in optimizer\.param_groups|can.t optimize a non-leaf Tensor|optimizer can only optimize Tensors|params argument given to the optimizer should be
  summary: The optimizer's parameter groups hold a weight twice, or something that is not a parameter.
  fix: build them from named_parameters() after the model is moved, with each tied weight in one group.
- code: optimizer-misuse
  repeats: true
  patterns:
    - unscale_\(\) (has already been called|is being called after step)|step\(\) has already been called since the last update|Attempted \w+ but _scale is None
  summary: >-
    The fp16 loss scaler's calls came out of order: it unscales and steps once for each scaled backward pass and update.
  fix: >-
    under gradient accumulation, clip only when accelerator.sync_gradients is true. With the Trainer, upgrade it and
    accelerate together, or use bf16.
- code: device-mismatch
  repeats: true
  patterns:
    - Cannot copy out of meta tensor
    - cannot be called on meta tensors
    - is on the meta device, we need a
    - some parameters are on the meta device
    - FSDP parameters should be materialized
  summary: A tensor is still on the meta device, which holds no data.
  fix: remove device_map and low_cpu_mem_usage, or call to_empty() and load the weights before they are moved or used.
- code: device-mismatch
  repeats: true
  patterns:
    - Expected all tensors to be on the same device|Tensors must be CUDA and dense|No backend type associated with device type|must be on the original device
    - module must have its parameters and buffers on device|CPUAdam param is on|Expected a .cuda. device type for generator
    - indices should be either on cpu or on the same device|Pointer argument .{0,20}cannot be accessed from Triton
    - cannot pin .torch\.cuda|can.t convert cuda.\d+ device type tensor to numpy|Tensor on device \S+ is not on the expected device|optimizer parameters are not on the same device
    - Input type \(torch\.(\w+Tensor\) and weight type \(torch\.cuda|cuda\.\w+\) and weight type \(torch\.\w+Tensor\))
    - Inconsistent compute device and|FSDP only supports single device modules|Expected tensor .{0,60}to have the same device as|Tensors must be on (distinct|the same) GPU
    - (tensors|inputs) must be on (the same device|devices\[0\])|expected device \S+ (and dtype \w+ )?but got device|arguments are located on different GPUs|Expected (object of )?device type \w+ but got|Expected object of backend
    - module has CPU parameters or buffers when .sync_module_states|FSDP-managed module .{0,60}has parameters on|Expects (the parameter to already|DTensor to) be moved to|module with both CPU and GPU params
    - Expected all tensors to be on the same GPU|All input tensors need to be on the same GPU|Attempted to set the storage of a tensor on device|Expected a .(cpu|cuda.\d). device type for generator|but broadcast requires it to be on|must be a CUDA tensor|Expected \w+\.is_cuda\(\) to be true
    - Could not run .\S{1,80} with arguments from the .(CPU|Meta). backend|Tensors must be CUDA|is not on the expected device
    - with type torch\.\w+Tensor, expected torch\.cuda\.\w+Tensor
    - SyncBatchNorm (expected input tensor to be on|layers only work with) GPU
    - Expected a (cuda|non cpu) device, but got|One or more of the tensors passed to .{1,80} were not on the
  summary: A tensor or a module is not on the device that the operation needs.
  fix: >-
    call torch.cuda.set_device(LOCAL_RANK) first, remove device_map, and create new tensors on the input's device. A
    second model, such as DPO's reference, stays on the CPU unless it is prepared too.
- code: dtype-mismatch
  repeats: true
  patterns:
    - expected (scalar type|dtype) \w+ but (found|got)|mat1 and mat2 (must have|to have) the same dtype|Found dtype \w+ but expected
    - Input type \(.{1,60}\) and (weight|bias) type|output tensor must have the same type as input|Must flatten tensors with uniform dtype|must have the same dtype
    - expected there to be only one unique element|expected \w+ and \w+ to have the same dtype|FSDP expects uniform
    - attempting to assign a gradient with dtype|Only Tensors of floating point|result type \w+ can.t be cast|must be (on|in) the same device and the same dtype
    - expected dtype \S+ for .\w+. but got|Expected (query, key, and value|tensor for argument .{1,30}) to have (the same dtype|one of the following scalar types)|Index put requires the source and destination dtypes match|Invalid usage of tensors with different dtypes|self and mat2 must have|expected self and source to have same dtypes
    - FlatParameter.? requires uniform dtype|query and key must have the same dtype|Input and cos/sin must have the same dtype|Expected attn_mask dtype to be bool or|invalid dtype for bias|must have same dtype, device, and layout
    - expected (m1 and m2|self and mask|both vectors) to have (the )?same dtype|Expected object of (scalar )?type \S+ but (got|found)|grad_dtype is \S+ but|masked_fill_? only supports boolean|.nll_loss\w+. not implemented for .(Int|Float|Double)
    - Both operands must be same (d?type)|Input tensors must have the same (data )?type|Tensors must have identical type
  summary: A tensor's dtype is not the one that the operation, or another tensor, needs.
  fix: >-
    load the model and its adapters in the dtype that you train in, and cast floating-point inputs to it. ZeRO and FSDP
    cast the weights, but not inputs or modules that were added later.
- code: dtype-mismatch
  repeats: true
  frame: deepspeed/runtime/zero/\w+\.py:\d+, in defragment$
  patterns:
    - AssertionError
  summary: ZeRO-3 keeps the trainable weights in one buffer, but they differ in dtype or device.
  fix: cast every trainable parameter, adapters too, to the dtype that you train in, before the engine is made.
