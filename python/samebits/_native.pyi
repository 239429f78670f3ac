"""The classes mirror include/samebits/model.hpp and engine.hpp, which document them."""

import enum
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

VERSION: str
NUMERICS_VERSION: int
OP_NAMES: list[str]
PUBLIC_OP_NAMES: list[str]
ABI_VERSION: int

class ModelInfo:
    architecture: str
    device: str
    profile: str
    dtype: str
    fp8: bool
    exl3: bool
    mxfp4: bool
    vocabulary: int
    context_limit: int
    layers: int
    sparse_layers: int
    experts_per_token: int
    indexed_layers: int
    blocks_per_token: int
    recurrent: bool
    layers_in_files: bool
    config: str

class CacheFormat(enum.Enum):
    sixteen_bit = 0
    fp8 = 1
    nvfp4 = 2

class PlantedFault(enum.Enum):
    none = 0
    batch_rounding = 1
    route_order = 2

class Model:
    @property
    def info(self) -> ModelInfo: ...
    def weights_sha256(self) -> str: ...
    @property
    def weights_version(self) -> int: ...
    def update_tensors(self, parts: Iterator[dict[str, object]]) -> None:
        """Each tensor is a DLPack capsule, or has `__dlpack__`."""

    def update_from_folder(self, folder: Path) -> None: ...

class StoredTensor:
    dtype: str
    shape: list[int]
    def read_into(self, content: object, /) -> None:
        """Into a contiguous array of as many bytes, on the CPU."""

class StoredMatrix:
    """It must not outlive its reader."""

    format: str
    block: int
    inputs: int
    outputs: int
    codebook: str
    parts: dict[str, StoredTensor]
    def shard(self, first: int, count: int, /) -> StoredMatrix: ...

class Checkpoint:
    def __init__(self, folder: Path, /) -> None: ...
    def __contains__(self, name: str, /) -> bool: ...
    def peek(self, name: str, /) -> StoredTensor: ...
    def take(self, name: str, shape: Sequence[int], is_float: bool, /) -> StoredTensor: ...
    def skip(self, name: str, /) -> None: ...
    def untaken(self, prefix: str, /) -> list[str]: ...
    def files(self) -> list[Path]: ...
    def finish(self) -> None: ...

class MatrixReader:
    dtype: str
    def __init__(self, checkpoint: Checkpoint, options: str, embeddings: str, quantizes: bool, /) -> None: ...
    def vector_dtype(self, tensor: StoredTensor, /) -> str: ...
    def holds(self, module: str, /) -> bool: ...
    def same_values(self, one: StoredTensor, other: StoredTensor, /) -> bool: ...
    def matrix(self, module: str, outputs: int, inputs: int, has_bias: bool, /) -> StoredMatrix: ...
    def experts(
        self, module: str, experts: int, hidden: int, intermediate: int, first: int, count: int, /
    ) -> list[list[StoredMatrix]]:
        """Gate, up and down of each piece of `count` experts."""

def check_scheme(options: str, /) -> None: ...
def shard_names(index: Path) -> list[str]: ...

class Ranks:
    """One process's place among those that divide a model. It takes the sockets."""

    def __init__(
        self,
        rank: int,
        size: int,
        sockets: Sequence[tuple[int, int]],
        gpu: int,
        on_one_machine: bool,
        version: str,
        nccl_library: str,
    ) -> None: ...
    @property
    def has_failed(self) -> bool: ...

def share_edges(items: int, ranks: int) -> list[int]:
    """Where each rank's share starts, and then the total."""

def join_columns(transport: object, matrix: object, widths: Sequence[int]) -> None:
    """Fills in the other ranks' columns. `transport` is a samebits.distributed.Ranks."""

def deal_experts(
    transport: object,
    experts: int,
    ids: object,
    weights: object,
    out: object,
    shared: object,
    shared_gate: object,
    own_ids: object,
    routes: object,
    compute_routes: Callable[[], None],
) -> None:
    """Writes `own_ids`, has the rank's rows of `routes` computed, and adds all ranks' routes into `out`."""

def follow(ranks: Ranks) -> None:
    """Does as rank 0 says, until the ranks end."""

def load(
    folder: Path,
    gpu: int,
    fp8: bool,
    copy_weights: bool | None,
    on_progress: Callable[[int, int], object] | None,
    fault: PlantedFault = ...,
    cache: CacheFormat = ...,
    draft_head: bool = False,
    ranks: Ranks | None = None,
) -> Model:
    """A negative `gpu` means the CPU."""

class Sampling:
    def __init__(
        self,
        *,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int = 0,
        min_p: float = 0,
        repetition_penalty: float = 1,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[int, float] = ...,
    ) -> None: ...

class TokenMasks:
    def put(self, mask: bytes) -> None:
        """From any thread. The words are little-endian."""

class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        *,
        forced: Sequence[int] = (),
        max_tokens: int = 64,
        stop_tokens: Sequence[int] = (),
        sampling: Sampling = ...,
        hash_logits: bool = True,
        record_experts: bool = False,
        record_blocks: bool = False,
        on_logits: Callable[[bytes], object] | None = None,
        top_logprobs: int = 0,
        score_prompt: bool = False,
        masks: TokenMasks | None = None,
        cache_salt: str = "",
    ) -> None: ...

