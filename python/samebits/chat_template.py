"""A checkpoint's chat template, run in Jinja's sandbox."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebits.errors import InvalidArgument


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes for HTML.


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    @classmethod
    def find(
        cls, folder: Path, tokenizer_config: dict[str, Any], special_tokens: dict[str, str]
    ) -> Self | None:
        file = folder / "chat_template.jinja"
        try:
            source = file.read_text("utf-8-sig") if file.is_file() else tokenizer_config.get("chat_template")
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"{file} is not UTF-8 text") from error
        if source is None:
            return None
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(named, {}).get("template")
        if not isinstance(source, str):
            raise InvalidArgument(
                'tokenizer_config.json: chat_template must be text, or list one named "default"'
            )
        return cls(source, special_tokens)

    @cached_property
    def _compiled(self) -> Template:
        # Templates get no clock (strftime_now), which would change a prompt's tokens from day to day.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        return environment.from_string(self._source)

    def render(self, message: str) -> str:
        """One turn of the user's, then the opening of the answer."""
        try:
            return self._compiled.render(
                self._special_tokens,
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_raise_exception,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidArgument(f"the chat template failed (a raw prompt skips it): {error}") from error
