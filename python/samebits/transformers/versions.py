"""The releases of transformers that are tested, and what differs among them."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from packaging.specifiers import SpecifierSet
from transformers.models.llama.modeling_llama import LlamaAttention

# As in pyproject.toml, whose bounds pip enforces only where the extra is asked for.
TESTED = ">=5.17.0,<=5.27.1"

if not SpecifierSet(TESTED).contains(transformers.__version__, prereleases=True):
    raise ImportError(
        f"samebits needs transformers{TESTED}, not {transformers.__version__}: "
        "pip install 'samebits[transformers]'"
    )

# The keyword was renamed in 5.24, which still takes the old one.
CACHE = "cache" if "cache" in inspect.signature(LlamaAttention.forward).parameters else "past_key_values"


def cache_in(keywords: Mapping[str, Any]) -> Any:
    cache = keywords.get(CACHE)
    return keywords.get("past_key_values") if cache is None else cache
