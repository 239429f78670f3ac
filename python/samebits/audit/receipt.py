"""A record of generations that anyone with the weights can check. docs/receipts.md gives the format."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from samebits.engine.llm import LLM
from samebits.engine.results import Generation
from samebits.engine.settings import Settings
from samebits.errors import InvalidArgument
from samebits.files.replacing import replacing
from samebits.text.conversation import Conversation
from samebits.text.grammars import llguidance_version

FORMAT = "samebits-receipt"
FORMAT_VERSION = 2
# Running hashes only locate a difference. The full hash of all rows is what proves equality.
RUNNING_HASH_DIGITS = 16
_SINCE_FORMAT_2 = {"commit", "tokenizer", "tokenizer_commit", "tokenizer_sha256"}
_SINCE_FORMAT_2 |= {"prompt_text", "text", "logprobs", "sampled_logprobs"}
_OPTIONAL = {"stop_string", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"}
_OPTIONAL |= {"conversation", "llguidance_version"}
# These say who saved a config, and change when it is merely saved again.
_BOOKKEEPING = ("_name_or_path", "transformers_version")
_INNER_CONFIGS = ("text_config", "vision_config")


def _without_bookkeeping(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _BOOKKEEPING}


def config_sha256(llm: LLM, format_version: int = FORMAT_VERSION) -> str:
    """Of what the config means. Format 1 hashed how it was spelled."""
    if format_version == 1:
        config = _without_bookkeeping(llm.config)
        inner = (key for key in _INNER_CONFIGS if isinstance(config.get(key), dict))
        config |= {key: _without_bookkeeping(config[key]) for key in inner}
    else:
        config = json.loads(llm.info.config)
    return hashlib.sha256(json.dumps(config, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@dataclass(frozen=True)
class Record:
    """What a receipt says of one generation. In format 1, all from `logprobs` on are None."""

    settings: Settings
    prompt_tokens: list[int]
    tokens: list[int]
    finish: str
    logits_sha256: str
    running_hashes: list[str]
    logprobs: list[float] | None = None
    sampled_logprobs: list[float] | None = None
    prompt_text: str | None = None
    """All that the model was given, with the chat template's part. None without a tokenizer."""
    text: str | None = None
    stop_string: str | None = None
    """A file has this and the following only if they are not None."""
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None
    conversation: Conversation | None = None
    llguidance_version: str | None = None
    """It made the masks of a schema or a grammar."""

    @classmethod
    def of(cls, llm: LLM, generation: Generation) -> Self:
        if generation.logits_sha256 is None:
            raise InvalidArgument("a receipt needs a generation that was made with hash_logits")
        return cls(
            generation.settings,
            generation.prompt_tokens,
            generation.tokens,
            generation.finish,
            generation.logits_sha256,
            [digest[:RUNNING_HASH_DIGITS] for digest in generation.running_hashes],
            generation.logprobs,
            generation.sampled_logprobs,
            llm._prompt_text(generation.prompt_tokens),
            generation.text,
            generation.stop_string,
            generation.top_logprobs,
            generation.prompt_logprobs,
            generation.prompt_top_logprobs,
            generation.conversation,
            llguidance_version() if generation.settings.is_constrained else None,
        )

    def fields(self) -> dict[str, Any]:
        """As JSON has them."""
        fields = {
            key: value for key, value in vars(self).items() if value is not None or key not in _OPTIONAL
        }
        fields["settings"] = self.settings.fields()
        for key in fields.keys() & {"top_logprobs", "prompt_top_logprobs"}:
            fields[key] = [list(map(list, likeliest.items())) for likeliest in fields[key]]
        conversation = fields.pop("conversation", None)
        return fields | (conversation.fields() if conversation else {})


@dataclass(frozen=True)
class Receipt:
    numerics_version: int
    profile: str
    model: str
    """As it was named. Only the hashes say which model it is."""
    weights_sha256: str
    config_sha256: str
    quant: str | None
    generations: list[Record]
    format_version: int = FORMAT_VERSION
    commit: str | None = None
    """On the hub. None if `model` is a folder."""
    tokenizer: str | None = None
    """Where the tokenizer came from, if not from `model`."""
    tokenizer_commit: str | None = None
    tokenizer_sha256: str | None = None
    cache: str | None = None
    """The format of a quantized cache. A file has the key only then."""

    @classmethod
    def of(cls, llm: LLM, generations: Generation | Iterable[Generation]) -> Self:
        """For generations that `llm` made with the weights that it has now."""
        listed = [generations] if isinstance(generations, Generation) else list(generations)
        if not listed:
            raise InvalidArgument("a receipt needs at least one generation")
        receipt = cls.of_records(llm, [Record.of(llm, generation) for generation in listed])
        if any(generation.weights_version != llm.weights_version for generation in listed):
            raise InvalidArgument("the weights have been updated since: make a receipt before update_weights")
        return receipt

    @classmethod
    def of_records(cls, llm: LLM, records: list[Record]) -> Self:
        model, tokenizer = llm.source, llm.tokenizer_source
        is_apart = llm.has_tokenizer and tokenizer != model
        return cls(
            numerics_version=llm.numerics,
            profile=llm.info.profile,
            model=model.findable_name(),
            commit=model.commit,
            weights_sha256=llm.weights_sha256(),
            config_sha256=config_sha256(llm),
            quant=llm.quant,
            cache=llm.cache,
            tokenizer=tokenizer.findable_name() if is_apart else None,
            tokenizer_commit=tokenizer.commit if is_apart else None,
            tokenizer_sha256=llm.tokenizer_sha256,
            generations=records,
        )

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Receipt":
        """From a file that `save` wrote, or the lines of `samebits run --out`."""
        from samebits.audit.receipt_file import read_receipt  # It needs pydantic, which is slow to import.

        return read_receipt(path)

    def fields(self) -> dict[str, Any]:
        """As a file has them. A lone generation's are at the top."""
        records = [self._in_format(record.fields()) for record in self.generations]
        own = {"format": FORMAT, "format_version": self.format_version} | self._in_format(vars(self))
        del own["generations"]
        if self.cache is None:
            del own["cache"]
        return own | (records[0] if len(records) == 1 else {"generations": records})

    def to_json(self) -> str:
        """With a line for each key."""
        fields = self.fields()
        records = fields.pop("generations", None)
        lines = _members(fields, "  ")
        if records is not None:
            objects = ",\n".join("    {\n" + _members(record, "      ") + "\n    }" for record in records)
            lines += f',\n  "generations": [\n{objects}\n  ]'
        return f"{{\n{lines}\n}}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(Path(path)) as file:
            file.write(self.to_json().encode(errors="backslashreplace"))  # JSON's own escape, too.

    def _in_format(self, fields: dict[str, Any]) -> dict[str, Any]:
        absent = _SINCE_FORMAT_2 if self.format_version == 1 else ()
        return {key: value for key, value in fields.items() if key not in absent}


def _members(fields: dict[str, Any], indent: str) -> str:
    return ",\n".join(
        f'{indent}"{key}": {json.dumps(value, ensure_ascii=False)}' for key, value in fields.items()
    )
