"""Finds that a text cannot fit the context, in pieces. Tokenizing takes some 100 bytes for each character."""

import re
from collections.abc import Callable, Collection

import tokenizers

from samebits.errors import InvalidArgument

_PIECE = 1 << 15
_ALWAYS_TOKENIZED = 4 * _PIECE
_EDGE = 1024  # Tokens this near to a cut may be the cut's doing, and are not counted.
_MARGIN = 2  # A cut can also shift all the tokens of a repetitive text, though hardly their number.
_LONG_SPACE = re.compile(rf"(?<!\s)\s{{{_EDGE},}}")


def _without_swallowed_space(text: str, added: Collection[tokenizers.AddedToken]) -> str:
    """A token with lstrip or rstrip takes in any amount of space, even from another piece."""
    before = tuple(token.content for token in added if token.rstrip)
    after = tuple(token.content for token in added if token.lstrip)

    def kept(space: re.Match[str]) -> str:
        swallowed = text.endswith(before, 0, space.start()) or text.startswith(after, space.end())
        return "" if swallowed else space[0]

    return _LONG_SPACE.sub(kept, text) if before or after else text


def refuse_if_far_past(
    context_limit: int,
    text: str,
    encode: Callable[[str], tokenizers.Encoding],
    added: Collection[tokenizers.AddedToken],
) -> None:
    """A text that passes has at most about twice the tokens that fit, and is left to an exact count."""
    if len(text) <= _ALWAYS_TOKENIZED:
        return
    text, count = _without_swallowed_space(text, added), 0
    for start in range(0, len(text), _PIECE):
        piece = text[start : start + _PIECE]
        count += sum(_EDGE <= first < len(piece) - _EDGE for first, _ in encode(piece).offsets)
        if count > _MARGIN * context_limit:
            raise InvalidArgument(
                f"the prompt has over {_MARGIN * context_limit} tokens, "
                f"but the model's context limit is {context_limit}"
            )
