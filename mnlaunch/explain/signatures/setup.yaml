# Configuration
- code: batch-mismatch
  repeats: true
  patterns:
    - train_batch_size is not equal to micro_batch_per_gpu
    - Train batch size. \d+ has to be greater than 0
    - Gradient accumulation steps. \d+ has to be greater than 0
    - Micro batch size per gpu. \d+ has to be greater than 0|Train batch size must be divisible by micro-batch
  summary: >-
    DeepSpeed's batch sizes are 0, or do not multiply up. It needs train_batch_size = micro batch x accumulation x dp,
    where dp = ranks / tp.
  fix: >-
    set the three batch keys of the DeepSpeed config to "auto". If the last factor in the message is not the dp that you
    expect, the nodes did not join one job: run `mnlaunch check` on the accelerate and DeepSpeed files.
- code: config-unreadable
  repeats: true
  patterns:
    - Expected a string path to an existing deepspeed config|The passed configuration file .{1,300} does not exist
    - hydra\.errors\.MissingConfig|DeepSpeed config file .{0,300}(not found|does not exist)
  summary: The config file that was named is not there on this node.
  fix: >-
    check the path on every node. A relative one starts at the working folder, which ssh, pdsh and containers change.
- code: config-conflict
  repeats: true
  patterns:
    - Dummy(Optim|Scheduler). object has no attribute|DummyOptim is not an Optimizer
  summary: The code used accelerate's DummyOptim or DummyScheduler as a real one.
  fix: >-
    pass it through accelerator.prepare under DeepSpeed and use what comes back, or take the optimizer and the scheduler
    out of the DeepSpeed config.
- code: config-conflict
  repeats: true
  patterns:
    - Model was not initialized with .?Zero-3
  summary: The Trainer is set up for ZeRO-3, but the model was loaded without it.
  fix: make TrainingArguments before from_pretrained.
- code: config-conflict
  repeats: true
  patterns:
    - DeepSpeed config values that mismatch TrainingArguments
    - When using .deepspeed_config_file., the following accelerate config variables
    - bfloat16 and fp16 modes cannot be simultaneously enabled
    - validation errors? for DeepSpeed\w{0,40}Config
    - ZeRO-Offload with a client provided optimizer|You are using an untested ZeRO Optimizer|You cannot (specify|create) .{0,20}(optimizer|scheduler|Dummy)
    - Either train_batch_size or train_micro_batch_size_per_gpu
    - had unknown keys|not found in kwargs. Please specify|At most one of fp16 and bf16
    - requires you to pass at least one of training or evaluation dataloaders
    - zero stage \d requires an optimizer|must provide optimizer during init|Less than two GPU ids|You need to use at least 2 processes|You can only use one of .--cpu
    - '--fsdp xxx together with --deepspeed|Can only pass one mixed precision|--mixed_precision arg cannot be set|AcceleratorState has already been initialized'
    - Using fsdp only works in distributed
    - You need to manually pass in .--num_processes|You cannot use .--use_parallelism_config
    - Either specify a scheduler in the config|You can only specify .accelerate\.utils\.Dummy|.max_grad_norm. is not supported as an optimizer parameter|is not a supported DeepSpeed Optimizer
    - DeepSpeed requires --deepspeed_config|Not sure how to proceed, we were given deepspeed configs|Found .optimizer. configured in the DeepSpeed config, but no
    - (Can.t find|Can find neither) .model\.config|config file has neither .hidden_size|At least one of the dataloaders passed to .accelerate\.prepare
    - invalid literal for int\(\) with base 10. .auto.|could not convert string to float. .auto.
    - DeepSpeed does not recognize LR scheduler|DeepSpeedConfig. (Maximum supported|\w+ is not defined)|bfloat16 and fp16 cannot be enabled at once|Duplicate keys in DeepSpeed config
    - Invalid communication_data_type|allgather_bucket_size must be a multiple|in DeepSpeed Config (cannot be|if remote device)|Can.t find \S+ entry in the config|Master weights feature requires
    - You cannot pass in (both|a) .deepspeed_plugin|was not initialized for DeepSpeed, but also|set .--fsdp_sync_module_states. to|Set the .sync_module_states. flag to|.cp_size ?> ?1. (requires FSDP2|specified in)
    - amp and ZeRO are not currently compatible|DeepSpeed requires .{0,20}config(uration)? file
    - Cannot provide deprecated parameter
    - You can only pass one of .gradient_accumulation_steps|tp_size in the plugin \S+ should be same|conflicts with the enabled precision mode|include_str and exclude_str are mutually
  summary: The settings of DeepSpeed, FSDP or accelerate are invalid, or contradict each other or the script.
  fix: run `mnlaunch check` on those files; it gives the line.
