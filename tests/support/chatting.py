"""A tiny model that thinks and calls tools, with a tokenizer laid out as Qwen's."""

import json
import sys
from pathlib import Path

import pytest
from tokenizers import AddedToken

from support import llama_cpp, tiny

CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared" / "checkpoints"
TRL_TEMPLATES = Path(sys.prefix, "trl")  # `make test` puts them there
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # added tokens that are not special

TEMPLATE = (
    "{% if tools %}<s>tools:{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.name or '' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] | trim }}"
    "{% for call in m.tool_calls or [] %}<tool_call><function={{ call.function.name }}>"
    "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}{% endfor %}"
    "</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{{ note }}"
    "{% if enable_thinking is defined %}<think>\n{{ '' if enable_thinking else '</think>\n' }}{% endif %}{% endif %}"
)


def tokenizer(markers=MARKERS, special=False, template=TEMPLATE):
    made = tiny.tokenizer()
    made.add_tokens([AddedToken(text, special=special, normalized=False) for text in markers])
    made.chat_template = template
    return made


def saved(folder, model_type="qwen3", **options):
    tokenizer(**options).save_pretrained(folder)
    tiny.saved(folder, model_type, max_position_embeddings=4096)
    return folder


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def user(content="Hi"):
    return [{"role": "user", "content": content}]


def script(force, tokenizer, text):
    """Makes every request answer with `text`, and end. `force` is the fixture."""
    force([*tokenizer.encode(text, add_special_tokens=False), tiny.END])


def functions(calls):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def trl_templates():
    if not TRL_TEMPLATES.is_dir():
        pytest.skip("TRL's chat templates are absent: `make test` downloads them")
    return TRL_TEMPLATES


def published_template(name):
    """A checkpoint's, or a file of llama.cpp's."""
    if name.endswith(".jinja"):
        return (llama_cpp.source() / "models" / "templates" / name).read_text()
    folder = CHECKPOINTS / name
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text()
    if not (folder / "tokenizer_config.json").exists():
        pytest.skip(f"{name} is not in ../shared/checkpoints")
    return json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
