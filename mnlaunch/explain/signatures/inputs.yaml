# The hub, and the files of a model
- code: hub-rate-limit
  patterns:
    - 429 Client Error|429 Too Many Requests|HTTP Error 429|We had to rate limit|EgressLimitError
  summary: A server refused a request for passing its rate limit (HTTP 429).
  fix: >-
    every rank makes its own requests to the hub, so download the model and the data once, then run with
    HF_HUB_OFFLINE=1. Export HF_TOKEN, which has a higher limit.
- code: hub-unreachable
  repeats: true
  patterns:
    - Could not find a suitable TLS CA certificate bundle
  summary: The file of CA certificates that the environment names is not there, so no HTTPS request can be made.
  fix: >-
    unset or correct REQUESTS_CA_BUNDLE, CURL_CA_BUNDLE and SSL_CERT_FILE. A container inherits them from the host,
    but not the file.
- code: hub-unreachable
  kind: unknown  # a tracker's or a telemetry's request may fail so too
  patterns:
    - CERTIFICATE_VERIFY_FAILED
  summary: A server's TLS certificate could not be verified.
  fix: >-
    behind a proxy, point REQUESTS_CA_BUNDLE and SSL_CERT_FILE at your site's certificates, and mount them in a
    container. Or download the files first, and run with HF_HUB_OFFLINE=1.
