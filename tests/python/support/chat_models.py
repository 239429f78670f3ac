"""Tiny models with chat templates in the styles of the supported families."""

import json

import numpy as np
from tokenizers import AddedToken

from support.checkpoints import Stored
from support.small_checkpoints import small_dense

_TURNS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant\n"
)
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_XML = (
    "<tool_call><function={{ f.name }}>{% for name, value in f.arguments.items() %}"
    "<parameter={{ name }}>{{ value }}</parameter>{% endfor %}</function></tool_call>"
)
_PAIRS = (
    "<tool_call>{{ f.name }}{% for name, value in f.arguments.items() %}"
    "<arg_key>{{ name }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>"
)
DSML = "\uff5cDSML\uff5c"
_DSML = (
    '<@tool_calls><@invoke name="{{ f.name }}">{% for name, value in f.arguments.items() %}'
    '<@parameter name="{{ name }}" string="{{ (value is string) | tojson }}">{{ value }}</@parameter>'
    "{% endfor %}</@invoke></@tool_calls>"
).replace("@", DSML)
_NOT_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
TEMPLATES = {
    "plain": _TURNS.partition("{% endif %}")[2].replace("CALL", ""),
    "qwen3": _TURNS.replace("CALL", f"<tool_call>{_JSON}</tool_call>") + _NOT_THINKING + "{% endif %}",
    "qwen3.5": _TURNS.replace("CALL", _XML) + _NOT_THINKING + "{% else %}<think>\n{% endif %}",
    "glm": _TURNS.replace("CALL", _PAIRS) + "<think>",
    "deepseek v4": _TURNS.replace("CALL", _DSML) + "<think>",
    "deepseek v3.2": _TURNS.replace("CALL", _DSML.replace("tool_calls>", "function_calls>")) + "<think>",
    "llama3": "<|start_header_id|>" + _TURNS.replace("CALL", _JSON.replace('"arguments"', '"parameters"')),
    "mistral": _TURNS.replace("CALL", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "older mistral": _TURNS.replace("CALL", f"[TOOL_CALLS][{_JSON}]"),
}
# As in the published tokenizers, only some of the marks are special.
SPECIAL = ["<|im_end|>", "<|im_start|>", "<|start_header_id|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
OWN_MARKS = {"glm": ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"], "deepseek v4": [DSML]}
TOKENS = {spelling: 256 + index for index, spelling in enumerate(SPECIAL + ADDED)}
END = TOKENS["<|im_end|>"]
VOCABULARY = 320


def save_chat_model(folder, family="qwen3", says=None, files=None, added=ADDED):
    """With `says`, a list of different tokens' spellings, that is its answer to anything."""
    checkpoint = small_dense(layers=1, vocabulary=VOCABULARY)
    checkpoint.config |= {"eos_token_id": END, "max_position_embeddings": 4096}
    tokenizer = checkpoint.tokenizer
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in SPECIAL])
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in added])
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in OWN_MARKS.get(family, [])])
    if says:
        tokenizer.add_tokens([each for each in says if tokenizer.token_to_id(each) is None])
        _script(checkpoint, [tokenizer.token_to_id(each) for each in says])
    checkpoint.save(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATES[family] + "\n")
    for name, value in (files or {}).items():
        (folder / name).write_text(json.dumps(value))
    return folder


def _script(checkpoint, tokens):
    """The layer adds nothing, so each token alone picks the next. Any other token picks the first."""
    hidden = checkpoint.config["hidden_size"]
    states = np.zeros(VOCABULARY, int)
    states[tokens] = range(1, len(tokens) + 1)
    head = np.zeros((VOCABULARY, hidden))
    head[[*tokens, END], range(len(tokens) + 1)] = 8
    values = {name: np.zeros(checkpoint.tensors[f"{name}.weight"].array.shape) for name in checkpoint.linears}
    values |= {"model.embed_tokens": np.eye(hidden)[states], "lm_head": head}
    checkpoint.tensors |= {f"{name}.weight": Stored.of("BF16", each) for name, each in values.items()}