- code: optimizer-misuse
  repeats: true
  frame: lr_schedule(r|s)\.py
  patterns:
    - zip\(\) argument \d is (longer|shorter) than argument
  summary: The scheduler has another number of learning rates than the optimizer has parameter groups.
  fix: >-
    DeepSpeed drops an empty parameter group, such as LoRA's group without weight decay. Leave empty groups out before
    the scheduler is made, or name the scheduler in the DeepSpeed config.
- code: config-conflict
  kind: unknown
  frame: deepspeed/runtime/(config|config_utils|lr_schedules)\.py
  patterns:
    - (Type|Value|Key|Assertion)Error
  summary: DeepSpeed could not use a value of its config.
  fix: >-
    write a number for the key that the line of the traceback reads, and run `mnlaunch check` on the file. Only the
    Trainer and accelerate fill in "auto".
- code: trainer-options-invalid
  repeats: true
  patterns:
    - You have set .args\.eval_strategy|(training|evaluation) requires an? (train|eval)_dataset|strategy \S+ requires (either )?non-zero|_steps must be an integer if|metric_for_best_model. (must be provided|training argument is set)
    - can.t be used with .save_only_model|save_only_model option is not compatible|Passing .optimizers. is not allowed|cannot instantiate unsupported optimizer|is not a valid (OptimizerNames|SchedulerType|IntervalStrategy|SaveStrategy)
    - dataloader_prefetch_factor can only be set|persistent_workers option needs|sampler option is mutually exclusive|Output directory .{1,300} already exists and is not empty
    - You passed a .PeftModel. instance together|Packing is not (supported|compatible)|When packing is enabled|custom data collator is not supported when|A formatting function was provided while|must be evenly divisible by the number of generations
    - activation_checkpointing in FSDP config and the gradient_checkpointing|Unknown .fsdp. option|Unknown mixed_precision mode
    - .train_dataset. is required|Trainer. requires either a .model|Passing (a .model_init. is|both .optimizers.) |requires an eval strategy|must be a round multiple of|warmup_(steps|ratio) must (be|lie)
    - must be divisible by (the )?num_generations|must be divisible by the global batch size|GRPO requires at least 2 generations|Number of reward weights|reward processing classes .{0,12}must match
    - ref_model. (cannot be the same object|cannot be a .PeftModel)|You passed both a ref_model and a peft_config|Error. You passed (a )?.{0,2}(model_init_kwargs|model_kwargs|quantization_config).{0,2} to the \w+.{0,3} but your model is already
    - (precompute_ref_log_probs|sync_ref_model)=True. (is not supported|while|together)|(Padding-free training|truncation_mode=.keep_end.) is (yet )?not supported|Invalid .loss_type.|Unknown loss type
    - only_loss. argument is (only|not) supported|Iterable datasets require .dispatch_batches|you need to pass a .dataset_text_field|The .data_collator. should be a simple callable
    - Iterable datasets are not (yet )?supported in|vllm_mode must be either
    - predict_with_generate. (cannot be set|is incompatible)|Please (enable .predict_with_generate|specify (dataset|.?val_size))|EarlyStoppingCallback requires|Template \S+ does not exist|Undefined dataset \S+ in dataset_info
    - Error. .fsdp_config\[.activation_checkpointing|DataLoader with IterableDataset. expected unspecified|batch_sampler option is mutually exclusive|prefetch_factor option could only
    - Error. .{0,60}(do|does) not support (sequence|context)[ _]parallel|Error. (sequence|context)[ _]parallel\w* is not supported
    - load_best_model_at_end requires
  summary: >-
    The trainer's options are invalid, or cannot be used together.
  fix: >-
    change the option that the line names. For a job file, `mnlaunch check JOB` finds many such faults before the queue.
- code: trainer-options-invalid
  kind: unknown
  patterns:
    - KeyError. .eval_\w+.$
  summary: The evaluation did not report the metric that the code asks for.
  fix: name a metric that is logged. For eval_loss the batches need labels, and a PEFT model may need label_names.
- code: layout-indivisible
  repeats: true
  patterns:
    - world.size.{0,30} (is not|must be|should be|not) divisible by|total_size \(\d+\) does not match num_processes
    - (heads|num_layers|num_query_groups).{0,40}(must be|should be|is not|not) (divisible by|a multiple of).{0,30}(parallel|tp|world)|global.batch.size \(\d+\) is not divisible|AssertionError. \d+ is not divisible by \d
    - should be divisible by (tensor|context|sequence) parallel|needs to be a round multiple of the number of processes|must be divisible by (tensor|pipeline|expert|sequence|context)[ _]
    - Invalid parallel dims|batch.size.{0,40}(must|should) be (a )?(divisible by|multiple of).{0,30}(gpu|device|world|processes|replicas)|requires even sharding|only support equal chunk
  summary: >-
    The number of ranks, heads, layers or sequences does not divide by the parallel sizes that were asked for.
  fix: >-
    choose sizes whose product is the number of ranks on all nodes, with tp dividing the heads. `mnlaunch plan JOB`
    lists those that fit.
- code: config-unreadable
  repeats: true
  patterns:
    - yaml\.(scanner|parser|constructor|composer)\.\w+Error|omegaconf\.errors\.\w+|hydra\.errors\.(Config|Override)\w+
    - (toml|tomllib|tomli)[\w.]*\.TOMLDecodeError|validation errors? for Axolotl|Could not override .{1,100}To append|Error parsing override
  summary: >-
    A config file or an override on the command line could not be parsed or resolved.
  fix: >-
    correct the line or the key that the error names.
- code: flag-unknown
  repeats: true
  patterns:
    - error. (unrecognized arguments|the following arguments are required|argument --|ambiguous option)
    - Some (specified arguments|keys) are not used by the HfArgumentParser
    - error. argument (-\w|command|\w+. invalid choice)|Error. No such (option|command)|ERROR. Could not consume arg|ValueError. remaining_argv|Got unknown args, potentially deprecated
  summary: >-
    The script or the launcher refused its arguments: one is unknown, missing or has an invalid value.
  fix: >-
    correct the flag. For --local_rank, read LOCAL_RANK instead. In a job file, `trainer_flags: false` withholds
    mnlaunch's own flags.
- code: precision-unsupported
  repeats: true
  patterns:
    - Attempting to unscale FP16 gradients
  summary: fp16 mixed precision got trainable weights that are themselves fp16.
  fix: keep the trainable weights in fp32, or use bf16.
- code: precision-unsupported
  repeats: true
  patterns:
    - Your setup doesn.t support bf16|does not support bfloat16|Bfloat16 is only supported on|Type (fp16|bf16) is not supported|bf16 mixed precision requires
    - FlashAttention only supports? (Ampere|fp16 and bf16)|--tf32 requires Ampere|not implemented for .(Half|BFloat16).
    - fp16 mixed precision (requires|is not supported)|Mixed precision training with AMP or APEX|Feature .\S{0,8}bf16\S{0,8}. requires \.target|Got unsupported ScalarType BFloat16|unsupported mix of model_dtype|Model data type and gradient accumulation data type
    - Current CUDA Device does not support bf|bf16 precision was requested but not available|(fp8e4nv|type fp8\w+) (data type is )?not supported
    - Error. FP8 quantized models is only supported on|Invalid data type \S+, allowed values|fused=True. requires all the params to be floating point
  summary: This device or kernel does not support the precision, the dtype or the feature that was asked for.
  fix: >-
    use bf16 and FlashAttention only on Ampere or later, with weights in that dtype. Under fp16 keep trainable weights
    in fp32.
- code: attention-unsupported
  repeats: true
  patterns:
    - does not support (Flash Attention|an attention implementation through)|No operator found for .memory_efficient_attention|No available kernel\. +Aborting|FlashAttention \w* ?only supports head dimension
    - batched generation with padding_side=.right|Context parallelism (is supported only|only supports)|cu_seqlens_[qk] must have
    - Specified .attn_implementation=.{1,80} is not supported|is not a valid attention implementation|Flash Attention \d which is not supported|Flash Attention \d with a model not initialized on GPU and with no GPU
    - This flash attention build does not support|FlashAttention only support.{0,40}(data type|GPUs)|cu_seqlens_[qk] must be (on CUDA|contiguous)|Error. Flash Attention does not support|(attn_bias|LSE) is not correctly aligned|p\.attn_bias_ptr is not correctly aligned
    - No dot product attention backend is available|unsupported operand type.{1,30}Tensor. and .BlockMask
  summary: The attention implementation does not support this model, this batch or this GPU.
  fix: >-
    choose another attn_implementation (sdpa or eager), or change what the line names.
- code: process-group-twice
  repeats: true
  patterns:
    - initialize the default process group twice
  summary: init_process_group was called twice.
  fix: >-
    remove your own call, or guard it with torch.distributed.is_initialized(). accelerate, DeepSpeed and
    TrainingArguments call it themselves.
- code: accelerator-state-reset
  repeats: true
  patterns:
    - (Accelerator|Partial)State.{1,3}object has no attribute|must initialize the accelerate state|PartialState. or .Accelerator. must be initialized|properly initialize your accelerator via
    - (TrainingArguments|SFTConfig|DPOConfig). object has no attribute .distributed_state
  summary: accelerate's shared state is not set up, or lacks what the code reads.
  fix: >-
    create TrainingArguments or the Accelerator once, before the model; in a notebook, restart the kernel. A second one
    can reset the state. If there is none, upgrade accelerate.
- code: engine-not-prepared
  repeats: true
  patterns:
    - Accelerator. object has no attribute .deepspeed_config|NoneType. object has no attribute .(dp_process_group|deepspeed_config|save_checkpoint|save_16bit_model|_zero3_consolidated\w*).
    - (?<!Trainer. )object has no attribute .(save_checkpoint|zero_gather_16bit_weights_on_model_save|zero_optimization_stage).|trainer_config_process\(\) wasn.t called|Couldn.t retrieve the active .DeepSpeedPlugin
  summary: The code uses DeepSpeed's engine, optimizer or config on an object that has none.
  fix: >-
    pass the model and the optimizer to accelerator.prepare or deepspeed.initialize, and use what it returns. With the
    Trainer, call train() before saving.
- code: engine-not-prepared
  repeats: true
  frame: accelerate/accelerator\.py:\d+, in backward$
  patterns:
    - NoneType. object has no attribute .backward
  summary: accelerator.backward found no DeepSpeed engine.
  fix: call accelerator.prepare(model, optimizer, dataloader) before the loop.
- code: worker-start-failed
  kind: unknown
  patterns:
    - Cannot re-initialize CUDA in forked subprocess
    - CUDA error. initialization error
  summary: CUDA could not be initialised in this process.
  fix: >-
    it cannot be in one that was forked after its parent used CUDA: keep CUDA out of data loader workers and out of a
    notebook before its launcher, or use the spawn method.
- code: worker-start-failed
  kind: unknown
  patterns:
    - before the current process has finished its bootstrapping
    - Can.t pickle|cannot pickle|daemonic processes are not allowed
    - Can.t get (attribute .{1,80} on <module|local object)|context has already been set|Cowardly refusing to serialize non-leaf
  summary: Something could not be pickled or unpickled, or a worker process could not be started.
  fix: >-
    keep CUDA tensors, models and local functions out of what workers get, guard the script with `if __name__ ==
    "__main__"`, or use no workers.
- &tracker
  code: tracker-failed
  kind: unknown
  patterns:
    - wandb\.(sdk\.)?(errors|mailbox|service)[\w.]*Error|api_key not configured|No API key configured|MlflowException
    - wandb\.errors\.\w+|You must call wandb\.init\(\) before|Run initialization has timed out|is not an available tracker|swanlab\.error\.\w+
    - API key must (be|have) \d+
  summary: The experiment tracker raised an error.
  fix: >-
    export WANDB_API_KEY on every node, or WANDB_MODE=offline where they have no network, or set report_to to none.
- <<: *tracker
  frame: -packages/(wandb|mlflow|swanlab|comet_ml)/\S{0,60}(login|apikey|auth|rest_utils|service)
  patterns:
    - Error|Exception
- code: vllm-unreachable
  patterns:
    - The vLLM server can.t be reached|Weight update group already initialized
  summary: The trainer could not connect to its vLLM server, or the server is still bound to an earlier trainer.
  fix: start `trl vllm-serve` afresh on other GPUs, and check that this node reaches its host and both of its ports.
- code: lora-target-missing
  repeats: true
  patterns:
    - Target modules? .{1,400} (not found in the base model|is not supported)|Please specify .target_modules
    - No modules were targeted for adaptation|All modules were excluded|No .target_modules. passed|modules_to_save cannot be applied to modules|No adapter layers found in the model
  summary: The adapter names no modules, or ones that this model does not have or PEFT cannot adapt.
  fix: set lora_target_modules to names from print(model), or to all-linear.
- code: model-unsupported
  repeats: true
  patterns:
    - Model architectures .{1,200} are not supported for now
    - Unrecognized configuration class .{1,300} for this kind of AutoModel|cannot be used as is for training|should be an instance of class .PreTrainedConfig|get_input_embeddings. not auto
    - Error. .{0,100}(does not support (gradient|activation) checkpointing|(is not compatible|does not work) with gradient checkpointing)
  summary: >-
    The model's class does not offer what was asked of it: this task's head, activation checkpointing, or vLLM.
  fix: load it with the Auto class that its model card names, or turn off the feature that the line names.
