"""The committed programs of each version, whole and damaged."""

import struct
import zlib

import pytest
import torch
from executorch.devtools import Inspector
from executorch.runtime import Runtime

from partition import load_runtime
from qops import QParams
from qops.native import blob
from tests.inductor_patterns.harness import codes
from tests.inductor_patterns.test_regions import Net
from tests.partition.cases import check
from tests.partition.harness import FIXTURES, Pte, load, lower
from tests.programs import LINKS, VERSION_1_OPS, nodes_in

FIXTURE = FIXTURES[1]

INVALID_ARGUMENT, INVALID_PROGRAM, INCOMPATIBLE = "12", "23", "30"
# Offsets in the manual's tables for version 1.
VERSION, LENGTH, OP, FACTOR, X, OUT = 4, 12, 16, 48, 128, 520
SCALE, DTYPE, SIZES, RANK, DIM_ORDER = 0, 12, 24, 48, 49


@pytest.fixture(scope="module")
def pte():
    return Pte(FIXTURE.read_bytes())


@pytest.fixture(scope="module")
def recorded():
    """Inputs, and what eager PyTorch made of them when the program was written."""
    return torch.load(FIXTURE.with_suffix(".pt"), weights_only=True)


def damaged(pte, offset, layout, values, sign=True):
    """The program with one field changed in the blob of a shuffle."""
    good = next(each for each in pte.blobs if struct.unpack_from("<i", each, OP) == (0,))
    bad = bytearray(good)
    struct.pack_into(layout, bad, offset, *values)
    if sign:
        struct.pack_into("<I", bad, 8, zlib.crc32(bad[LENGTH:]))
    assert bad != good
    return pte.data.replace(good, bad)


def test_version_1_still_runs(pte, recorded):
    assert {struct.unpack_from("<I", each, VERSION) for each in pte.blobs} == {(1,)}
    assert set(pte.ops) == set(VERSION_1_OPS)
    for result, expected in zip(pte(*recorded["inputs"]), recorded["results"], strict=True):
        check(result=result, **{**expected, "out": QParams(**expected["out"])})


def test_version_2_still_runs():
    pte = Pte(FIXTURES[2].read_bytes())
    recorded = torch.load(FIXTURES[2].with_suffix(".pt"), weights_only=True)
    assert len(pte.ops) == 9
    assert {node[0] for node in nodes_in(pte.blobs[0])} > set(LINKS)
    for result, expected in zip(pte(*recorded["inputs"]), recorded["results"], strict=True):
        check(result=result, **{**expected, "out": QParams(**expected["out"])})


def test_norms_attention_padding_and_tables_still_run():
    pte = Pte(FIXTURES["2_more"].read_bytes())
    recorded = torch.load(FIXTURES["2_more"].with_suffix(".pt"), weights_only=True)
    assert set(pte.ops) > {"layer_norm", "group_norm", "attention", "pad", "lookup"}
    for result, expected in zip(pte(*recorded["inputs"]), recorded["results"], strict=True):
        check(result=result, **{**expected, "out": QParams(**expected["out"])})


def test_sixteen_bit_codes_still_run():
    pte = Pte(FIXTURES["2_wide"].read_bytes())
    recorded = torch.load(FIXTURES["2_wide"].with_suffix(".pt"), weights_only=True)
    assert set(pte.ops) >= {"conv2d", "gemm", "pool2d", "upsample", "cat"}
    (result,) = pte(recorded["input"])
    torch.testing.assert_close(result, recorded["result"], rtol=0, atol=recorded["step"] * 4)


def test_a_stored_input_check_still_runs():
    pte = Pte(FIXTURES["2_checked"].read_bytes())
    recorded = torch.load(FIXTURES["2_checked"].with_suffix(".pt"), weights_only=True)
    torch.testing.assert_close(pte(recorded["input"])[0], recorded["result"], rtol=0, atol=2e-3)
    with pytest.raises(RuntimeError, match="failed with error 0x12"):
        pte(2 * recorded["input"])


