"""A folder for each real Qwen upload, with all that the server reads but the tokenizer and the weights.

In place of the weights there is tensors.tsv, which lists them. The chat template is our own.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from testkit.configs import quantization, tensors
from testkit.configs.sizes import DENSE, MOE
from testkit.configs.template import CHAT_TEMPLATE

END_OF_TEXT, END_OF_TURN = 248044, 248046
SIZES_08B = DENSE | {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "intermediate_size": 3584,
}
TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
TOWER_08B = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
PATCHES = {"patch_size": 16, "temporal_patch_size": 2}
PREPROCESSOR = PATCHES | {
    "merge_size": 2,
    "size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
}
GENERATION = {
    "bos_token_id": END_OF_TEXT,
    "pad_token_id": END_OF_TEXT,
    "eos_token_id": [END_OF_TURN, END_OF_TEXT],
    "do_sample": True,
    "temperature": 1.0,
    "top_k": 20,
    "top_p": 0.95,
}


def text_config(sizes):
    entries = dict(sizes)
    rope = {
        "rope_type": "default",
        "rope_theta": int(entries.pop("rope_theta")),
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    }
    four_layers = 3 * ["linear_attention"] + ["full_attention"]
    return entries | {
        "layer_types": four_layers * (sizes["num_hidden_layers"] // 4),
        "full_attention_interval": 4,
        "rope_parameters": rope,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "dtype": "bfloat16",
        "mamba_ssm_dtype": "float32",
        "eos_token_id": END_OF_TEXT,
        "initializer_range": 0.02,
        "use_cache": True,
    }


def model_config(architecture, sizes, tower):
    model_type = sizes["model_type"].removesuffix("_text")
    vision = {
        "model_type": model_type,
        "out_hidden_size": sizes["hidden_size"],
        "in_channels": 3,
        "spatial_merge_size": 2,
        "num_position_embeddings": 48 * 48,
        "hidden_act": "gelu_pytorch_tanh",
        "deepstack_visual_indexes": [],
        "initializer_range": 0.02,
    }
    return {
        "model_type": model_type,
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "text_config": text_config(sizes),
        "vision_config": tower | PATCHES | vision,
        "tie_word_embeddings": sizes.get("tie_word_embeddings", False),
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
        "image_token_id": 248056,
        "video_token_id": 248057,
    }


QWEN_08B = model_config(
    "Qwen3_5", SIZES_08B | {"tie_word_embeddings": True, "mlp_only_layers": []}, TOWER_08B
)
QWEN_35B = model_config("Qwen3_5Moe", MOE | {"router_aux_loss_coef": 0.001, "mlp_only_layers": []}, TOWER)
NEW_IN_QWEN3_6 = {
    "output_gate_type": "swish",
    "partial_rotary_factor": 0.25,
    "tie_word_embeddings": False,
    "bos_token_id": END_OF_TEXT,
    "pad_token_id": None,
}
QWEN_27B = model_config("Qwen3_5", DENSE | NEW_IN_QWEN3_6, TOWER) | {"language_model_only": False}
# Two quantizers saved their config through a later transformers, which adds to it.
RESAVED_27B = QWEN_27B | {
    "dtype": "bfloat16",
    "vision_config": QWEN_27B["vision_config"] | {"model_type": "qwen3_5_vision", "dtype": "bfloat16"},
}


@dataclass(frozen=True)
class Upload:
    """A checkpoint on the hub. A projection has the first format that matches its name, or else bf16."""

    config: dict
    formats: dict = field(default_factory=dict)  # by regular expression
    stacked_experts: bool = False
    other_files: dict = field(default_factory=dict)

    def format_of(self, module):
        matching = (each for pattern, each in self.formats.items() if re.search(pattern, module))
        return next(matching, tensors.bf16)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = {
            "config.json": self.config,
            "generation_config.json": GENERATION,
            "preprocessor_config.json": PREPROCESSOR,
        }
        for name, content in (files | self.other_files).items():
            (folder / name).write_text(json.dumps(content, indent=2))
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, "utf-8")
        rows = [
            tensors.TableRow._fields,
            *tensors.TensorTable(self.config, self.format_of, self.stacked_experts),
        ]
        (folder / "tensors.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))


UPLOADS = {
    "Qwen3.5-0.8B": Upload(QWEN_08B),
    "Qwen3.5-35B-A3B": Upload(QWEN_35B, stacked_experts=True),
    "Qwen3.5-35B-A3B-GPTQ-Int4": Upload(
        QWEN_35B | {"quantization_config": quantization.GPTQ}, {r"^model\..*\.experts\.": tensors.gptq_int4}
    ),
    "Qwen3.6-27B-FP8": Upload(
        QWEN_27B | {"quantization_config": quantization.BLOCK_FP8}, {r"\.layers\.": tensors.block_fp8}
    ),
    "Qwen3.6-27B-NVFP4": Upload(
        RESAVED_27B | {"quantization_config": quantization.MODELOPT},
        {r"^model\..*attn": tensors.modelopt_fp8, r"^model\.|lm_head": tensors.modelopt_nvfp4},
        other_files={"hf_quant_config.json": quantization.HF_QUANT_CONFIG},
    ),
    # Unlike the others, this one was not compared with a published config: it follows reports of its entries.
    "Qwen3.6-27B-int4-AutoRound": Upload(
        RESAVED_27B | {"quantization_config": quantization.AUTO_ROUND},
        {r"\.layers\.": tensors.auto_round_int4},
    ),
}


def write_uploads(root: Path) -> Path:
    for name, upload in UPLOADS.items():
        upload.write(root / name)
    return root
