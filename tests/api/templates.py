"""Small chat templates, each with the habits by which a real one drops or refuses text."""

from testkit.configs.template import CHAT_TEMPLATE

# Like Mistral Nemo's: the system message is shown only in a last message of the user's, text beside calls is
# dropped, and the sides must take turns, not counting calls and results.
NEMO = """\
{% set system = messages[0].content if messages[0].role == 'system' else none %}
{% set turns = messages if system is none else messages[1:] %}
{% for m in turns if m.role != 'tool' and not m.tool_calls %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
{% endfor %}
{% set questions = turns | selectattr('role', 'eq', 'user') | list %}
{% for m in turns %}
{% if m.role == 'user' %}{{ tools | tojson if tools and m is sameas questions[-1] -}}
[INST]{{ system + '\\n\\n' if loop.last and system }}{{ m.content }}[/INST]
{%- elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>
{%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]
{%- else %}{{ m.content }}</s>{% endif %}
{% endfor %}"""

# Like Llama 3.1's: with tools, the first turn is taken for the user's. A call stands alone in its turn.
LLAMA = """\
{% set start = 1 if messages[0].role == 'system' else 0 %}
<|start_header_id|>system:{{ messages[0].content | trim if start }}
{% if tools %}<|start_header_id|>user:{{ tools | tojson(indent=4) }}{{ messages[start].content.strip() }}
{% endif %}
{% for m in messages[start + (1 if tools else 0):] %}<|start_header_id|>{{ m.role }}:
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}
{% elif m.tool_calls %}{% set call = m.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}
{% endif %}{% endfor %}"""

# Like Gemma's: no system message, no tools, and strict turns.
GEMMA = """\
{% for m in messages %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
{{ m.role }}: {{ m.content | trim }}
{% endfor %}"""

# Like that of DeepSeek R1's distillations: only the last system message, and no answer's reasoning.
R1 = """\
{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last | default('') }}
{% for m in messages if m.role != 'system' %}
{{ m.role }}: {{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}
{% endfor %}"""

# It passes every probe, but drops the second of two results and the descriptions of parameters.
SLY = """\
{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}
{% for m in messages %}{% if not (m.role == 'tool' and loop.previtem.role == 'tool') %}
{{ m.role }}: {{ m.content }}
{% endif %}{% for call in m.tool_calls %}<tool_call>{"name": {{ call.function | tojson }}}</tool_call>
{% endfor %}{% endfor %}"""

IMITATIONS = {"Qwen": CHAT_TEMPLATE, "Nemo": NEMO, "Llama": LLAMA, "Gemma": GEMMA, "R1": R1, "sly": SLY}