@pytest.mark.long
def test_the_tracer_gets_each_layer_under_its_module(tmp_path):
    net, x = torch.nn.Sequential(Net()), codes(2, 8, 21, 18)
    pte, _ = lower(torch.export.export(net, (x,)))
    load_runtime()
    program = Runtime.get().load_program(pte.data, enable_etdump=True, debug_buffer_size=1 << 20)
    program.load_method("forward").execute([x])
    program.write_etdump_result_to_file(str(tmp_path / "dump"), str(tmp_path / "debug"))
    blocks = Inspector(etdump_path=str(tmp_path / "dump")).event_blocks
    events = [event for block in blocks for event in block.events if event.is_delegated_op]
    assert [event.name for event in events[:3]] == ["0.stem", "0.branch", "0.down"]
    assert all(event.perf_data.avg > 0 for event in events)


@pytest.mark.parametrize(
    ("offset", "layout", "values", "sign", "code", "message"),
    [
        (0, "4s", [b"XNNP"], True, INVALID_PROGRAM, "the blob is not ours"),
        (VERSION, "<I", [blob.VERSION + 1], True, INCOMPATIBLE, "has a newer version"),
        (LENGTH, "<I", [577], True, INVALID_PROGRAM, "the blob is truncated"),
        (X + SCALE, "<d", [0.051], False, INVALID_PROGRAM, "the blob is corrupted"),
        (X + SCALE, "<d", [float("nan")], True, INVALID_PROGRAM, "x has a bad scale"),
        (OP, "<i", [5], True, INVALID_PROGRAM, "the op is unknown"),
        (FACTOR, "<i", [0], True, INVALID_PROGRAM, "is out of range"),
        (X + DIM_ORDER, "4B", [0, 1, 2, 2], True, INVALID_PROGRAM, "is no permutation"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_a_bad_blob_does_not_load(pte, capfd, offset, layout, values, sign, code, message):
    with pytest.raises(RuntimeError, match=f"0x:?{code}$"):
        load(damaged(pte, offset, layout, values, sign))
    assert message in capfd.readouterr().err


# ExecuTorch gives a delegate the tensors that it planned, so here the blob expects other ones.
@pytest.mark.parametrize(
    ("offset", "layout", "values", "message"),
    [
        (X + DTYPE, "<i", [1], "an input has the wrong dtype"),
        (X + SIZES, "<i", [3], "an input has the wrong shape"),
        (X + RANK, "5B", [3, 0, 1, 2, 0], "an input has the wrong number of dimensions"),
        (X + DIM_ORDER, "4B", [0, 2, 3, 1], "an input has the wrong dim order"),
        (OUT + SIZES, "<i", [3], "the result has the wrong shape"),
        (OUT + DIM_ORDER, "4B", [3, 2, 1, 0], "out has the wrong dim order"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_a_wrong_tensor_is_refused(pte, recorded, capfd, offset, layout, values, message):
    method = load(damaged(pte, offset, layout, values))
    with pytest.raises(RuntimeError, match=f"0x{INVALID_ARGUMENT}$"):
        method.execute(recorded["inputs"])
    assert f"qops: {message}" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 8, 4, 6), "an input has the wrong shape"),
        ((2, 8, 3, 6), "factor must divide the size of x"),
        ((2, 8, 2, 8192), "out cannot take the result's shape"),
    ],
)
def test_a_wrong_image_is_refused_and_the_next_call_works(pte, recorded, capfd, shape, message):
    image, rows = recorded["inputs"]
    before = pte(image, rows)
    with pytest.raises(RuntimeError, match=f"0x{INVALID_ARGUMENT}$"):
        pte(torch.zeros(shape, dtype=torch.int8), rows)
    assert f"qops: {message}" in capfd.readouterr().err
    torch.testing.assert_close(pte(image, rows), before, rtol=0, atol=0)
