# Tensor and sequence parallelism
- code: dtensor-mixed-clipping
  repeats: true
  patterns:
    - aten\.(_foreach_(norm|mul_?)|stack|linalg_vector_norm)[._]\w+.{0,10}got mixed torch\.Tensor and DTensor
    - (_foreach_(norm|mul_?)|aten\.stack).{0,200}(same mesh|cross-mesh)
  summary: >-
    An operation on many tensors at once, as in gradient clipping or an optimizer's step, got plain tensors beside
    DTensors, or DTensors of different meshes.
  fix: >-
    clip the two kinds apart and combine their norms, or distribute every parameter (Replicate for the norms).
    With parallel.tp in a job file, mnlaunch splits the model without DTensors.
- code: dtensor-mixed-matmul
  repeats: true
  patterns:
    - aten\.(mm|addmm|bmm|matmul|linear)[._]\w+.{0,10}got mixed torch\.Tensor and DTensor
  summary: A matrix product got a DTensor and a plain tensor.
  fix: >-
    look for a tied or fused output head, a loss that reads lm_head.weight, or a LoRA adapter on a split layer. Give that
    module a TP plan too, or keep it unsharded. With parallel.tp in a job file, mnlaunch splits the model without DTensors.
- code: dtensor-mixed
  repeats: true
  patterns:
    - AttributeError. .(Tensor|Parameter). object has no attribute .(device_mesh|placements|to_local|full_tensor|_local_tensor).
  summary: Code that expects a DTensor got a plain tensor.
  fix: >-
    find the weight or buffer that was not sharded, and shard it or skip it there. Upgrade accelerate and transformers
    together.
- code: dtensor-mixed
  repeats: true
  patterns:
    - got mixed torch\.Tensor and DTensor
  summary: An operation got a DTensor and a plain tensor.
  fix: >-
    convert at the module's boundary (DTensor.from_local, to_local); for an optimizer, pass foreach=False and fused=False.
    Do not combine torch's or transformers' TP with DeepSpeed's.
- code: dtensor-unsupported
  repeats: true
  patterns:
    - does not have a sharding strategy registered|Sharding propagation failed|found no DeviceMesh from dtensor args|DTensor does not support cross-mesh|not supported with DTensor|in DTensor op is not supported
    - Could not run pointwise computation across different mesh|All operands in \S+ must have the same mesh|Cross device mesh comm not supported
  summary: An operation does not work on DTensors, or not on those of different meshes.
  fix: >-
    call it on to_local() or full_tensor(), or upgrade torch. For an optimizer, use torch's AdamW with foreach=False and
    fused=False. FSDP2 and tensor parallelism turn weights into DTensors.
- code: weight-not-gathered
  repeats: true
  patterns:
    - Attempted to (access the data pointer|call \w+\(\)) on an invalid python storage
  summary: The code asked for the storage of a tensor that has none of its own, such as a DTensor.
  fix: >-
    gather the weights before saving them: call full_tensor(), or ask for a full state dict.
- code: weight-not-gathered
  repeats: true
  patterns:
    - (copying a param with shape|Trying to set a tensor of shape) torch\.Size\(\[0\]\)(?!.*Size\(\[0\]\))
    - copying a param with shape torch\.Size\(\[\d+\]\) from checkpoint, the shape in current model is torch\.Size\(\[\d+, \d+\]\)
  summary: >-
    The file that was loaded holds an empty or flat tensor in place of this weight, as ZeRO-3 and FSDP leave one that
    was not gathered when it was saved.
  fix: >-
    rebuild the weights from the checkpoint's shards with zero_to_fp32.py or `mnlaunch export`. When saving, call
    trainer.save_model() on every rank, with stage3_gather_16bit_weights_on_model_save or FSDP's full state dict.
- code: weight-not-gathered
  repeats: true
  patterns:
    - the shape in current model is torch\.Size\(\[0\]\)|Trying to set a tensor of shape .{1,300}which has shape torch\.Size\(\[0\]\)
  summary: Weights were to be loaded into a model whose own are empty, as ZeRO-3 leaves those that it has partitioned.
  fix: >-
    load them before ZeRO-3 partitions the model (zero3_init_flag false), or inside deepspeed.zero.GatheredParameters
    with modifier_rank=0.
