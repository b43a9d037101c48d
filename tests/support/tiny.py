"""Tiny models with every parameter random and every size different, and transformers' view of them."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import specloom
from specloom.engine.load.memory import plan_memory
from specloom.engine.load.options import LoadOptions
from specloom.engine.model import loaded_of
from specloom.registry.factory import build

VOCABULARY = 263  # 256 bytes, three special tokens, and rows that the tokenizer does not have
START, END, OTHER_END = 256, 257, 258
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>{{ speaker or 'assistant' }}:{% endif %}"
)

_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 36,
    "intermediate_size": 52,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "rms_norm_eps": 0.01,
    "max_position_embeddings": 200,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 22}
_SHARED = {"shared_expert_intermediate_size": 26}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
    "linear_conv_kernel_dim": 5,
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": _MOE,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _MOE | _SHARED,
    "qwen3_next": _HYBRID | _MOE | _SHARED,
}


def config(model_type="llama", **changes):
    return copy.deepcopy({"model_type": model_type, **_BASE, **FAMILIES[model_type], **changes})


def reference(model_type="llama", **changes):
    settings = transformers.AutoConfig.for_model(**config(model_type, **changes))
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").eval()
    model.set_experts_implementation("eager")  # the default takes only aligned sizes
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.7
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * scale)
    return model.requires_grad_(False)


def saved(folder, model_type="llama", **changes):
    """Saves a model with its config as given here, and not as transformers would rewrite it."""
    model = reference(model_type, **changes)
    model.save_pretrained(folder)
    write_json(folder / "config.json", config(model_type, **changes))
    return model


def cramped(model, cache_bytes, max_batch_tokens=64, **options):
    """A second engine whose budget leaves so much for pages and slots."""
    scope, placement = loaded_of(model).blueprint.scope, loaded_of(model).placement
    plan = plan_memory(
        [build(scope.spec, scope.outer).decoder], placement, LoadOptions(max_batch_tokens=max_batch_tokens)
    )
    memory = plan.weights + plan.workspace + cache_bytes
    return specloom.load(model, memory=memory, max_batch_tokens=max_batch_tokens, **options)


def tokenizer():
    """Token n is byte n."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    symbols = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    core = Tokenizer(models.BPE(symbols, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<end>", "<other>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)


def tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits(model, ids):
    """Of one unpadded, uncached pass: transformers' or ours."""
    extra = {"use_cache": False} if isinstance(model, torch.nn.Module) else {}
    return model(torch.tensor([ids]), **extra).logits[0]


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits(model, ids)[-1].argmax()))
    return ids[len(ids) - count :]


def distance(ours, theirs):
    assert ours.shape == theirs.shape
    return float((ours - theirs).abs().max() / theirs.abs().max())


def assert_same(ours, theirs):
    assert distance(ours, theirs) <= 2e-4


def write_json(path, data):
    path.write_text(json.dumps(data))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def edit_tensors(folder, change):
    """`change` alters the dict in place, or returns a new one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    result = change(tensors)
    save_file(result if isinstance(result, dict) else tensors, folder / "model.safetensors")
