"""Chat templates with the habits of published ones, and conversations that reach all of their parts."""

import json

from support.small_checkpoints import small_dense

# Reasoning is cut out of a turn's content, and only kept after the last question.
REASONING = """
{%- set last = namespace(question=0) %}
{%- for m in messages if m.role == 'user' and not m.content.startswith('<result>') %}
{%- set last.question = messages.index(m) %}{% endfor %}
{%- if tools %}<|im_start|>tools{% for tool in tools %} {{ tool | tojson }}{% endfor %}<|im_end|>{% endif %}
{%- for m in messages if m.role != 'developer' %}<|im_start|>{{ m.role }}{{ m.name }}
{% if m.role == 'assistant' %}
{%- set thought = m.reasoning_content or ('</think>' in m.content and m.content.split('</think>')[0]) %}
{%- if thought and loop.index0 > last.question %}<think>{{ thought | trim }}</think>{% endif %}
{{- m.content.split('</think>')[-1] | trim }}
{%- for call in m.tool_calls %}<call={{ call.function.name }}>
{%- for key, value in call.function.arguments | items %}<{{ key }}>{{ value }}{% endfor %}{% endfor %}
{%- else %}{{ m.content }}{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '<think></think>' if enable_thinking is false }}
{{- note }}{%- endif %}"""
# Calls and results are JSON, and the mere presence of a key decides.
JSON_CALLS = """
{{- bos_token }}{{ strftime_now('%Y') if dated }}{{ note }}
{%- if tools is not none %}{{ tools | tojson(indent=4) }}</s>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{%- if 'tool_calls' in m %}{% for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}
{%- elif m.role == 'tool' %}{{ m.tool_call_id }}{{ m.content | tojson }}
{%- else %}{{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}<|im_start|>"""
TEMPLATES = {"reasoning": REASONING, "json": JSON_CALLS}


def conversation(text):
    """Messages, tools and options, in which each free text is what `text()` gives."""
    call = {
        "id": text(),
        "type": "function",
        "function": {"name": text(), "arguments": {text(): [text(), 1]}},
    }
    messages = [
        {"role": "system", "content": text()},
        {"role": "user", "content": text(), "name": text()},
        {"role": "assistant", "content": f"<think>{text()}</think>{text()}"},
        {"role": "user", "content": f"Why? {text()}"},
        {"role": "assistant", "content": text(), "reasoning_content": text(), "tool_calls": [call]},
        {"role": "tool", "content": text(), "tool_call_id": text()},
    ]
    parameters = {"type": "object", "properties": {text(): {"description": text(), "enum": [text()]}}}
    tools = [
        {"type": "function", "function": {"name": text(), "description": text(), "parameters": parameters}}
    ]
    return messages, tools, {"note": text(), "enable_thinking": False}


class ChatCheckpoint:
    """A narrow model with a token for each byte, a few longer ones, an end token and a template."""

    END = 262

    def __init__(self, vocabulary=270, **special_tokens):
        self.special_tokens = special_tokens
        self.checkpoint = small_dense(vocabulary=vocabulary)
        self.checkpoint.config["eos_token_id"] = self.END
        self.checkpoint.tokenizer.add_tokens(["one two", "three", "four\n\nfive"])
        self.checkpoint.tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])

    def save(self, folder):
        self.checkpoint.save(folder)
        config = {"chat_template": JSON_CALLS, "bos_token": "<s>"} | self.special_tokens
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return folder