- code: weight-not-gathered
  repeats: true
  patterns:
    - '.weight. must be 2-D'
    - (size mismatch|copying a param|Trying to set a tensor of shape).{0,300}Size\(\[0\]\)|size mismatch, got (input \()?\d+.{0,40}(vec \(0\)|,0$)|weight should have at least three dimensions
    - size of tensor a \(0\) must match|must match the size of tensor b \(0\)|Fan in and fan out can not be computed|mat2 must be a matrix, got 1-D
    - weight of shape \[0\]|size mismatch, got \d+, \d+x\d+,\s?\d+$|mat1 and mat2 shapes cannot be multiplied \(\d+x\d+ and (1x0|0x\d+)\)
  summary: An operation got a flat or empty tensor. That is what ZeRO-3 and FSDP leave of a weight until they gather it.
  fix: >-
    call the model through the engine that `prepare` returned. Prepare a second model (reference, teacher) too, or load it outside
    zero.Init; read weights inside deepspeed.zero.GatheredParameters. Do not combine ZeRO-3 with transformers' tp_plan.
- code: weight-not-gathered
  repeats: true
  frame: ', in (_init_weights|_fill_padding_idx_with_zero)$'
  patterns:
    - out of bounds for dimension 0 with size 0
  summary: >-
    The model's initialisation indexed an empty weight, which is what ZeRO-3 leaves of one that it has partitioned.
  fix: upgrade transformers, or load the model outside zero.Init (zero3_init_flag false).
- &mesh
  code: device-mesh-mismatch
  repeats: true
  patterns:
    - Invalid mesh_dim_names
    - Cannot slice a DeviceMesh without mesh_dim_names
    - Mesh dimension .{1,80} does not exist
    - Mesh should not be bigger than default world size
    - Optional kwarg .mesh_dim. needs to be specified
    - Tensor Parallel only accepts a 1D DeviceMesh
    - mesh_dim \S+ is out of (range|bounds)
    - fully_shard expects a 1D or 2D DeviceMesh|Expected device_mesh to have ndim|init the 2D mesh for HSDP|Mesh dim name \S+ not found|Only 1D device mesh is supported|parallelism is not configured\. Set
    - has no dimension for FSDP to shard across
  summary: A device mesh does not have the dimensions or the ranks that the code needs.
  fix: >-
    build one mesh with named dimensions, init_device_mesh(device, (dp, tp), mesh_dim_names=("dp", "tp")), where dp x tp
    is the number of ranks on all nodes, and pass mesh["tp"] to the TP plan.
- <<: *mesh
  frame: device_mesh\.py|_mesh_layout\.py
  patterns:
    - IndexError
- code: image-tokens-mismatch
  repeats: true
  patterns:
    - (Image|Video) features and (image|video) tokens do not match|number of (images|videos) does not match the number of|Mismatch in .(image|video). token count
    - causes image placeholder tokens|The input provided to the model are wrong\. The number of image tokens|Number of images does not match number of special image tokens|number of image tokens? \(\d+\) should be the same|Prompt contained \d+ image tokens
  summary: The number of image or video tokens in the text is not that of the images, videos or their features.
  fix: >-
    raise max_length or lower the resolution, and give each image exactly one placeholder. Truncation can cut some off.
- code: logits-labels-mismatch
  repeats: true
  patterns:
    - Expected input batch_size \(\d+\) to match target batch_size
    - Size does not match at dimension \d+ expected index .{1,60} to be (smaller|no larger) than self
    - shape .\[-1, \d+\]. is invalid for input of size
  summary: A tensor's size does not fit where two must line up, as the logits and the labels of a loss do.
  fix: >-
    print both shapes, and reshape by the logits' own last dimension, not by vocab_size. Under tensor parallelism use a
    vocabulary-parallel loss. Under sequence parallelism shift the labels before splitting, or gather the sequence
    before the output head. mnlaunch's built-in SFT does both.
- code: index-out-of-range
  repeats: true
  patterns:
    - Target -?\d+ is out of bounds
    - IndexError. index out of range in self
    - Assertion .(srcIndex < srcSelectDimSize|t >= 0 && t < n_classes)
    - Assertion .{0,80}index out of bounds
    - Assertion .(ind >=0 && ind < ind_dim_size|idx_dim >= 0 && idx_dim < index_size|cur_target >= 0)|piece id is out of range
  summary: An index, such as a token id, a label or a position, is out of range.
  fix: >-
    resize the embeddings after adding tokens, and keep max_length within the model's positions. If the output head is split by
    vocabulary, use a vocabulary-parallel loss.
- code: sequence-too-long
  repeats: true
  patterns:
    - sequence length \d+ cannot exceed the maximum allowed|prompt \(length \d+\) is longer than the maximum model length|Input length of input_ids is \d+, but .max_length|sequence_length=\d+ is larger than max_length
    - seq_len \(\d+\) of input tensor should be smaller than max_seq_len
  summary: An example is longer than the model or a length setting allows.
  fix: truncate or filter the long examples, or raise the limit that the line names.
- code: tp-unsupported
  repeats: true
  patterns:
    - (in|out)put(_kwarg)?_layouts should have same length|wiseParallel currently only support|desired module inputs should not be None|Expect Union\[ParallelStyle
  summary: The tensor-parallel plan does not fit a module's type, or the number of its inputs or outputs.
  fix: give each positional input and output one layout, and split only Linear and Embedding layers.
- code: tp-unsupported
  repeats: true
  patterns:
    - AutoTP not supported for model
    - NotImplementedError.{0,200}[Ww]eight conversion
    - Error. .{0,100}does not (support|have a) tensor.parallel|Model should undergo tensor parallel before|Not able to determine model policy automatically
    - with DeepSpeed Tensor Parallelism are not yet implemented|TP \+ \(DP/FSDP\) is not yet supported
  summary: The stock libraries do not support tensor parallelism for this model or this setting.
  fix: set parallel.tp in a job file and use mnlaunch's built-in SFT, or train with tp 1.
