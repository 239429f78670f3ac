"""Small tokenizers of the kinds that models have, and a tiny model to hold each."""

import json

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

import samebits
from support.small_checkpoints import small_dense

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_WORDS = ["abc", "next", "user", "im", "end", "Paris", "London"]
# These join a special token's spelling to its neighbours, as in real vocabularies.
_JOINED = ["<|", "|>", ">.", ".<"]


def _bpe(alphabet, space, **options):
    words = [*(space + word for word in _WORDS), *_WORDS, space + "<", space * 2, *_JOINED]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = dict.fromkeys([*alphabet, *map("".join, merges)])
    return tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options))


def byte_level():
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


_PIECES = [*SPECIAL[:3], *_BYTES, "▁", *map(chr, range(33, 127))]


def _with_byte_fallback(tokenizer):
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def sentencepiece():
    return _with_byte_fallback(_bpe(_PIECES, "▁", unk_token="<unk>", fuse_unk=True, byte_fallback=True))


def old_sentencepiece():
    """It puts a space after every special token too."""
    tokenizer = sentencepiece()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


def unigram():
    return _with_byte_fallback(tokenizers.Tokenizer(models.Unigram([(p, -1) for p in _PIECES], 0, True)))


def save_model(folder, make, config=None, files=None, **flags):
    """`flags` are those of the special tokens."""
    checkpoint = small_dense(layers=1, vocabulary=512)
    checkpoint.config |= {"eos_token_id": None, "max_position_embeddings": 512}
    checkpoint.tokenizer = make()
    checkpoint.tokenizer.add_special_tokens(
        [AddedToken(token, **{"normalized": False} | flags) for token in SPECIAL]
    )
    checkpoint.save(folder)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"} | (config or {})
    for name, value in ({"tokenizer_config.json": config} | (files or {})).items():
        (folder / name).write_text(json.dumps(value))
    return samebits.LLM(folder, device="cpu")
