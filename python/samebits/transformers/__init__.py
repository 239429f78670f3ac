"""Runs transformers' models on samebits. The import registers an attention function and an EXL3 loader."""

from samebits.transformers import versions  # noqa: F401  # First, since it refuses an untested release.

# isort: split
from samebits.transformers import attention, quantizer
from samebits.transformers.loading import from_pretrained
from samebits.transformers.patching import patch
from samebits.transformers.report import Report
from samebits.transformers.scoring import logprobs

__all__ = ["Report", "from_pretrained", "logprobs", "patch"]

attention.register()
quantizer.register()
