"""LLM inference with the same bits in any batch, on a Hopper GPU or a CPU."""

# Loads Python's own libcrypto before the extension can load the system's, which conda's ssl module rejects.
import hashlib  # noqa: F401

from samebits._native import NUMERICS_VERSION, VERSION, ModelInfo, RunReport
from samebits.errors import DeviceError, Error, InvalidArgument
from samebits.llm import LLM, Generation

__version__ = VERSION
__all__ = [
    "LLM",
    "NUMERICS_VERSION",
    "DeviceError",
    "Error",
    "Generation",
    "InvalidArgument",
    "ModelInfo",
    "RunReport",
]
