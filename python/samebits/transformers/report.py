import re
from collections import Counter
from dataclasses import dataclass


def _lines(modules: dict[str, str]) -> list[str]:
    counts = Counter((re.sub(r"\.\d+(?=\.|$)", ".*", name), note) for name, note in modules.items())
    return [f"  {name}{f' ({count})' if count > 1 else ''}: {note}" for (name, note), count in counts.items()]


@dataclass(frozen=True)
class Report:
    """What runs on samebits. Embeddings and dropout do no arithmetic in inference, and are not listed."""

    moved: dict[str, str]
    """What each module now is, by its name."""
    left: dict[str, str]
    """Why each of the others is as it was."""
    exact: bool
    """Whether the whole model has the engine's roundings, so that a sequence's logits ignore its batch."""

    def __str__(self) -> str:
        verdict = (
            "A sequence's logits have the same bits in any batch."
            if self.exact
            else "Part of the model runs in PyTorch, so its logits may depend on the batch."
        )
        left = ["Left as they were:", *_lines(self.left)] if self.left else []
        return "\n".join(["Moved onto samebits:", *_lines(self.moved), *left, verdict])
