"""The hash of how a tokenizer turns ids into text. Receipts hold it, so its definition must never change."""

import hashlib
import json
from typing import Any

import tokenizers

from samebits.errors import InvalidArgument

# For each kind of decoder, the options that bear on the text. The library writes others too.
_OPTIONS = {
    "BPEDecoder": ["suffix"],
    "ByteFallback": [],
    "ByteLevel": [],
    "CTC": ["pad_token", "word_delimiter_token", "cleanup"],
    "Fuse": [],
    "Replace": ["pattern", "content"],
    "Strip": ["content", "start", "stop"],
    "WordPiece": ["prefix", "cleanup"],
}


def _steps(decoder: dict[str, Any]) -> list[list[object]]:
    kind = decoder["type"]
    if kind == "Sequence":
        return [step for inner in decoder["decoders"] for step in _steps(inner)]
    if kind == "Metaspace":
        return [[kind, decoder["replacement"], decoder["prepend_scheme"] != "never"]]
    if kind not in _OPTIONS:
        raise InvalidArgument(f"tokenizer.json has a decoder of type {kind}, for which no hash is defined")
    return [[kind, *(decoder[option] for option in _OPTIONS[kind])]]


def tokenizer_sha256(tokenizer: tokenizers.Tokenizer) -> str:
    model = tokenizer.model
    # A Unigram model can list a token twice, and the vocabulary then has only one of its ids.
    ids = {*range(tokenizer.get_vocab_size(False)), *tokenizer.get_vocab(False).values()}
    tokens = {id_: (token, False) for id_ in ids if (token := model.id_to_token(id_)) is not None}
    tokens |= {
        id_: (each.content, each.special) for id_, each in tokenizer.get_added_tokens_decoder().items()
    }
    decoder = tokenizer.decoder
    meaning = {
        "decoder": None if decoder is None else _steps(json.loads(decoder.__getstate__())),
        "tokens": [[id_, *tokens[id_]] for id_ in sorted(tokens)],
    }
    return hashlib.sha256(json.dumps(meaning, separators=(",", ":")).encode()).hexdigest()
