"""LLM inference with the same bits in any batch, on a Hopper GPU or a CPU."""

# Loads Python's own libcrypto before the extension can load the system's, which conda's ssl module rejects.
import hashlib  # noqa: F401
import importlib
from typing import TYPE_CHECKING

from samebits._native import NUMERICS_VERSION, VERSION, EngineStats, ModelInfo
from samebits._op_names import op_names as _op_names
from samebits.audit.divergence import Divergence, kld
from samebits.audit.receipt import Receipt
from samebits.audit.replaying import Difference, Replay, replay
from samebits.audit.verification import Verification, verify
from samebits.engine.llm import LLM
from samebits.engine.request import Request
from samebits.engine.results import Generation, Interrupted, InvalidLogits, RunReport, Score
from samebits.engine.settings import Settings, sample_seed
from samebits.errors import DeviceError, Error, InvalidArgument
from samebits.text.conversation import Conversation

__version__ = VERSION
__all__ = [
    "LLM",
    "NUMERICS_VERSION",
    "Conversation",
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
    "sample_seed",
    "verify",
]

if TYPE_CHECKING:
    from samebits.ops import *  # noqa: F403
else:
    # Asking for any other name must not import PyTorch.
    def __getattr__(name: str) -> object:
        if name != "ops" and name not in _op_names():
            raise AttributeError(f"module 'samebits' has no attribute {name!r}")
        ops = importlib.import_module("samebits.ops")
        globals().update({op: getattr(ops, op) for op in _op_names()})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_op_names()})
