"""Ten times the work must not take a hundred times as long. measure_scaling.py measures whole commands."""

import time

import pytest

import samebits
from samebits import _native
from samebits.text.text_stream import text_of
from support.checkpoints import byte_tokenizer
from support.small_checkpoints import small_dense


def test_a_cancellation_does_not_search_the_queue(saved):
    model = samebits.LLM(saved(small_dense), device="cpu")._model

    def seconds(queued):
        """Of 100 cancellations at the queue's end, and 100 of requests that have ended."""
        engine = _native.Engine(model)
        ids = [engine.submit(_native.Request([1])) for _ in range(queued + 100)][queued:]
        start = time.thread_time()
        reached = [engine.cancel(id_) for id_ in ids + ids]
        taken = time.thread_time() - start
        assert [each is None for each in reached] == [False] * 100 + [True] * 100
        return taken

    # A search would take some hundred times as long.
    assert min(seconds(20_000) for _ in range(3)) < 10 * min(seconds(0) for _ in range(3))


@pytest.mark.parametrize("repeated", [["<end>"], ["ÿ"], ["Ã"], ["ï", "¿", "½"], ["<end>", "ÿ"]], ids="".join)
def test_tokens_that_finish_no_character_are_not_decoded_again_and_again(repeated):
    """They are a special token, an invalid byte, a character's first byte, and the bytes of U+FFFD."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<end>"])

    def decoded_tokens(count):
        lengths = []

        def decode(tokens):
            lengths.append(len(tokens))
            return tokenizer.decode(tokens)

        tokens = [tokenizer.token_to_id(each) for each in [*repeated * count, "©", "a", "Ã"]]
        assert text_of(decode, tokenizer.encode("a").ids, tokens) == tokenizer.decode(tokens)
        return sum(lengths)

    assert decoded_tokens(1000) < 15 * decoded_tokens(100)