- code: hub-unreachable
  patterns:
    - We couldn.t connect to .http|Couldn.t reach .{1,200}(on the Hub|http)|LocalEntryNotFoundError|OfflineModeIsEnabled
    - HTTPS?ConnectionPool\(host=.[\w.-]*(huggingface\.co|hf\.co|hf-mirror)|50\d Server Error.{0,80}(huggingface|hf\.co)
    - (ConnectionError|SSLError|ProxyError|ReadTimeout|ChunkedEncodingError).{0,200}(huggingface\.co|modelscope\.cn)|Couldn.t reach the Hugging Face Hub|outgoing traffic has been disabled|CAS service error
  summary: A request to the hub failed, or offline mode forbade it.
  fix: download the files where there is a network, into an HF_HOME that the nodes see, and run with HF_HUB_OFFLINE=1.
- code: hub-access
  repeats: true
  patterns:
    - GatedRepoError|trying to access a gated repo
    - is not a local folder and is not a valid model identifier
    - DatasetNotFoundError
    - RepositoryNotFoundError|RevisionNotFoundError|40[13] Client Error.{0,200}(huggingface|hf\.co|Request ID)
    - Repo id must (be in the form|use alphanumeric)|Incorrect path_or_model_id|Invalid (user token|credentials in Auth)
    - HFValidationError|LocalTokenNotFoundError|Token is required \(.token=True|Couldn.t find (a dataset script|any data file) at .{1,600}Hugging Face Hub either|is a gated dataset on the Hub
  summary: A model or data set was not found under that name, or the hub refused access.
  fix: check the name, or the path on every node. For a gated or private one, accept its terms and export HF_TOKEN.
- code: remote-code-refused
  repeats: true
  patterns:
    - contains custom code which must be executed|requires you to execute the (configuration|modeling|tokenizer|dataset)|Dataset scripts are no longer supported
  summary: >-
    The model or data set comes with code of its own, which was not allowed to run.
  fix: >-
    read that code, then pass trust_remote_code=True. datasets 4 runs no scripts: use the data files themselves.
- code: version-mismatch
  repeats: true
  patterns:
    - Unrecognized (image processor|video processor|feature extractor|processing class) in
  summary: transformers found no processor that it knows in the model's files.
  fix: >-
    upgrade transformers to the release that saved the model, and install torchvision. If it is a checkpoint, copy
    preprocessor_config.json and the tokenizer's files from the base model.
- code: model-files-missing
  repeats: true
  patterns:
    - does not appear to have a file named|no file named (pytorch_model|model\.safetensors)|Can.t load (tokenizer|the configuration) (for|of)|Can.t find .adapter_config
    - Error no file named \S|Can.t load (the model|feature extractor|image processor|processor|config) for|Unrecognized model in .{1,300}model_type|Can.t find a checkpoint index|Neither a state dict nor checkpoint files
    - No such file or directory.{0,300}(model-\d+-of-\d+\.safetensors|pytorch_model-\d+-of-\d+\.bin)|Not found. .{1,300}tokenizer\.model
  summary: The model's weights, config or tokenizer could not be loaded from the folder or repository that was named.
  fix: >-
    check the folder on every node. A ZeRO checkpoint holds only shards until `mnlaunch export` or zero_to_fp32.py
    joins them.
- code: file-corrupt
  repeats: true
  patterns:
    - Error while deserializing header|PytorchStreamReader failed|invalid load key|pickle data was truncated|Consistency check failed. file should be
    - Unable to load weights from pytorch checkpoint|You seem to have cloned a repository without having git-lfs
    - sentencepiece_processor\.cc.{0,20}model_proto->ParseFromArray|could not parse ModelProto|unexpected EOF, expected \d+ more bytes|storage has wrong (byte )?size|Invalid magic number; corrupt file
    - The safetensors archive passed at .{1,300} does not contain the valid metadata|Expert checkpoint file is corrupt
  summary: >-
    A weights or checkpoint file could not be read: it is cut off, damaged or in another format.
  fix: >-
    compare its size with the original, and download it again or resume from the checkpoint before it. A very small one
    may be only a Git LFS pointer.
- code: file-corrupt
  repeats: true
  frame: torch/serialization\.py
  patterns:
    - EOFError
  summary: A file that torch.load read is empty or cut off.
  fix: put a barrier between saving and loading, or resume from the checkpoint before it.

# Data
- code: chat-template-mismatch
  repeats: true
  patterns:
    - at least one example has no assistant tokens|assistant_only_loss=True., but the dataset is not conversational|The specified .(eos|pad)_token. .{1,80} is not found in the vocabulary|Conversation roles must alternate
    - (Runtime|Value)Error. Could not find (response|instruction) key|TemplateError. (System role not supported|Only user and assistant|After the optional system)|jinja2\.exceptions\.UndefinedError
    - Error. .{0,100}does not have a chat template|Chat template is already added|chat template does not support tool calling|trimmed prefix IDs are not a prefix|All labels in your dataset are -100
    - chat_template is not set
  summary: The chat template or the special tokens are missing, or do not fit the data or the loss mask.
  fix: >-
    check eos_token and the template against the tokenizer. assistant_only_loss needs conversations and a template with
    generation marks. `mnlaunch data JOB` shows what is trained on.
- code: dataset-invalid
  repeats: true
  patterns:
    - TextEncodeInput must be Union|TextInputSequence must be str|text input must (be )?of type .str|Input \S{1,80} is not valid\. Should be a string|You need to specify either .text. or .text_target
  summary: The tokenizer got something that is not text, or nothing.
  fix: filter out rows whose text is missing, and apply the chat template first. `mnlaunch data JOB` names the row.
- code: media-unreadable
  kind: unknown  # loaders often print it and skip the sample
  patterns:
    - UnidentifiedImageError|image file is truncated|broken data stream when reading image|DecompressionBombError|Invalid image type|Could not make (a flat list of images|batched (images|video))
    - LibsndfileError|DECORDError|av\.error\.InvalidDataError|Unable to infer channel dimension format|must be larger than factor.\d|absolute aspect ratio must be smaller|nframes should in interval
  summary: >-
    An image, a video or a sound of the data set is damaged, or is of a type or size that the processor refuses.
  fix: open every file once before training, and drop or convert those that fail.
- code: dataset-invalid
  kind: unknown
  patterns:
    - KeyError. .(text|input_ids|labels?|attention_mask|messages|conversations?|prompt|chosen|rejected|instruction|input|output|content|role|images?|pixel_values|question|answer|response|train|test|val|valid|validation|dev|eval).$
  summary: The code asked for a key that is not there. Its name is that of a column, a field or a split of data.
  fix: >-
    print one row and compare its names. The Trainer drops columns that forward() does not take, unless
    remove_unused_columns is false.
- code: dataset-invalid
  repeats: true
  patterns:
    - Cannot handle batch sizes > 1 if no padding token|pad_token_id has to be defined|Padding is enabled, but the tokenizer is not configured with a padding token
    - does not have a padding token
  summary: Sequences cannot be padded into a batch, because no padding token is set.
  fix: set tokenizer.pad_token, and the same id as model.config.pad_token_id.
- code: dataset-invalid
  repeats: true
  patterns:
    - You can.t use batches of different size
    - Can only concatenate tensors but got
  summary: >-
    accelerate could not join the ranks' batches: they differ in size, or hold something that is no tensor.
  fix: set dispatch_batches to false, or make every batch tensors of one shape.
- code: dataset-invalid
  repeats: true
  patterns:
    - did not return a loss from the inputs
  summary: The model returned no loss.
  fix: give the batches labels, under the name that forward() takes, or compute the loss in compute_loss.
- code: dataset-invalid
  repeats: true
  patterns:
    - object of type .\w*Iterable\w*. has no len
    - must be specified if dataloader does not have a length
    - train_dataset does not implement __len__
    - max_steps must be set to a positive value if dataloader
  summary: The code needs the length of a data set that has none.
  fix: set max_steps for a streamed or iterable data set.
- code: dataset-invalid
  repeats: true
  patterns:
    - DatasetGeneration(Cast)?Error|ArrowInvalid|ArrowTypeError|Couldn.t cast|DataFilesNotFoundError|NonMatchingSplitsSizes
    - No columns in the dataset match|Invalid key. \d+ is out of bounds for size 0|num_samples should be a positive|Unable to create tensor, you should
    - Expected to have .{0,40}column|Column (name )?.{1,80} (not in the dataset|doesn.t exist)|jinja2\.exceptions\.TemplateError
    - Batch does not contain any data|You should supply an encoding
    - The batch received was empty|Unexpected input keys in examples|The input examples must contain either|You (have to|must) specify (either|exactly one of) (decoder_)?input_ids
    - default_collate. batch must contain|each element in list of batch should be of equal size|expected sequence of length \d+ at dim|Unknown split .{1,60}Should be one of|EmptyDatasetError|Instruction .{1,40} corresponds to no data
    - Cannot find valid samples
    - saved using .save_to_disk|is neither a .Dataset. directory nor|Couldn.t infer the same data file format|Empty .data_files.|SchemaInferenceError|The features can.t be aligned|pyarrow\.lib\.Arrow(NotImplemented|Capacity|Index)Error
    - Invalid key. \d+ is out of bounds for size|Please first select a split|BuilderConfig .{1,80} not found|Config name is missing|Error occurred while packing the dataset
    - Can only (find the batch size of tensors|automatically infer lengths)|Cannot find the batch size from empty|.train_dataset. must be a .Dataset|Training data must be a torch Dataset
    - too many dimensions .str.|new\(\). invalid data type .str|Could not infer dtype of (NoneType|dict|tokenizers)|.token_type_ids. is required as a model input
    - (Runtime|Value)Error. .{0,40}(dataset|dataloader) (is empty|has no samples)|Trying to resize storage that is not resizable|Multimodal training requires conversational
  summary: The data could not be loaded, or made into a batch that the model takes.
  fix: run `mnlaunch data JOB`, which names the file and the row.
