"""Tiny models with vision towers, saved by transformers with a tokenizer, a chat template and a processor's files."""

import base64
import io
import sys

import numpy as np
import torch
import transformers
from PIL import Image

from specloom.engine.model import inputs_of
from specloom.parity.reference import quietly, save, stock_reference
from support import tiny

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_TEXT = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 44, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024, "pad_token_id": 0}
_TOWER = {"hidden_size": 48, "intermediate_size": 20, "patch_size": 4}
_PLAIN = _TOWER | {"num_hidden_layers": 3, "num_attention_heads": 2}  # llama.cpp's converter needs three
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 32}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_ROLES = ("image_token", "boi_token", "eoi_token", "boa_token", "eoa_token", "audio_token")
_QWEN_PIXELS = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWEN_PIXELS["size"] = {"shortest_edge": 64, "longest_edge": 2048}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 0}
_DELTA["rope_parameters"] = _AXES["rope_parameters"] | {"partial_rotary_factor": 1.0, "mrope_section": [3, 3, 2]}

# By type: its config, its tokens with the image's first, and the settings of its two processors.
FAMILIES = {
    "idefics3": {
        "config": {
            "text_config": {"model_type": "llama"},
            "vision_config": _PLAIN | {"image_size": 16},
            "scale_factor": 2,
        },
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
        "pixels": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        "processor": {"image_seq_len": 4},
    },
    "llava": {
        "config": {"text_config": {"model_type": "llama"}, "vision_config": _PLAIN | {"image_size": 16}},
        "tokens": ["<image>"],
        "pixels": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}, "crop_size": 16},
        "processor": {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    },
    "gemma3": {
        "config": {
            "text_config": _WINDOWS | {"query_pre_attn_scalar": 16},
            "vision_config": _PLAIN | {"image_size": 32},
            "mm_tokens_per_image": 16,
        },
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "marker": "<start_of_image>",
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        "processor": {"image_seq_length": 16},
    },
    "gemma4": {
        "config": {
            "text_config": _WINDOWS
            | {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
            "vision_config": _PLAIN
            | {"num_key_value_heads": 2, "head_dim": 24, "position_embedding_size": 200}
            | {"use_clipped_linears": True, "standardize": True},
        },
        "tokens": ["<|image|>", "<|image>", "<image|>", "<|audio>", "<audio|>", "<|audio|>"],
        "pixels": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
    },
    "mistral3": {
        "config": {
            "text_config": {"model_type": "mistral", "sliding_window": None},
            "vision_config": _PLAIN | {"model_type": "pixtral", "image_size": 32, "hidden_act": "silu"},
            "spatial_merge_size": 2,
        },
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "pixels": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "qwen2_5_vl": {
        "config": {"text_config": _AXES, "vision_config": _QWEN | {"window_size": 112, "fullatt_block_indexes": [1]}},
        "tokens": ["<|image_pad|>"],
        "pixels": _QWEN_PIXELS,
    },
    "qwen3_vl": {
        "config": {
            "text_config": _AXES,
            "vision_config": _QWEN | {"num_position_embeddings": 16, "deepstack_visual_indexes": [1]},
        },
        "tokens": ["<|image_pad|>"],
        "pixels": _QWEN_PIXELS,
    },
    "qwen3_5": {
        "config": {"text_config": _DELTA, "vision_config": _QWEN | {"num_position_embeddings": 16}},
        "tokens": ["<|image_pad|>"],
        "pixels": _QWEN_PIXELS,
    },
}


def saved(folder, model_type):
    """Returns transformers' model."""
    family = FAMILIES[model_type]
    if model_type == "mistral3" and not transformers.is_torchvision_available():
        _lend_pixtral_processor()
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(family["tokens"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("MARKER", family.get("marker", family["tokens"][0]))
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    if model_type.startswith("gemma"):
        roles = dict(zip(_ROLES, family["tokens"], strict=False))
        tiny.edit_json(folder / "tokenizer_config.json", extra_special_tokens=roles)
    key = "image_token_index" if model_type in ("llava", "gemma3", "mistral3") else "image_token_id"
    config = family["config"] | {"model_type": model_type, key: tokenizer.convert_tokens_to_ids(family["tokens"][0])}
    config["text_config"] = _TEXT | config["text_config"]
    with quietly():
        module = stock_reference(model_type).build(config, 0)
        save(module, folder)
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
    pixels = family["pixels"] | statistics | {"image_seq_length": 16}
    tiny.write_json(folder / "preprocessor_config.json", pixels)
    tiny.write_json(folder / "processor_config.json", family.get("processor", {}))
    return module


def _lend_pixtral_processor():
    """It imports one function from a module that needs torchvision. The module for Pillow has the same function."""
    from transformers.models.pixtral import image_processing_pil_pixtral

    sys.modules["transformers.models.pixtral.image_processing_pixtral"] = image_processing_pil_pixtral
    from transformers.models.pixtral.processing_pixtral import PixtralProcessor

    sys.modules["transformers"].PixtralProcessor = PixtralProcessor


def picture(seed=0, width=40, height=28):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user(*parts):
    content = [
        {"type": "text", "text": own} if isinstance(own, str) else {"type": "image", "image": own} for own in parts
    ]
    return {"role": "user", "content": content}


def processed(model, messages):
    """What transformers' processor makes of a chat. It is the model's own, since that needs no package for video."""
    processor = inputs_of(model).images._processor_for(model.tokenizer)._processor
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, chat_template=model.tokenizer.chat_template, **options)


def their_answer(module, inputs, count):
    """Greedy tokens and their log-probabilities."""
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "pad_token_id": 0}
    with quietly(), torch.no_grad():
        out = module.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    logprobs = torch.cat(out.logits).log_softmax(-1).amax(-1)
    return out.sequences[0, inputs["input_ids"].shape[1] :].tolist(), logprobs


def answer(model, messages, count=4):
    return model.generate(messages, count, 0, ignore_eos=True, logprobs=0)


def assert_same_answer(ours, theirs):
    """`theirs` is from `their_answer`, or is another of ours."""
    if not isinstance(theirs, tuple):
        theirs = theirs.token_ids, torch.tensor([entry.logprob for entry in theirs.logprobs])
    assert ours.token_ids == theirs[0]
    torch.testing.assert_close(torch.tensor([entry.logprob for entry in ours.logprobs]), theirs[1], atol=2e-4, rtol=0)
