"""Every op on PyTorch's tensors, also at `samebits.NAME`. Importing this registers `torch.ops.samebits`.

An op runs where its tensors live, on the current stream. A backward pass through it raises. `out=` takes
memory to write to, and `variant=` forces a kernel, which changes no bit. docs/pytorch.md says more.
"""

# ruff: noqa: F403
from typing import TYPE_CHECKING

from samebits._op_names import op_names
from samebits.ops import _requirement  # noqa: F401
from samebits.ops._op import *
from samebits.ops.activation import *
from samebits.ops.attention import *
from samebits.ops.deltanet import *
from samebits.ops.exl3 import *
from samebits.ops.experts import *
from samebits.ops.fp8 import *
from samebits.ops.hyper import *
from samebits.ops.indexer import *
from samebits.ops.latent import *
from samebits.ops.layers import *
from samebits.ops.ngram import *
from samebits.ops.norm import *
from samebits.ops.rotary import *
from samebits.ops.selection import *
from samebits.ops.sparse import *
from samebits.ops.weights import *

if not TYPE_CHECKING:  # A type checker follows the imports above.
    __all__ = op_names()
