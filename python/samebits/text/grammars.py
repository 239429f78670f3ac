"""Compiles JSON schemas and grammars with llguidance, which says what tokens may come next."""

import copy
import functools
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import tokenizers

from samebits.errors import Error, InvalidArgument
from samebits.one_line import one_line

if TYPE_CHECKING:
    import llguidance

_KEPT = 16
# llguidance recurses along references, by some kilobytes each, and an overflow would end the process. This
# is enough for the longest grammar that Settings takes. Only the part that is used takes memory.
_STACK_BYTES = 256 << 20
_STACK_LOCK = threading.Lock()
_END = "<|end of the grammar|>"


@functools.cache
def llguidance_version() -> str | None:
    """None if it is not installed."""
    import importlib.metadata  # It is slow to import.

    try:
        return importlib.metadata.version("llguidance")
    except importlib.metadata.PackageNotFoundError:
        return None


class Matcher:
    """A place in a grammar. Its methods raise InvalidArgument once it has failed."""

    def __init__(self, matcher: "llguidance.LLMatcher", vocabulary: int, end: int) -> None:
        self._matcher, self._vocabulary, self._end = matcher, vocabulary, end
        self._compute()

    def copy(self) -> "Matcher":
        """It shares no state, so whether it reaches a limit does not depend on other requests."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._compute()

    def mask(self, stop_tokens: Iterable[int]) -> bytes:
        """A bit for each token. Stop tokens are allowed exactly where the text is complete."""
        mask = bytearray(self._allowed)
        for token in stop_tokens:
            bit = 1 << token % 8
            mask[token // 8] = mask[token // 8] & ~bit | bit * self._is_complete
        if mask == bytes(len(mask)):
            raise InvalidArgument("it needs a token that is a stop token, or that the model lacks")
        return bytes(mask)

    def _compute(self) -> None:
        mask = bytearray(self._matcher.compute_bitmask())
        if self._matcher.is_error():
            raise InvalidArgument(one_line(self._matcher.get_error()))
        mask[self._end // 8] &= ~(1 << self._end % 8)
        words, bits = divmod(self._vocabulary, 32)
        last = int.from_bytes(mask[4 * words : 4 * words + 4], "little") % (1 << bits)
        self._allowed = mask[: 4 * words] + last.to_bytes(4, "little")
        self._is_complete = self._matcher.is_accepting()


class Grammars:
    def __init__(self, tokenizer_json: str, vocabulary: int) -> None:
        """The model has logits for the ids below `vocabulary`."""
        try:
            import llguidance
        except ImportError as error:
            raise Error("json_schema and grammar need llguidance: pip install 'samebits[json]'") from error
        self._vocabulary = vocabulary
        # Its end token is a new one that no mask allows, since each request has stop tokens of its own.
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        tokenizer.add_special_tokens([_END])
        self._end = tokenizer.get_vocab()[_END]
        size = max(vocabulary, max(tokenizer.get_vocab().values()) + 1)
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=self._end)
        except ValueError as error:
            raise InvalidArgument(f"llguidance cannot use this tokenizer: {one_line(error)}") from error
        self.start = functools.lru_cache(_KEPT)(self._start)

    def _start(self, json_schema: str | None, grammar: str | None) -> Matcher:
        """Callers share it, so they go on from a copy."""
        with ThreadPoolExecutor(1) as pool:
            with _STACK_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = pool.submit(self._compile, json_schema, grammar)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, json_schema: str | None, grammar: str | None) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        try:
            if json_schema is None:
                source = LLMatcher.grammar_from_lark(grammar or "")
            else:
                source = LLMatcher.grammar_from_json_schema(
                    json_schema,
                    # Given the choice, a model may write spaces for ever.
                    defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
                    overrides={"lenient": False, "coerce_one_of": False},
                )
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
            if warnings := matcher.get_grammar_warnings():
                raise ValueError(warnings[0])
            return Matcher(matcher, self._vocabulary, self._end)
        except ValueError as error:
            name = "grammar" if json_schema is None else "json_schema"
            raise InvalidArgument(f"{name} cannot be enforced: {one_line(error)}") from error
