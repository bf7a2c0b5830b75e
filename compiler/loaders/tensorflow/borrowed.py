"""The operators that tf2onnx's handlers convert for us. Each has passed the sweep, given the checks here."""

from __future__ import annotations

import re
import string
from collections.abc import Callable
from typing import Any

from tf2onnx import utils

from compiler.errors import UnsupportedAttributeError

BORROWED = frozenset(
    """
    Abs Acos Acosh Add AddV2 AdjustContrastv2 AdjustHue All Any Asin Asinh Atan Atanh BatchToSpaceND BitwiseAnd
    BitwiseOr BitwiseXor BroadcastTo Ceil CheckNumerics CombinedNonMaxSuppression Concat ConcatV2 Const Conv2D Conv3D
    Cos Cosh Cumprod Cumsum DepthToSpace DepthwiseConv2dNative Div DivNoNan DynamicPartition Einsum Elu EnsureShape
    Equal Erf Exp ExpandDims Fill Floor Gather GatherNd GreaterEqual Identity IdentityN Invert IsFinite IsNan LRN
    LSTMBlockCell LeakyRelu LessEqual LogSoftmax LogicalAnd LogicalNot LogicalOr MatrixDeterminant Max
    MaxPoolWithArgmax Maximum Min Minimum Mul Neg NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV4
    NonMaxSuppressionV5 NotEqual OnesLike Pack Placeholder Prod RaggedGather RaggedTensorToSparse RaggedTensorToTensor
    Range RealDiv Reciprocal Relu Relu6 ReverseSequence Rint Rsqrt Selu Shape Sigmoid Sign Sin Sinh Size Softmax
    SoftmaxCrossEntropyWithLogits Softplus Softsign SpaceToBatchND SpaceToDepth SparseReshape Split Sqrt Square
    SquaredDifference Squeeze StopGradient Sub Sum Tan Tanh TensorListGetItem TensorListReserve TensorListSetItem
    TensorScatterAdd TensorScatterMax TensorScatterMin TensorScatterSub TensorScatterUpdate Tile Transpose Unpack
    Where ZerosLike
    """.split()  # noqa: SIM905
)
SAME_IN_ONNX = frozenset({"Expm1", "Log1p"})


def _only_first_output(graph: Any, node: Any) -> None:
    if any(map(graph.find_output_consumers, node.output[1:])):
        raise UnsupportedAttributeError("only its first output is supported.")


def _einsum(graph: Any, node: Any) -> None:
    """tf2onnx lowers the equation's case, which would join the axes 'a' and 'A'."""
    equation = node.get_attr_str("equation")
    letters = "".join(dict.fromkeys(re.findall("[a-zA-Z]", equation)))
    node.set_attr("equation", equation.translate(str.maketrans(letters, string.ascii_lowercase[: len(letters)])))


def _positive_axis(graph: Any, node: Any) -> None:
    if node.inputs[1].is_const():
        axis = node.inputs[1].get_tensor_value(as_list=False) % graph.get_rank(node.input[0])
        graph.replace_input(node, node.input[1], graph.make_const(utils.make_name(node.name), axis).output[0], 1)


def _known_order(graph: Any, node: Any) -> None:
    if not node.inputs[1].is_const():
        raise UnsupportedAttributeError("an order of axes that is computed at run time is not supported.")


def _hard_suppression(graph: Any, node: Any) -> None:
    if not node.inputs[5].is_const() or node.inputs[5].get_tensor_value() != 0:
        raise UnsupportedAttributeError("a soft_nms_sigma other than 0 is not supported.")


def _plain_layout(graph: Any, node: Any) -> None:
    if "VECT" in (layout := node.get_attr_str("data_format")):
        raise UnsupportedAttributeError(f"the layout {layout} is not supported.")


# Each runs before the operator's handler, and refuses or restates what that would get wrong.
PREPARATIONS: dict[str, Callable[[Any, Any], None]] = {
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _plain_layout),
    "Cumprod": _positive_axis,
    "Einsum": _einsum,
    "NonMaxSuppressionV5": _hard_suppression,
    "SoftmaxCrossEntropyWithLogits": _only_first_output,
    "Transpose": _known_order,
}