class Finish(enum.Enum):
    stop_token = 0
    max_tokens = 1
    context_limit = 2
    invalid_logits = 3
    cancelled = 4
    stop_string = 5

class Completion:
    """Each reading of a list makes a new copy."""

    tokens: list[int]
    finish: Finish
    logprobs: list[float]
    sampled_logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]]
    prompt_logprobs: list[float]
    prompt_top_logprobs: list[list[tuple[int, float]]]
    choices: list[int]
    logits_sha256: str
    running_hashes: list[str]
    experts: list[int]
    blocks: list[int]
    layer_hashes: list[int]
    reused_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    prompt_seconds: float
    decode_seconds: float
    def cut(self, tokens: int) -> Completion: ...

class Progress:
    id: int
    tokens: list[int]
    completion: Completion | None
    logprobs: list[float]
    sampled_logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]]
    prompt_logprobs: list[float]
    prompt_top_logprobs: list[list[tuple[int, float]]]

class EngineOptions:
    def __init__(
        self,
        *,
        max_streams: int = 0,
        chunk: int = 0,
        cache_tokens: int = 0,
        page_size: int = 64,
        reuse_prefixes: bool = True,
        max_stall: float = 0.1,
        graphs: bool | None = None,
        draft_tokens: int = 0,
        draft_model: Model | None = None,
        shuffle_pages: int | None = None,
        trace_layers: bool = False,
        numerics: int = ...,
        draft_head: bool = False,
        adapt_drafts: bool = False,
        divide_cache: bool | None = None,
    ) -> None: ...

class EngineStats:
    steps: int
    early_steps: int
    most_streams: int
    graph_captures: int
    graph_replays: int
    preemptions: int
    running: int
    waiting: int
    cache_tokens: int
    used_tokens: int
    saved_states: int
    max_length: int
    cache_bytes: int
    working_bytes: int
    variants: dict[str, list[str]]

class Engine:
    """For one thread at a time. Its steps release the GIL, and let Ctrl-C through."""

    def __init__(self, model: Model, options: EngineOptions = ...) -> None: ...
    def check(self, request: Request) -> None: ...
    def submit(self, request: Request) -> int: ...
    def cancel(self, id: int) -> Completion | None: ...
    def idle(self) -> bool: ...
    def step(self) -> list[Progress]: ...
    def step_into(self, mailboxes: dict[int, deque[Progress]]) -> None:
        """Appends each Progress to the mailbox of its id, if any. Ctrl-C cannot lose one on the way."""

    def complete(self, requests: Sequence[Request]) -> list[Completion]: ...
    def stats(self) -> EngineStats: ...

class Divergence:
    mean: float
    median: float
    p90: float
    p99: float
    p999: float
    max: float
    max_position: int
    top1_agreement: float
    reference_perplexity: float
    perplexity: float

class DivergenceMeter:
    def add(self, reference: bytes, logits: bytes, next_tokens: Sequence[int], /) -> None:
        """Rows of f32, one for each token. The wider ones are cut to the narrower."""

    def result(self) -> Divergence: ...

class SavedLogits:
    rows: int
    vocabulary: int
    input_ids: list[int] | None
    def __init__(self, path: Path, /) -> None: ...
    def read(self, first: int, count: int, /) -> bytes:
        """Rows as f32."""

class BoundOp:
    def __init__(self, name: str, names: Sequence[str], written: Sequence[int], /) -> None: ...
    def call(self, values: tuple[object, ...], dispatched: bool, /) -> bool:
        """False if the call needs PyTorch's dispatcher, and then nothing ran."""

def op_parameters(name: str, /) -> list[tuple[str, str]]:
    """The path and the schema's type of each value that fills a public op's struct."""

def quick_empty(x: Tensor, shape: int | list[int] | None, dtype: torch.dtype | None, /) -> Tensor | None:
    """A packed tensor on the device of `x`, or None if it needs PyTorch's dispatcher.

    What is None is taken from `x`, and so are the other axes if `shape` is only the width of the last one.
    """

def last_call() -> tuple[str, str, str, int] | None: ...
def make_rope_table(*config: float | None) -> Tensor: ...
def gather_exl3_experts(
    layers: list[tuple[object, ...]], pieces: int, /
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, int]:
    """Takes gate, up and down of each expert. Gives the tensors of Exl3ExpertViews, and its max_half_bits."""

def exl3_input_exponent(suh: Tensor, /) -> int: ...
def exl3_unpack_signs(packed: Tensor, /) -> Tensor: ...
def attention_segments(width: int, head_size: int, /) -> int: ...
def attention_segment_start(segment: int, head_size: int, /) -> int: ...
def check_config(folder: Path, /) -> None: ...
def why_gpu_unusable(gpu: int, /) -> str: ...
def gpu_name(gpu: int, /) -> str: ...
def gpu_count() -> int: ...
def gpu_capability(gpu: int, /) -> int: ...
def gpu_sm_count(gpu: int, /) -> int: ...
def arithmetic_profile(gpu: int, /) -> str:
    """A negative `gpu` means the CPU."""

def force_portable_kernels(forced: bool, /) -> None: ...
def compiled_architectures() -> list[str]: ...
def twin_instruction_set() -> str: ...
def read_tensor(path: Path, name: str, /) -> tuple[str, list[int], bytes]:
    """The dtype, shape and content of one tensor in a safetensors file."""
