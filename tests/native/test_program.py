"""What a program does with views and cats, and what it refuses."""

import ctypes
import json
import struct
import subprocess
import zlib
from pathlib import Path

import pytest
import torch

import qops
from qops import FLOAT, QParams, QTensor, Resize
from qops.native import blob, library
from qops.native.blob import as_tensor
from qops.ops.cat import CAT
from qops.ops.gemm import GEMM
from qops.ops.pointwise import POINTWISE
from qops.ops.pool import ADAPTIVE_AVG_POOL2D
from qops.ops.program import PROGRAM
from qops.ops.upsample import UPSAMPLE
from qops.spec.values import NO_EPILOGUE, Epilogue
from tests.programs import Sketch, layers_run, run_blob

pytestmark = [pytest.mark.native, pytest.mark.oldest, pytest.mark.sanitized]

Q = QParams(0.05, 3)
SOURCES = Path(library.__file__).with_name("csrc")


def codes(*shape):
    return QTensor(torch.randint(-128, 128, shape, dtype=torch.int8), Q)


def activate(sketch, x, name="hardswish", out=Q):
    return sketch.layer(POINTWISE, x, None, Epilogue(name), out=out)


def check(sketch, *results, layers):
    run = sketch.finish(*(each.data for each in results))
    assert layers_run(run) == layers
    assert all(torch.equal(a, b.data) for a, b in zip(run(), results, strict=True))


def test_chunks_and_nested_cats_cost_nothing():
    sketch = Sketch()
    whole = activate(sketch, codes(2, 8, 5, 6))
    chunks = [sketch.narrow(whole, 1, start, 4) for start in (0, 4)]
    inner = sketch.layer(CAT, [*chunks, activate(sketch, chunks[1])], [None] * 3, 1, out=Q)
    outer = sketch.layer(CAT, [activate(sketch, inner), inner], [None] * 2, 3, out=Q)
    check(sketch, outer, layers=["pointwise"] * 3)


@pytest.mark.parametrize("reason", ["scale", "range", "input", "twice", "output", "swapped"])
def test_a_part_that_cannot_be_written_in_place_is_copied(reason):
    sketch = Sketch()
    first, second = (activate(sketch, codes(2, 8, 5)) for _ in range(2))
    halves = [sketch.narrow(first, 1, start, 4) for start in (4, 0)]
    parts = {"input": [codes(2, 8, 5)], "twice": [second], "swapped": halves}.get(reason, [first])
    out = {"scale": QParams(0.06, 3), "range": QParams(0.05, 3, qmax=20)}.get(reason, Q)
    joined = sketch.layer(CAT, [*parts, second], [None] * (len(parts) + 1), 1, out=out)
    check(sketch, joined, *[first] * (reason == "output"), layers=["pointwise"] * 2 + ["cat"])


def test_a_view_is_copied_only_where_strides_cannot_give_it():
    sketch, weight = Sketch(), codes(5, 24)
    x = activate(sketch, codes(2, 3, 4, 6))
    rows = sketch.link("view", x, x.data.view(6, 24), [-1, 24])
    turned = sketch.link("permute", x, x.data.transpose(2, 3), [0, 1, 3, 2])
    copied = sketch.link("view", turned, turned.data.reshape(2, 3, 24), [-2, -3, 24])
    products = [sketch.layer(GEMM, t, weight, None, NO_EPILOGUE, out=FLOAT) for t in (rows, copied)]
    check(sketch, *products, layers=["pointwise", "view", "gemm", "gemm"])


@pytest.mark.parametrize("side", [2**19, 2**40, 2**62])
def test_absurd_memory_is_refused(side):
    with pytest.raises(RuntimeError, match=r"memory|overflow"):
        qops.upsample(codes(1, 16, 2, 2), Resize("nearest", (side, side)), out=Q)
    # Between two layers, where no allocator of PyTorch's would notice.
    writer, x = blob.Writer(), codes(1, 16, 2, 2)
    value = writer.add("input", torch.int8)
    resize = Resize("nearest", (side, side))
    for op, *values in [(UPSAMPLE, resize, NO_EPILOGUE), (ADAPTIVE_AVG_POOL2D, (2, 2))]:
        value = writer.add(op.name, *op.pack([QTensor(value, Q), *values, Q, None]))
    writer.add("output", value, results=0)
    with pytest.raises(RuntimeError, match="memory"):
        run_blob(writer.finish(), [x.data], [x.data])


