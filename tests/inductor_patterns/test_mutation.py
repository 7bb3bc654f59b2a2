"""Second readers and writes, in the spellings that Inductor's own barrier misses."""

import pytest
import torch
import torch.nn.functional as F

from tests.inductor_patterns.harness import check_declined, check_exact, codes, dq, q

pytestmark = pytest.mark.oldest


def _add_assign(x):
    x += 1


def _set_item(x):
    x[0] = 0


@torch.library.custom_op("qops_tests::clear", mutates_args=["x"])
def _clear(x: torch.Tensor) -> None:
    x.zero_()


WRITES = {
    "+=": _add_assign,
    "item": _set_item,
    "method": lambda x: x.mul_(2),
    "inplace=True": lambda x: F.relu(x, inplace=True),
    "view": lambda x: x.view(-1)[3:9].zero_(),
    "chunk": lambda x: x.chunk(2, 1)[1].fill_(5),
    "out=": lambda x: torch.neg(x, out=x),
    "foreach": lambda x: torch._foreach_neg_([x]),
    "custom op": _clear,
}


@pytest.mark.parametrize("write", WRITES)
def test_codes_written_after_their_dequantize(write):
    def model(x):
        values = dq(x)
        WRITES[write](x)
        return F.pixel_shuffle(values, 2)

    check_declined(model, codes(2, 4, 3, 5), op="pixel_shuffle", reason="may write")


@pytest.mark.parametrize("place", ["codes", "values", "copy", "result"])
@pytest.mark.parametrize("write", WRITES)
def test_write_inside_a_chain(write, place):
    def model(x):
        values = dq(x)
        copy = values.clone()
        if place in ("values", "copy"):
            WRITES[write](values if place == "values" else copy)
        result = F.pixel_shuffle(copy, 2)
        if place in ("codes", "result"):
            WRITES[write](x if place == "codes" else result)
        return q(result), values

    # A write that can go out of place leaves floats that are rounded before the shuffle. Any other
    # stops it, unless it comes after all that the shuffle reads and writes.
    goes_out_of_place = write in ("+=", "method", "inplace=True") and place != "codes"
    fused = ["pixel_shuffle"] * (place == "result" or goes_out_of_place)
    fused += ["lookup" if write == "+=" else "pointwise"] * (goes_out_of_place and place == "copy")
    check_exact(model, codes(2, 8, 3, 5), fused=fused)


@pytest.mark.parametrize("write", WRITES)
def test_writes_before_and_after_do_not_block(write):
    def model(x):
        WRITES[write](x)
        result = q(F.pixel_shuffle(dq(x), 2))
        WRITES[write](x)
        WRITES[write](result)
        return result

    check_exact(model, codes(2, 8, 3, 5), fused=["pixel_shuffle"])


def test_write_through_inductor(device):
    def model(x):
        first = q(F.pixel_shuffle(dq(x), 2))
        x += 1
        return first, q(F.pixel_shuffle(dq(x), 2))

    check_exact(model, codes(2, 4, 3, 5, device=device), fused=["pixel_shuffle"] * 2, inductor=True)


def test_second_readers():
    def model(x):
        values = dq(x)
        total = values.cumsum(0)
        shuffled = F.pixel_shuffle(values, 2)
        return q(shuffled), q(shuffled, 0.3), shuffled, total

    check_exact(model, codes(2, 4, 3, 5), fused=["pixel_shuffle"])


def test_in_place_activation_that_an_earlier_view_sees():
    def model(x):
        y = F.interpolate(dq(x), scale_factor=2)
        row = y[0]
        return q(y.relu_()), row

    check_exact(model, codes(2, 4, 3, 5), fused=["upsample"])


def test_in_place_activation_whose_result_is_dropped():
    def model(x):
        y = F.interpolate(dq(x), scale_factor=2)
        y.relu_()
        return q(y)

    actual = check_exact(model, codes(2, 4, 3, 5), fused=["upsample"])
    assert "relu" not in {node.name for node in actual.graphs[0].nodes}


def test_in_place_add_to_an_input():
    def model(x, total):
        return q(total.add_(F.interpolate(dq(x), scale_factor=2)))

    check_exact(model, codes(1, 2, 3, 5), torch.randn(1, 2, 6, 10), fused=["upsample"])


def test_reshape_in_place():
    def model(x):
        shuffled = F.pixel_shuffle(dq(x), 2)
        return q(shuffled.transpose_(1, 3))

    check_declined(model, codes(2, 8, 3, 5), op="pixel_shuffle", reason="reshaped in place")


def test_write_keeps_the_format_of_a_single_channel():
    def model(x, weight):
        return F.conv2d(F.pixel_shuffle(dq(x), 2).relu_(), weight)

    x = codes(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    actual = check_exact(model, x, torch.ones(3, 1, 1, 1), fused={"pixel_shuffle": 1})
    assert actual.result.is_contiguous(memory_format=torch.channels_last)
