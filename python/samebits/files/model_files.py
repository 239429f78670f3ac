"""The small files of a model, as they were when it was loaded."""

from pathlib import Path
from typing import Any

from samebits.errors import InvalidArgument
from samebits.files.json_files import parse_settings
from samebits.files.reading import read_model_file

BESIDE_TOKENIZER = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
)


class ModelFiles:
    """Reads them all at once. A damaged one is refused only when it is needed, which may be never."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._contents: dict[str, bytes | None] = {}
        self._refusals: dict[str, str] = {}
        for name in ("config.json", "generation_config.json", "tokenizer.json", *BESIDE_TOKENIZER):
            try:
                self._contents[name] = read_model_file(self.folder / name)
            except InvalidArgument as refusal:
                self._refusals[name] = str(refusal)

    def has(self, name: str) -> bool:
        """Whether there was such a file, damaged or not."""
        return name in self._refusals or self._contents[name] is not None

    def text(self, name: str) -> str | None:
        """UTF-8, with or without a byte-order mark. None if there was no such file."""
        content = self._content(name)
        try:
            return None if content is None else content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"{self.folder / name} is not UTF-8 text") from error

    def settings(self, name: str) -> dict[str, Any]:
        return parse_settings(self._content(name), self.folder / name)

    def _content(self, name: str) -> bytes | None:
        if name in self._refusals:
            raise InvalidArgument(self._refusals[name])
        return self._contents[name]
