"""The keys of a prompt in JSON: those that are read, and those that it would be wrong to ignore."""

import difflib
import json

from samebits.engine.request import SETTING_NAMES
from samebits.errors import InvalidArgument

PROMPT_KEYS = ("prompt", "prompt_tokens", "input_ids")
KEYS = (*PROMPT_KEYS, *SETTING_NAMES, "raw", "id")

# Other engines' names for our settings.
_SYNONYMS = {
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens max_gen_len max_length n_predict"
    " num_predict",
    "stop_tokens": "stop_token_ids eos_token_id ignore_eos",
    "temperature": "temp do_sample greedy",
    "seed": "random_seed sampling_seed",
}
# What other engines read and this one does not, by the value that asks for nothing.
_UNSUPPORTED = {
    None: "system system_prompt system_message system_instruction messages conversation conversations history"
    " chat_history chat_template chat_template_kwargs template_options enable_thinking reasoning_effort"
    " add_generation_prompt add_special_tokens skip_special_tokens truncate_prompt_tokens prefill suffix"
    " stop stop_sequences stop_strings stop_words logit_bias sequence_bias bad_words bad_words_ids"
    " suppress_tokens allowed_token_ids tools tool_choice functions function_call response_format json_schema"
    " grammar structured_outputs guided_json guided_regex guided_choice guided_grammar image images"
    " sampling_params generation_config generation_kwargs extra_body",
    0: "presence_penalty frequency_penalty no_repeat_ngram_size min_p top_a min_tokens min_new_tokens"
    " min_length mirostat use_beam_search continue_final_message echo",
    1: "n best_of num_beams num_return_sequences repetition_penalty repeat_penalty length_penalty typical_p",
}


def _plain(key: str) -> str:
    """So that maxNewTokens and max-new-tokens are max_new_tokens."""
    return key.lower().replace("_", "").replace("-", "").replace(" ", "")


_MEANT = {_plain(key): ours for ours, keys in _SYNONYMS.items() for key in keys.split()}
_NEUTRAL = {_plain(key): neutral for neutral, keys in _UNSUPPORTED.items() for key in keys.split()}


def refuse_unsupported(key: str, value: object) -> None:
    name, plain = f"the key {json.dumps(key):.40}", _plain(key)
    if value in (None, "", [], {}) or (plain == "ignoreeos" and value is False):
        return
    if plain in _MEANT:
        raise InvalidArgument(f'{name} is not supported: use "{_MEANT[plain]}"')
    if plain in _NEUTRAL and value != _NEUTRAL[plain]:
        raise InvalidArgument(
            f"{name} would change the answer, and is not supported: remove it, or rename it if it is data"
        )


def refuse_misspelling(key: str) -> None:
    if _plain(key) in _MEANT or _plain(key) in _NEUTRAL:
        return
    if meant := difflib.get_close_matches(key.lower().replace("-", "_"), KEYS, 1, cutoff=0.83):
        raise InvalidArgument(f'unknown key {json.dumps(key)}: did you mean "{meant[0]}"?')
