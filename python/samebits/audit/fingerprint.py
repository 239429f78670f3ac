"""One hash of all that decides an answer, besides the request."""

import hashlib
import json

from samebits.audit.receipt import config_sha256
from samebits.engine.llm import LLM
from samebits.text.grammars import llguidance_version


def fingerprint(llm: LLM) -> str:
    """Names, paths, the device within a profile, and the engine's options are no part of it."""
    parts = [
        llm.numerics,
        llm.info.profile,
        llm.weights_sha256(),
        config_sha256(llm),
        llm.quant,
        llm.cache,
        llm._fault,
        llm._tokenizer.definition() if llm.has_tokenizer else None,
        llm.stop_tokens,
        llm.sampling_defaults,
        llguidance_version(),
    ]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
