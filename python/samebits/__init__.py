"""LLM inference with the same bits in any batch, on a Hopper GPU or a CPU."""

# Loads Python's own libcrypto before the extension can load the system's, which conda's ssl module rejects.
import hashlib  # noqa: F401

from samebits._native import NUMERICS_VERSION, VERSION, EngineStats, ModelInfo
from samebits.divergence import Divergence, kld
from samebits.errors import DeviceError, Error, InvalidArgument
from samebits.llm import LLM
from samebits.receipt import Receipt
from samebits.replaying import Difference, Replay, replay
from samebits.request import Request, Settings
from samebits.results import Generation, Interrupted, InvalidLogits, RunReport, Score
from samebits.verification import Verification, verify

__version__ = VERSION
__all__ = [
    "LLM",
    "NUMERICS_VERSION",
    "DeviceError",
    "Difference",
    "Divergence",
    "EngineStats",
    "Error",
    "Generation",
    "Interrupted",
    "InvalidArgument",
    "InvalidLogits",
    "ModelInfo",
    "Receipt",
    "Replay",
    "Request",
    "RunReport",
    "Score",
    "Settings",
    "Verification",
    "kld",
    "replay",
    "verify",
]
