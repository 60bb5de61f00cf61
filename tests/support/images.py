"""Tiny vision models with their real processors and chat templates, and rows with images."""

import io

import transformers as hf
from PIL import Image

from mnlaunch.verify import images
from mnlaunch.verify.parity import PROBE
from tests.support import experts, families, quantized
from tests.support.workload import Workload

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "initializer_range": 0.2}
CONFIGS = {
    "qwen3_5_moe": lambda: experts.FURTHER_CONFIGS["qwen3_5_moe"](),
    # Its widths are those that bitsandbytes can split.
    "gemma3-wide": lambda: hf.Gemma3Config(
        text_config=hf.Gemma3TextConfig(**families.UNEVEN | quantized.SIZES | {"initializer_range": 0.07}, head_dim=32),
        vision_config=_TOWER | {"hidden_size": 64, "intermediate_size": 128, "vision_use_head": False},
    ),
    "gemma3": lambda: hf.Gemma3Config(text_config=families.CONFIGS["gemma3_text"](), vision_config=dict(_TOWER)),
    "qwen3_5": lambda: hf.Qwen3_5Config(
        text_config=families.CONFIGS["qwen3_5_text"](), vision_config=dict(_QWEN_TOWER)
    ),
}

# The images of each row, in steps of eight rows, which are taken in order. At dp 2 and micro 2, the first and the third
# step have none, and the second has them on one rank alone. The last step is short, and so has padding samples.
IMAGE_COUNTS = [*[0] * 8, 1, 3, 0, 0, 0, 0, 0, 0, *[0] * 8, 0, 0, 2, 1, 1, 0, 0, 1, 0, 1, 0]


def real_template(family):
    from trl import chat_template_utils

    if family.startswith("gemma3"):
        return chat_template_utils.gemma3_chat_template
    return chat_template_utils.qwen3_5_nothink_chat_template


def write_model(family, folder):
    images.write_model(CONFIGS[family](), folder, real_template(family))
    return folder


class Pictures(Workload):
    def __init__(self, folder, family, **train):
        self.folder, self.model, self.data, self.micro = folder, folder / "model", folder / "data", None
        write_model(family, self.model)
        images.write_data(self.data, IMAGE_COUNTS)
        self.train = {"model_name_or_path": str(self.model), "dataset_name": str(self.data), **PROBE}
        self.train |= {"max_steps": 6, "train_sampling_strategy": "sequential", **train}


def png(colour="red", size=(16, 16)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()
