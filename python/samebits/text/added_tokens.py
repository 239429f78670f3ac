"""The tokens that the files beside tokenizer.json name or add, read as transformers reads them."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import pydantic
from tokenizers import AddedToken

from samebits.errors import InvalidArgument
from samebits.files.model_files import ModelFiles
from samebits.one_line import one_line

_CONFIG, _MAP, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
# Tokens that are new get their ids in this order.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# What transformers' classes assume where the files say nothing.
_QWEN = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")
_DEFAULTS = {
    "GPT2Tokenizer": dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
}


class _Token(pydantic.BaseModel):
    content: str
    single_word: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None
    normalized: bool | None = None
    special: bool | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        return {"content": value} if isinstance(value, str) else value

    def added(self) -> AddedToken:
        return AddedToken(**self.model_dump(exclude_none=True))


class _Lists(pydantic.BaseModel):
    added_tokens_decoder: dict[int, _Token] | None = None
    additional_special_tokens: list[_Token] | None = None
    # A mapping gives its tokens roles instead.
    extra_special_tokens: Annotated[
        list[_Token] | None,
        pydantic.BeforeValidator(lambda value: None if isinstance(value, dict) else value),
    ] = None


_Model = TypeVar("_Model", bound=pydantic.BaseModel)


def _validated(model: type[_Model], value: object, source: object) -> _Model:
    try:
        return model.model_validate(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
        raise InvalidArgument(f"{source}: {one_line(cause)}") from error


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


class AddedTokens:
    def __init__(self, files: ModelFiles, config: dict[str, Any]) -> None:
        self._files, self._config = files, config
        # This list replaced the two older files, which may have been left behind.
        self._reads_older_files = "added_tokens_decoder" not in config
        self._map = files.settings(_MAP) if self._reads_older_files else {}

        roles: dict[str, object] = dict.fromkeys(_ROLES)
        roles |= _DEFAULTS.get(str(config.get("tokenizer_class")).removesuffix("Fast"), {})
        for settings in (config, self._map):
            roles |= {key: value for key, value in settings.items() if key.endswith("_token")}
            if isinstance(extra := settings.get("extra_special_tokens"), dict):
                roles |= extra
        self._roles = {role: token for role, token in roles.items() if isinstance(_content(token), str)}
        self.by_role = {role: str(_content(token)) for role, token in self._roles.items()}
        """Such as `eos_token`. These are a chat template's variables."""

    def beyond(self, present: Mapping[int, AddedToken]) -> list[AddedToken]:
        """What to add to a tokenizer that has these, in order. Adding a token again changes its flags."""
        folder = self._files.folder
        config = _validated(_Lists, self._config, folder / _CONFIG)
        older = _validated(_Lists, self._map, folder / _MAP)
        listed = config.extra_special_tokens or config.additional_special_tokens or []
        listed = listed + (older.extra_special_tokens or []) or older.additional_special_tokens or []
        special = [_validated(_Token, token, f"{folder}: {role}") for role, token in self._roles.items()]
        special += listed

        before = {token.content: _Token(**token.__getstate__()) for token in present.values()}
        tokens = before | {
            token.content: token for _, token in sorted((config.added_tokens_decoder or {}).items())
        }
        if self._reads_older_files:
            ids = _validated(
                pydantic.RootModel[dict[str, int]], self._files.settings(_ADDED), folder / _ADDED
            )
            for content in sorted(ids.root, key=ids.root.__getitem__):
                if ids.root[content] not in present:
                    tokens.setdefault(content, _Token(content=content))
        for token in special:
            tokens[token.content] = tokens.get(token.content, token).model_copy(update={"special": True})
        return [token.added() for content, token in tokens.items() if token != before.get(content)]
