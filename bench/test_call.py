"""What a call costs on the host when there is almost nothing to compute."""

import torch
import torch.nn.functional as F

import inductor_patterns
import qops
from bench.harness import CODES, QOPS, RESCALED, inductor
from bench.peers import dq, q
from qops.ops.shuffle import PIXEL_SHUFFLE

TABLE = "Small calls"


def test_python_function(bench):
    x = bench.operand((1, 4, 4, 4), grows=False)
    contenders = {
        QOPS: lambda: qops.pixel_shuffle(x, 2, out=RESCALED),
        "ATen": lambda: torch.pixel_shuffle(x.data, 2),
    }
    bench.time(TABLE, "qops.pixel_shuffle", contenders, on_host=True)


def test_op(bench):
    x = bench.operand((1, 4, 4, 4), grows=False)
    arguments = PIXEL_SHUFFLE.pack([x, 2, RESCALED, None])
    contenders = {
        QOPS: lambda: PIXEL_SHUFFLE.overload(*arguments),
        "ATen": lambda: torch.pixel_shuffle(x.data, 2),
    }
    bench.time(TABLE, "torch.ops.qops.pixel_shuffle", contenders, on_host=True)


def test_compiled_graph(bench):
    # The sizes differ, so that Inductor launches a kernel for each on CUDA.
    images = [bench.operand((1, 4, 4, 4 + i), grows=False).data for i in range(8)]

    def unfused(*images):
        return [q(F.pixel_shuffle(dq(image, CODES), 2), RESCALED) for image in images]

    contenders = {
        QOPS: inductor(unfused, *images, backend=inductor_patterns.backend),
        "Inductor": inductor(unfused, *images),
    }
    assert len(inductor_patterns.explain(unfused, *images).fused) == len(images)
    torch.testing.assert_close(*(call() for call in contenders.values()), rtol=0, atol=1)
    bench.time(TABLE, "a compiled graph of eight shuffles", contenders, on_host=True)
