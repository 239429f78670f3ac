import enum
from collections.abc import Callable, Sequence
from pathlib import Path

VERSION: str
NUMERICS_VERSION: int
DEFAULT_CHUNK: int

class ModelInfo:
    architecture: str
    device: str
    dtype: str
    fp8: bool
    exl3: bool
    vocabulary: int
    context_limit: int

class RunReport:
    logits_sha256: str
    variants: dict[str, list[str]]

class Finish(enum.Enum):
    stop_token = 0
    max_tokens = 1
    context_limit = 2

class Generation:
    tokens: list[int]
    finish: Finish
    prompt_seconds: float
    decode_seconds: float
    report: RunReport

class Model:
    @property
    def info(self) -> ModelInfo: ...
    def logits(
        self, tokens: Sequence[int], chunk: int, on_rows: Callable[[bytes], object] | None
    ) -> RunReport: ...
    def generate(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        stop_tokens: Sequence[int],
        on_token: Callable[[int], object],
    ) -> Generation: ...

def load(
    folder: Path, gpu: int, fp8: bool, copy_weights: bool, on_progress: Callable[[int, int], object] | None
) -> Model:
    """A negative `gpu` means the CPU."""

def check_config(folder: Path, /) -> None: ...
def why_gpu_unusable(gpu: int, /) -> str: ...
def gpu_name(gpu: int, /) -> str: ...
def read_tensor(path: Path, name: str, /) -> tuple[str, list[int], bytes]:
    """The dtype, shape and content of one tensor in a safetensors file."""
