import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from inductor_patterns import fuse
from tests import contract
from tests.inductor_patterns.harness import OUT, codes, dq, export, fused_ops, q

pytestmark = [pytest.mark.slow, pytest.mark.oldest]


def _pattern(*shape):
    """Codes that do not depend on a random generator's version."""
    return (torch.arange(torch.Size(shape).numel()) * 37 % 251 - 125).view(shape).to(torch.int8)


class EveryOp(torch.nn.Module):
    """What the released program was exported from. Each result is one op away from the input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("filters", _pattern(8, 4, 3, 3))
        self.register_buffer("matrix", _pattern(5, 4))
        self.bias = torch.nn.Parameter(torch.linspace(-1, 1, 8))

    def unrounded(self, x):
        values, doubled = dq(x), F.interpolate(dq(x), scale_factor=2)
        convolved = F.conv2d(values, dq(self.filters, 0.002, 0), self.bias, padding=1)
        return (
            F.pixel_shuffle(convolved.relu_(), 2),
            F.linear(values.permute(0, 2, 3, 1), dq(self.matrix, 0.002, 0)),
            F.pixel_shuffle(values, 2),
            F.pixel_unshuffle(doubled, 2),
            F.interpolate(values, scale_factor=1.5, mode="bilinear"),
            torch.cat([values, F.interpolate(values, values.shape[2:])], 1),
            F.hardswish(values + values),
            F.max_pool2d(values, 3, 1, 1),
            F.adaptive_avg_pool2d(values, 1),
        )

    def forward(self, x):
        return tuple(map(q, self.unrounded(x)))


def _exported():
    free = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}
    return torch.export.export(EveryOp(), (_pattern(2, 4, 6, 8),), dynamic_shapes=(free,))


def _check(run):
    for x in (_pattern(2, 4, 6, 8), _pattern(2, 4, 9, 5)):
        for result, values in zip(run(x), EveryOp().unrounded(x), strict=True):
            contract.assert_within_step(result, values.detach(), OUT)


def _reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def test_fused_program_keeps_its_dynamic_shapes_and_the_original_is_untouched():
    program = _exported()
    fused = fuse(program)
    assert len(fused_ops(fused.graph)) == 9
    assert not any("quantize" in str(node.target) for node in fused.graph.nodes)
    assert not fused_ops(program.graph)
    _check(fused.module())
    _check(_reloaded(fused).module())


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch reads no file of a later PyTorch")
@pytest.mark.parametrize(("name", "ops"), [("every_op_v1.pt2", 9), ("every_op_v2.pt2", 1)])
def test_released_program_runs(name, ops):
    program = torch.export.load(Path(__file__).with_name(name))
    assert len(fused_ops(program.graph)) == ops
    _check(program.module())


@pytest.mark.long
def test_saved_program_runs_in_a_new_process(tmp_path):
    fused, x = fuse(_exported()), _pattern(2, 4, 7, 7)
    torch.export.save(fused, tmp_path / "model.pt2")
    torch.save(x, tmp_path / "x.pt")
    program = (
        "import sys, torch, qops; model, x, out = sys.argv[1:];"
        "torch.save(torch.export.load(model).module()(torch.load(x)), out)"
    )
    paths = [tmp_path / name for name in ("model.pt2", "x.pt", "out.pt")]
    subprocess.run([sys.executable, "-c", program, *paths], check=True)
    assert all(map(torch.equal, torch.load(paths[2]), fused.module()(x)))


@pytest.mark.slow
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.long
def test_compiles_with_aot_inductor(tmp_path, freeze):
    if not freeze and torch.__version__ < "2.12":
        pytest.skip("its AOTInductor garbles dtype arguments")
    path = str(tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(fuse(_exported(), freeze=freeze), package_path=path)
    _check(torch._inductor.aoti_load_package(path))


def test_write_through_a_view_is_seen_in_a_loaded_program():
    def model(x):
        values = dq(x)
        values[0].zero_()
        return F.pixel_shuffle(values, 2)

    x = codes(2, 4, 3, 5)
    assert torch.equal(fuse(_reloaded(export(model, x))).module()(x), model(x))


def test_a_module_is_refused():
    with pytest.raises(TypeError, match="program"):
        fuse(EveryOp())
