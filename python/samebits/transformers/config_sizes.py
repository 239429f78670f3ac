"""Limits on a config, since transformers builds whatever it describes before any tensor can contradict it."""

from pathlib import Path
from typing import Any

from samebits.errors import InvalidArgument

# It makes a module or an entry for each of these.
_MOST = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), 1024),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4096),
    "num_labels": 65536,
    **dict.fromkeys(("hidden_size", "head_dim", "max_position_embeddings"), 2**24),
}


def refuse_large_sizes(settings: dict[str, Any], path: Path) -> None:
    sections = [settings]
    while sections:
        for key, value in sections.pop().items():
            if isinstance(value, dict):
                sections.append(value)
            elif key in _MOST and isinstance(value, int | float) and value > _MOST[key]:
                raise InvalidArgument(f"{path}: {key} must be at most {_MOST[key]}, not {value!r:.40}")
