"""dq of each weight → lstm

torchao's `convert_pt2e` leaves this form. `qops.quantize` emits the fused op directly.
"""

from typing import Any

from torch.fx import Node

from inductor_patterns.chain import FUSED, Chain, require_kernels
from inductor_patterns.declining import require
from inductor_patterns.editing import insert
from inductor_patterns.registry import Stage, pattern
from inductor_patterns.targets import aten
from qops.graphs.nodes import module_name, value
from qops.ops.lstm import LSTM, pack


@pattern(Stage.PRODUCT, aten.lstm.input)
def lstm(chain: Chain, x: Any, state: Any, parameters: list[Node], *options: Any) -> None:
    _, _, dropout, train, bidirectional, batch_first = options
    device, results = value(x).device, value(chain.core)
    require(not (train and dropout), "it applies dropout; call eval()")
    require_kernels(device)
    require(
        results[0].dtype == value(x).dtype,
        f"it computes in {results[0].dtype}; turn autocast off, since qops needs float32",
    )
    biases: Any = [each for each in parameters if value(each).dim() == 1]
    weights = [chain.codes(each, "weight", -2) for each in parameters if each not in biases]
    require(
        all(isinstance(weight.qparams.scale, Node) for weight in weights),
        "its weights are not quantized per channel",
    )
    packed = pack(x, state, weights, biases, bidirectional, batch_first)
    node = insert(chain.core, LSTM, *packed, result=chain.check_call(LSTM, packed))
    node.meta[FUSED] = module_name(chain.core), ["lstm"]
    chain.replace_with(node)
