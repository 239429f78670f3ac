"""The keys of a prompt in JSON: those that are read, and those that it would be wrong to ignore."""

import difflib
import json

from samebits.engine.settings import SETTING_NAMES
from samebits.errors import InvalidArgument

PROMPT_KEYS = ("prompt", "prompt_tokens", "input_ids", "messages")
OPTION_KEYS = (*SETTING_NAMES, "n", "tools", "template_options", "cache_salt")
KEYS = (*PROMPT_KEYS, *OPTION_KEYS, "raw", "id")

# Other engines' names for our keys.
_SYNONYMS = {
    "max_tokens": "max_new_tokens max_completion_tokens max_output_tokens max_gen_len max_length n_predict"
    " num_predict",
    "stop_tokens": "stop_token_ids eos_token_id ignore_eos",
    "temperature": "temp do_sample greedy",
    "seed": "random_seed sampling_seed",
    "messages": "messages system system_prompt system_message system_instruction conversation conversations"
    " history chat_history",
    "template_options": "template_options chat_template_kwargs enable_thinking reasoning_effort"
    " add_generation_prompt",
    "tools": "tools functions",
    "stop": "stop stop_sequences stop_strings stop_words",
    "json_schema": "json_schema response_format structured_outputs guided_json",
    "grammar": "grammar guided_regex guided_choice guided_grammar",
    "logit_bias": "logit_bias sequence_bias suppress_tokens",
    "n": "n num_return_sequences",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
# What other engines read and this one does not.
_UNSUPPORTED = (
    "chat_template add_special_tokens skip_special_tokens truncate_prompt_tokens prefill suffix bad_words"
    " bad_words_ids allowed_token_ids tool_choice function_call image images sampling_params"
    " generation_config generation_kwargs extra_body no_repeat_ngram_size top_a min_tokens min_new_tokens"
    " min_length mirostat use_beam_search continue_final_message echo best_of num_beams length_penalty"
    " typical_p"
)
# The value with which a key asks for nothing, besides null and what is empty.
_IDLE = {
    0: "presence_penalty frequency_penalty no_repeat_ngram_size min_p top_a min_tokens min_new_tokens"
    " min_length mirostat use_beam_search continue_final_message echo ignore_eos",
    1: "n best_of num_beams num_return_sequences repetition_penalty repeat_penalty length_penalty typical_p",
}


def _plain(key: str) -> str:
    """So that maxNewTokens and max-new-tokens are max_new_tokens."""
    return key.lower().replace("_", "").replace("-", "").replace(" ", "")


_MEANT = {_plain(key): ours for ours, keys in _SYNONYMS.items() for key in keys.split()}
_REFUSED = {*_MEANT, *map(_plain, _UNSUPPORTED.split())}
_NEUTRAL = {_plain(key): neutral for neutral, keys in _IDLE.items() for key in keys.split()}


def refuse_unsupported(key: str, value: object) -> None:
    name, plain = f"the key {json.dumps(key):.40}", _plain(key)
    if plain not in _REFUSED or value in (None, "", [], {}, _NEUTRAL.get(plain)):
        return
    if plain in _MEANT:
        raise InvalidArgument(f'{name} is not supported: use "{_MEANT[plain]}"')
    raise InvalidArgument(
        f"{name} would change the answer, and is not supported: remove it, or rename it if it is data"
    )


def refuse_misspelling(key: str) -> None:
    if _plain(key) in _REFUSED:
        return
    if meant := difflib.get_close_matches(key.lower().replace("-", "_"), KEYS, 1, cutoff=0.83):
        raise InvalidArgument(f'unknown key {json.dumps(key)}: did you mean "{meant[0]}"?')
