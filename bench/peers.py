"""The same work, done by other libraries at their best settings."""

import torch

import tests.contract  # noqa: F401  Registers quantized_decomposed.

_decomposed = torch.ops.quantized_decomposed


def dq(codes, q):
    return _decomposed.dequantize_per_tensor(codes, q.scale, q.zero_point, *q.bounds, q.dtype)


def _zero_points(q):
    return torch.zeros_like(q.scale, dtype=torch.int64)


def dq_weight(codes, q):
    return _decomposed.dequantize_per_channel(
        codes, q.scale, _zero_points(q), 0, *q.bounds, q.dtype
    )


def q(values, out):
    return _decomposed.quantize_per_tensor(
        values, out.scale, out.zero_point, *out.bounds, out.dtype
    )


def onednn_linear_relu(x, weight, bias, out):
    packed = torch.ops.onednn.qlinear_prepack(weight.data, list(x.data.shape))
    operands = _onednn_operands(x, packed, weight, bias)
    call = torch.ops.onednn.qlinear_pointwise.default
    return lambda: call(*operands, out.scale, out.zero_point, None, "relu", [], "")


def onednn_conv_relu(x, weight, bias, stride, padding, groups, out):
    window = [stride] * 2, [padding] * 2, [1, 1], groups
    affine = weight.qparams.scale, x.qparams.scale, x.qparams.zero_point
    packed = torch.ops.onednn.qconv_prepack(weight.data, *affine, *window, list(x.data.shape))
    operands = _onednn_operands(x, packed, weight, bias)
    call = torch.ops.onednn.qconv_pointwise.default
    return lambda: call(*operands, *window, out.scale, out.zero_point, None, "relu", [], "")


def _onednn_operands(x, packed, weight, bias):
    scales, zero_points = weight.qparams.scale, _zero_points(weight.qparams)
    return x.data, x.qparams.scale, x.qparams.zero_point, packed, scales, zero_points, bias


def onnx_session(model, save_optimized=None):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    if save_optimized:
        options.optimized_model_filepath = str(save_optimized)
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def onnx_bilinear(codes, factor):
    """Resize on the codes themselves and in their own layout, with no transposes around it."""
    from onnx import TensorProto, helper

    order = (0, 1, 2, 3) if codes.is_contiguous() else (0, 2, 3, 1)
    image, back = codes.permute(order).numpy(), [order.index(dim) for dim in range(4)]
    scales = [factor if dim >= 2 else 1.0 for dim in order]
    graph = helper.make_graph(
        [helper.make_node("Resize", ["x", "", "scales"], ["y"], mode="linear")],
        "bilinear",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, image.shape)],
        [helper.make_tensor_value_info("y", TensorProto.UINT8, None)],
        [helper.make_tensor("scales", TensorProto.FLOAT, [4], scales)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    session = onnx_session(model.SerializeToString())
    return lambda: session.run(None, {"x": image})[0].transpose(back)
