"""The schemas follow from the C++ structs, so a changed struct must not change a released one."""

import re
from pathlib import Path

import pytest
import torch

import samebits
from samebits.ops._schema import schema


def test_the_schemas_are_those_recorded():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("samebits::")]
    ops = [getattr(torch.ops.samebits, name.removeprefix("samebits::")).default for name in names]
    _, *recorded = Path(__file__).with_name("schemas.txt").read_text().splitlines()
    # PyTorch prints "Tensor!" with a name that it makes up for the memory.
    schemas = {re.sub(r"\([$\w]+![^)]*\)", "!", str(op._schema)) for op in ops}
    # A saved call leaves out this last argument, which has a default.
    assert {each.replace(", int? numerics=None)", ")") for each in schemas} == set(recorded)


@pytest.mark.parametrize(
    ("struct", "options", "cause"),
    [
        ("rope", {"writes": ["out"]}, "rope has no parameter out"),
        ("rope", {"types": {"delta": "Tensor"}}, "rope has no parameter delta"),
        ("rope", {"names": {"out": "result"}}, "rope has no field out"),
        ("rms_norm", {"writes": ["eps"]}, "eps is float, which cannot be written"),
        ("rms_norm", {"types": {"x": "NoneType"}}, "x is Tensor, which cannot be narrowed"),
        ("dense_moe", {}, "two parameters named weight: give up.weight another name"),
    ],
)
def test_a_declaration_that_does_not_fit_its_struct_is_refused(struct, options, cause):
    with pytest.raises(TypeError, match=cause):
        schema(struct, **{"writes": [], "names": {}, "types": {}} | options)


def test_an_unknown_struct_is_refused():
    with pytest.raises(samebits.InvalidArgument, match="there is no public op nothing"):
        schema("nothing", [], {}, {})