def written(*nodes):
    writer = blob.Writer()
    for node in [("input", torch.int8), *nodes]:
        writer.add(*node, results=node[0] != "output")
    return writer.finish()


X, Y = blob.Value(0), blob.Value(1)
COPY = written(("output", X))


def signed(data):
    data = data[:12] + struct.pack("<I", len(data)) + data[16:]
    return data[:8] + struct.pack("<I", zlib.crc32(data[12:])) + data[12:]


def pointwise(**changes):
    names = [each.name for each in POINTWISE.overload._schema.arguments]
    arguments = POINTWISE.pack([QTensor(X, Q), None, NO_EPILOGUE, Q, None])
    return written(("pointwise", *(dict(zip(names, arguments, strict=True)) | changes).values()))


REFUSALS = {
    "is not ours": b"XNNP" + COPY[4:],
    "has a newer version": COPY[:4] + struct.pack("<I", 3) + COPY[8:],
    "is truncated": COPY[:-1],
    "blob is truncated": signed(COPY[:40]),
    "is corrupted": COPY[:30] + b"x" + COPY[31:],
    "the op softmax is unknown; update": written(("softmax", X)),
    "output has an unknown argument; update": written(("output", X, None, None, 1)),
    "dims is missing": written(("permute", X)),
    "x has the wrong type": written(("output", Y)),
    "dims is no permutation": written(("permute", X, [0, 0])),
    "a constant lies outside": written(("constant", torch.int8, [5], [0], 0)),
    "a slice reaches outside": written(("slice", X, 0, 2, 2, 1)),
    "shape does not fit x": written(("view", X, [2, -1])),
    "x has a bad scale": pointwise(x_scale=float("nan")),
    "activation is unknown": pointwise(activation="swish"),
    "layouts does not fit": written(("view", X, [1, 3]), ("output", Y)),
    "wrong number of inputs": written(("number",), ("output", X)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_blob_is_refused_with_the_reason(message):
    x = codes(3).data
    assert torch.equal(run_blob(COPY, [x], [x])[0], x)
    with pytest.raises(ValueError, match=message):
        run_blob(REFUSALS[message], [x], [x])


def test_a_blob_that_is_overwritten_is_read_again():
    x, layouts = codes(4).data, [0, 1, 2, 1]
    first, second = (as_tensor(written(("slice", X, 0, i, 2, 1), ("output", Y))) for i in (0, 2))
    assert torch.equal(PROGRAM(first, [x], [], layouts)[0], x[:2])
    assert torch.equal(PROGRAM(first.copy_(second), [x], [], layouts)[0], x[2:])


def schema_of(text):
    return getattr(torch.ops.qops, text.removeprefix("qops::").partition("(")[0]).default._schema


def described(arguments):
    return [(each.name, str(each.real_type), each.default_value) for each in arguments]


def test_released_schemas_only_gain_trailing_defaults():
    for text in json.loads(Path(__file__).with_name("released_schemas.json").read_text()):
        released, today = torch._C.parse_schema(text), schema_of(text)
        count = len(released.arguments)
        assert described(today.arguments[:count]) == described(released.arguments)
        assert described(today.returns) == described(released.returns)
        assert all(each.has_default_value() for each in today.arguments[count:]), text


def test_the_library_has_python_s_schemas():
    read = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_size_t)(("qops_torch_schema", library.load()))
    texts = [text.decode() for text in filter(None, map(read, range(100)))]
    assert [f"qops::{text}" for text in texts] == [str(schema_of(text)) for text in texts]
    on_the_cpu = {
        "program",
        "_call",
        *filter(lambda name: hasattr(torch.ops.qops, name), qops.__all__),
    }
    assert {text.partition("(")[0] for text in texts} == on_the_cpu - {"float_gemm"}


def test_pytorch_declares_its_stable_interface_as_we_do():
    headers = "torch/csrc/stable/c/shim.h", SOURCES / "torch" / "stable_abi.h"
    include = Path(torch.__file__).with_name("include")
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{include}", "-xc++", "-"]
    source = "".join(f'#include "{header}"\n' for header in headers)
    subprocess.run(command, input=source, text=True, check=True)
