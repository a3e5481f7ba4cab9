"""Model folders without weights: real ones, and small ones made for a test."""

import json
from functools import cache
from pathlib import Path

import tokenizers
from huggingface_hub import snapshot_download, try_to_load_from_cache

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONFIG = {"model_type": "llama"}

# Like Qwen3.5's: it opens the reply's reasoning itself, and drops the reasoning of earlier turns.
THINKING_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system message') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)

# Like Qwen3.5's in its calls, its reasoning and what it refuses. But it trims no text, shows no images, and
# gives tools and results turns of their own. testkit/configs has a template that differs in none of these.
AGENT_TEMPLATE = """\
{% set users = namespace(last=none) %}
{% for m in messages if m.role == 'system' and m is not sameas messages[0] %}
{{ raise_exception('late system message') }}
{% endfor %}
{% for m in messages %}{% if m.role == 'user' %}{% set users.last = loop.index0 %}{% endif %}{% endfor %}
{% if users.last is none %}{{ raise_exception('no user') }}{% endif %}
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' and loop.index0 > users.last %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}{% for call in m.tool_calls %}
{{ '\\n' if not loop.first else '\\n\\n' if m.content }}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% if enable_thinking is false %}

</think>

{% endif %}{% endif %}"""


@cache
def agent_tokenizer():
    """SmolLM2's, with the tags of several models."""
    tokenizer = tokenizers.Tokenizer.from_file(str(hub_folder(SMOLLM) / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<|image_pad|>", "<|tool_call|>", "[TOOL_CALLS]", "[ARGS]"])
    return tokenizer.to_str()


@cache
def hub_folder(name):
    cached = try_to_load_from_cache(name, "tokenizer.json")
    if isinstance(cached, str):
        return Path(cached).parent
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt"]))


def write_folder(folder, files):
    """SmolLM2's tokenizer and a bare config, overlaid with `files`. None removes one."""
    tokenizer = (hub_folder(SMOLLM) / "tokenizer.json").read_text("utf-8")
    for name, content in ({"tokenizer.json": tokenizer, "config.json": CONFIG} | files).items():
        if content is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder
