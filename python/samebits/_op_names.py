"""What `samebits.ops` exports, found without importing it, since that imports PyTorch."""

import functools
import re
from pathlib import Path


@functools.cache
def op_names() -> list[str]:
    """Those in the `__all__` of each of its modules."""
    sources = (path.read_text(encoding="utf-8") for path in Path(__file__).with_name("ops").glob("*.py"))
    lists = (text for source in sources for text in re.findall(r"^__all__ = \[(.*?)\]", source, re.M | re.S))
    return sorted(name for text in lists for name in re.findall(r'"(\w+)"', text))
