"""The cases of torch_cases.py as calls of their custom ops, so that a test can change any tensor of any op.

Checks return a list of what went wrong, so that one run names every variant and tensor at fault.
"""

import functools
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samebits as sb
from support.torch_cases import case_names, make_case

ROWS = 5
WEIGHT_OPS = {"fp8_quantize_weight", "exl3_decode"}

every_op = pytest.mark.parametrize("name", case_names())
every_op_on_rows = pytest.mark.parametrize("name", [name for name in case_names() if name not in WEIGHT_OPS])

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BY_REQUEST = ("kv_indices", "kv_last_page_len", "ring_ids", "states", "settled_before", "settled_after")
# An index, the tensor that it points into, and how many of that tensor's axes it counts through.
_TARGETS = [
    ("slots", "k_cache", 2),
    ("slots", "cache", 2),
    ("slots", "index_cache", 2),
    ("kv_indices", "index_cache", 1),
    ("ring_ids", "raw_keys", 1),
    ("states", "history", 1),
]


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.element_size()])


def poison(tensor):
    """NaN in each float format, and -1 in each integer."""
    bits(tensor).fill_(-1)
    return tensor


def differing(results, expected):
    return [name for name, wanted in expected.items() if not torch.equal(bits(results[name]), bits(wanted))]


def tiled(tensor, axis, copies):
    shape = [*tensor.shape[:axis], copies, *tensor.shape[axis:]]
    made = bits(tensor).unsqueeze(axis).expand(shape).clone(memory_format=torch.contiguous_format)
    return made.flatten(axis, axis + 1).view(tensor.dtype)


@dataclass(frozen=True)
class OpCall:
    op: torch._ops.OpOverload
    options: dict
    tensors: dict  # The items of a list are "x[0]", "x[1]" and so on.
    written: tuple
    outputs: tuple  # Written, and never read. They start poisoned.
    row_axes: dict

    @property
    def row_inputs(self):
        return [name for name in self.row_axes if name not in self.outputs]

    @property
    def states(self):
        """What outlasts the call, such as a cache."""
        return [name for name in self.written if name not in self.row_axes]

    def rows(self, name, first, count):
        return self.tensors[name].narrow(self.row_axes[name], first, count)

    def with_tensors(self, tensors):
        return replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def without(self, *names):
        tensors = {name: tensor for name, tensor in self.tensors.items() if name not in names}
        written = tuple(name for name in self.written if name not in names)
        return replace(self.with_options(**dict.fromkeys(names)), tensors=tensors, written=written)

    def to(self, device):
        return self.with_tensors({name: each.to(device, copy=True) for name, each in self.tensors.items()})

    def copy(self, *names):
        """With its own memory for what it writes, and for these."""
        return self.with_tensors({name: self.tensors[name].clone() for name in {*self.written, *names}})

    def run(self, variant=None):
        """Returns what it wrote."""
        arguments = []
        for name, value in self.options.items():
            if isinstance(value, list):
                arguments.append([self.tensors.get(f"{name}[{i}]", item) for i, item in enumerate(value)])
            else:
                arguments.append(self.tensors.get(name, value))
        self.op(*arguments, variant)
        return {name: self.tensors[name] for name in self.written}

    def results(self, variant=None):
        """Leaves its own tensors as they are."""
        return self.copy().run(variant)

    def variants(self):
        """Raises the refusal of a call that none can take."""
        try:
            self.run("?")
        except sb.InvalidArgument as refusal:
            _, listed, names = str(refusal).partition("these can: ")
            if not listed:
                raise
        return names.split(", ")

    def copy_axes(self):
        """Along which `repeated` lays its copies."""
        by_request = _BY_REQUEST if "qo_indptr" in self.tensors else ()
        return {name: 0 for name in self.tensors if name in (*self.states, *by_request)} | self.row_axes

    def repeated(self, copies):
        """The same rows again and again, each time as a request with a state of its own."""
        tensors = {name: tiled(self.tensors[name], axis, copies) for name, axis in self.copy_axes().items()}
        counted = torch.arange(copies + 1, dtype=torch.int32, device=self.tensors[self.written[0]].device)
        if "qo_indptr" in self.tensors:
            for name in {"qo_indptr", "kv_indptr"} & self.tensors.keys():
                tensors[name] = counted * self.tensors[name][1]
        for index, target, axes in _TARGETS:
            if target in self.states and index in self.tensors:
                step = self.tensors[target].shape[:axes].numel()
                tensors[index] = (self.tensors[index] + step * counted[:copies, None]).flatten()
        return self.with_tensors(tensors)

    def by_copy(self, name, tensor, copies):
        """A tensor of a repeated call, with the copies on a new first axis."""
        axis = self.copy_axes()[name]
        return bits(tensor).unflatten(axis, (copies, -1)).movedim(axis, 0)


class _Recorder(TorchDispatchMode):
    """Keeps the custom op's arguments, and does not run it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "samebits":
            return op(*args, **(kwargs or {}))
        self.op, self.args = op, args
        return None


def _recorded(case):
    with _Recorder() as seen:
        case.call(*case.arguments)
    options, tensors, written = {}, {}, []
    fields = [each for each in seen.op._schema.arguments if each.name not in ("variant", "numerics")]
    for parameter, value in zip(fields, seen.args, strict=False):
        name = parameter.name
        items = {f"{name}[{i}]": item for i, item in enumerate(value)} if isinstance(value, list) else {}
        own = {key: item for key, item in (items or {name: value}).items() if torch.is_tensor(item)}
        options[name] = value
        tensors |= own
        written += own if parameter.is_write else ()
    given = {argument.data_ptr() for argument in case.arguments if torch.is_tensor(argument)}
    outputs = [name for name in written if tensors[name].data_ptr() not in given]
    for name in outputs:
        poison(tensors[name])
    return OpCall(seen.op, options, tensors, tuple(written), tuple(outputs), {})


def record(make):
    """`make` gives a Case for a count of rows."""
    call, smaller = _recorded(make(ROWS)), _recorded(make(3))
    row_axes = {
        name: axis
        for name, tensor in call.tensors.items()
        for axis in range(tensor.ndim)
        if tensor.shape[axis] != smaller.tensors[name].shape[axis]
    }
    return replace(call, row_axes=row_axes)


@functools.cache
def _on_cpu(name):
    call = record(functools.partial(make_case, name))
    if name == "fp8_masked_gemm":  # Whole groups, however often their rows are repeated.
        call.tensors["counts"] = torch.tensor([2**30, 0, 2**30], dtype=torch.int32)
    return call


def op_call(name, device):
    call = _on_cpu(name).to(device)
    wait(device)
    return call


def wait(device):
    """Kernels may load weights early, so those must be complete before a call."""
    if device != "cpu":
        torch.cuda.synchronize(device)


def wrong_variants(call, expected, what=""):
    return [
        f"{variant}: {name} {what}"
        for variant in call.variants()
        for name in differing(call.results(variant), expected)
    ]


def wrong_copies(call, copies, change=lambda batch: batch):
    """The variants for which some copy in a repeated call differs from the call alone."""
    expected, batch, problems = call.results(), change(call.repeated(copies)), []
    for variant in batch.variants():
        for name in call.written:
            call.by_copy(name, batch.tensors[name], copies).copy_(bits(call.tensors[name]))
        for name, result in batch.run(variant).items():
            wrong = call.by_copy(name, result, copies) != bits(expected[name])
            if wrong.any():
                first = wrong.flatten(1).any(1).nonzero()[0].item()
                problems.append(f"{variant}: {name} from copy {first} of {copies}")
    return problems
