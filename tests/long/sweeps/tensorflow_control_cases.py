"""The TensorFlow sweep's cases of several nodes: branches, loops, recurrent layers, and patterns that get rewritten."""

import importlib
from functools import partial
from itertools import product

from compiler.loaders.tensorflow.startup import tf
from sweeps.tensorflow_cases import CUBE, EXTREME, IMAGE, LAYER, PAIR, ROWS, USUAL, case
from sweeps.tensorflow_judge import between, data, one_of, weights

v1 = tf.compat.v1


def in_version_1(build):
    """With Switch, Merge and TensorArray, in place of functions and lists."""

    def built(*inputs):
        v1.disable_control_flow_v2()
        try:
            return build(*inputs)
        finally:
            v1.enable_control_flow_v2()

    return built


def halve_until_small(x):
    return tf.while_loop(lambda i, y: tf.reduce_max(y) > 1, lambda i, y: (i + 1, y / 2), (0, x), maximum_iterations=50)


def written(x, turns=3, place=lambda i: i, take=lambda rows: rows.stack(), **settings):
    rows = tf.TensorArray(x.dtype, element_shape=x.shape[1:], **{"size": 3} | settings)
    _, rows = tf.while_loop(lambda i, _: i < turns, lambda i, rows: (i + 1, rows.write(place(i), x[i] * 2)), (0, rows))
    return take(rows)


def nested(x):
    return tf.map_fn(lambda rows: tf.scan(lambda total, row: tf.where(row > 0, total + row, total), rows, rows[0]), x)


def nested_counts(x):
    def outer(i, y):
        return i + 1, tf.while_loop(lambda j, _: j < i, lambda j, z: (j + 1, z + 1), (0, y))[1]

    return tf.while_loop(lambda i, _: i < 3, outer, (0, x))[1]


def branch_on_turn(x):
    def turn(i, y):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: y + tf.cast(i, y.dtype), lambda: y * 2)

    return tf.while_loop(lambda i, _: i < 4, turn, (0, x))[1]


FLOWS = {
    "a branch": lambda x: tf.cond(x[0, 0, 0] > 0, lambda: (x + 1, x[0]), lambda: (x * x, x[1])),
    "a branch in a branch": lambda x: tf.cond(
        x[0, 0, 0] > 0, lambda: tf.cond(x[0, 0, 1] > 0, lambda: x // 2, lambda: x % 3), lambda: -x
    ),
    "a branch in a loop": lambda x: tf.map_fn(lambda row: tf.cond(row[0, 0] > 0, lambda: row + x[0], lambda: -row), x),
    "a branch on the turn": branch_on_turn,
    "a loop in a branch": lambda x: tf.cond(x[0, 0, 0] > 0, lambda: halve_until_small(x + 1)[1], lambda: x),
    "a loop that tests its data": halve_until_small,
    "a map": lambda x: tf.map_fn(lambda row: tf.one_hot(tf.cast(row[0] > 0, tf.int32) - 1, 2), x),
    "a scan": lambda x: tf.scan(lambda total, row: total + row, x, x[0]),
    "a scan from its first row": lambda x: tf.scan(lambda total, row: total + row, x),
    "a scan in reverse": lambda x: tf.scan(lambda total, row: total * 0.5 + row, x, x[0], reverse=True),
    "a fold from the right": lambda x: tf.foldr(lambda total, row: total * 0.5 + row, x, x[0]),
    "two lists": lambda x: tf.map_fn(lambda row: (row + 1, row[0]), x, fn_output_signature=(x.dtype, x.dtype)),
    "a list written out of order": partial(written, place=lambda i: (i + 1) % 3),
    "a list left unfinished": partial(written, turns=2),
    "a list that grows": partial(written, size=0, dynamic_size=True),
    "some items of a list": lambda x: written(x, take=lambda rows: rows.gather([0, 1])),
    "items of a list in another order": lambda x: written(x, take=lambda rows: rows.gather([2, 0])),
    "the first item of a list": lambda x: written(x, take=lambda rows: rows.read(0)),
    "nested lists": nested,
    "nested counts": nested_counts,
}
for name, build in FLOWS.items():
    case(f"Flow {name}", build, CUBE, sums=True, without=["nan"])
    case(f"Dataflow {name}", in_version_1(build), CUBE, sums=True, without=["nan"])


def stateful(build):
    """If and While differ from their stateless forms only in name."""

    def built(*inputs):
        results = build(*inputs)
        for node in inputs[0].graph.get_operations():
            if node.type in ("StatelessIf", "StatelessWhile"):
                results = restated(node, node.type.removeprefix("Stateless"), node.inputs).outputs
        return results[2:] if results[0].op.type == "While" else results

    return built


def restated(node, kind, inputs, **changes):
    attributes = dict(node.node_def.attr) | changes
    return node.graph.create_op(kind, list(inputs), [y.dtype for y in node.outputs], attrs=attributes)


case("If", stateful(FLOWS["a branch"]), CUBE)
case("While", stateful(nested_counts), CUBE)


def called_twice(x):
    function = tf.function(FLOWS["a scan"], autograph=False).get_concrete_function(tf.TensorSpec(x.shape))
    return function(function(x) * 2)


case("Flow one loop called twice", called_twice, CUBE, sums=True)


def frozen_layer(package, make):
    """The layer's variables become constants, as the Keras loader has them."""

    def build(*inputs):
        from tensorflow.python.eager import context
        from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

        with context.eager_mode(), tf.init_scope():
            keras = importlib.import_module(package)
            keras.utils.set_random_seed(0)
            layer = make(keras.layers)
            function = tf.function(
                lambda x, *mask: layer(x, **dict(zip(["mask"], mask, strict=False))), autograph=False
            )
            traced = function.get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in inputs))
            layer.set_weights([weights(*each.shape, seed=i) / 2 for i, each in enumerate(layer.get_weights())])
            frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False, aggressive_inlining=True)
        ends = {slot.name: x for slot, x in zip(frozen.inputs, inputs, strict=True)}
        return tf.import_graph_def(frozen.graph.as_graph_def(), ends, [y.name for y in frozen.outputs])

    return build


def decaying_cell(layers):
    """Its state is not what the LSTM's formulas give."""

    class Cell(layers.LSTMCell):
        def call(self, inputs, states, training=None):
            output, (hidden, memory) = super().call(inputs, states)
            return output, [hidden, memory * 0.5]

    return layers.RNN(Cell(3), return_sequences=True)


WHOLE = {"return_sequences": True, "return_state": True}
RECURRENT = {
    "LSTM": lambda layers: layers.LSTM(3, **WHOLE),
    "LSTM's last step": lambda layers: layers.LSTM(3, use_bias=False),
    "LSTM backwards": lambda layers: layers.LSTM(3, go_backwards=True, activation="relu", **WHOLE),
    "LSTM with a hard sigmoid": lambda layers: layers.LSTM(3, recurrent_activation="hard_sigmoid", **WHOLE),
    "LSTM both ways": lambda layers: layers.Bidirectional(layers.LSTM(3, **WHOLE)),
    "LSTM with a cell of its own": decaying_cell,
    "GRU": lambda layers: layers.GRU(3, **WHOLE),
    "GRU's last step": lambda layers: layers.GRU(3, activation="relu"),
    "GRU that resets first": lambda layers: layers.GRU(3, reset_after=False, **WHOLE),
    "SimpleRNN": lambda layers: layers.SimpleRNN(3, **WHOLE),
}
STEPS = data(3, 4, 5, free=(0, 1))
MASKS = one_of([[1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]], [[1, 0, 1, 0]] * 3, dtype="bool", free=(0, 1))
for package, (name, make) in product(("keras", "tf_keras"), RECURRENT.items()):
    case(f"Layer {package} {name}", frozen_layer(package, make), STEPS, sums=True, without=EXTREME)
    if name in ("LSTM", "GRU", "LSTM both ways"):
        case(f"Layer {package} {name} masked", frozen_layer(package, make), STEPS, MASKS, sums=True, without=EXTREME)


def version_1_cell(kind, x, *lengths):
    """Its weights are made constants as it asks for them."""
    from tf_keras.src.layers.rnn import legacy_cells

    cell = getattr(legacy_cells, kind)(3, dtype=x.dtype)
    cell.add_weight = lambda name, shape, **settings: tf.identity(tf.constant(weights(*shape, seed=len(name)) / 2))
    cell.build(tf.TensorShape([None, x.shape[-1]]))
    return v1.nn.dynamic_rnn(cell, x, *lengths, dtype=x.dtype)


for kind in ("BasicLSTMCell", "GRUCell", "BasicRNNCell"):
    build = in_version_1(partial(version_1_cell, kind))
    case(f"Dataflow {kind}", build, CUBE, sums=True, without=EXTREME)
    case(f"Dataflow {kind} with lengths", build, CUBE, between(0, 5, 3, free=(0,)), sums=True, without=EXTREME)

KERNEL = weights(3, 3, 4, 4)
PADS = [[0, 0], [1, 2], [2, 0], [0, 0]]


def between_batches(x, stride=1, also_inner=False):
    y = tf.nn.conv2d(tf.space_to_batch(x, [2, 2], [[2, 3], [2, 2]]), KERNEL, stride, "VALID")
    return [tf.batch_to_space(y, [2, 2], [[0, 1], [0, 0]]), *[y] * also_inner]


PATTERNS = {
    "dilation": lambda x: tf.nn.convolution(x, KERNEL, padding="SAME", dilations=2),
    "dilation of a flat kernel": lambda x: tf.nn.atrous_conv2d(x, KERNEL[:1], 2, "SAME"),
    "dilation without padding": lambda x: tf.nn.atrous_conv2d(x, KERNEL, 2, "VALID"),
    "dilation in one dimension": lambda x: tf.nn.convolution(x[:, 0], KERNEL[0], padding="SAME", dilations=2),
    "dilation by depth": lambda x: tf.nn.depthwise_conv2d(x, KERNEL, [1] * 4, "SAME", dilations=[2, 2]),
    "dilation after padding": lambda x: tf.nn.atrous_conv2d(tf.pad(x, PADS), KERNEL, 2, "SAME"),
    "strides between batches": partial(between_batches, stride=2),
    "a reader between batches": partial(between_batches, also_inner=True),
    "padding": lambda x: tf.nn.bias_add(tf.nn.conv2d(tf.pad(x, PADS), KERNEL, 2, "VALID"), weights(4)),
    "padding twice": lambda x: tf.nn.conv2d(tf.pad(x, PADS), KERNEL, 1, PADS),
    "a bias": lambda x: tf.nn.bias_add(tf.nn.conv2d(x, KERNEL, 1, "SAME"), weights(4)),
    "one kernel used twice": lambda x: tf.nn.conv2d(
        tf.nn.conv2d(x, (k := tf.constant(KERNEL)), 1, "SAME"), k, 1, "SAME"
    ),
}
for name, build in PATTERNS.items():
    case(f"Pattern {name}", build, IMAGE, **LAYER)
case("Pattern a leaky maximum", lambda x: tf.maximum(x * -2, x), ROWS, types=USUAL)
case("Pattern a threshold", lambda x: x * tf.cast(x > 1, x.dtype), ROWS, types=USUAL)
case(
    "Pattern a product and a larger sum",
    lambda x: 2 * (x @ weights(6, 4)) + weights(3, 4, 4),
    ROWS,
    free=False,
    **LAYER,
)
case("Pattern gelu", tf.nn.gelu, ROWS, without=["infinite"])
case("Pattern dropout", lambda x: tf.nn.dropout(x, 0.5), ROWS, free=False)
case(
    "Pattern moments",
    lambda x: tf.nn.batch_normalization(x, *tf.nn.moments(x, [2], keepdims=True), 1, 2, 0.1),
    CUBE,
    **LAYER,
)
case("Pattern xor", tf.math.logical_xor, *PAIR, types=["bool"])


def fused(kind, kernel, functions, x, **settings):
    """Such nodes are in graphs that were saved after TensorFlow's optimiser ran."""
    value = v1.AttrValue
    attributes = {
        "T": value(type=x.dtype.as_datatype_enum),
        "num_args": value(i=1),
        "fused_ops": value(list=value.ListValue(s=[name.encode() for name in functions])),
    }
    if "Conv" in kind:
        attributes |= {"strides": value(list=value.ListValue(i=[1] * 4)), "padding": value(s=b"SAME")}
    if kind == "_FusedConv2D":
        attributes["num_host_args"] = value(i=0)
        attributes["TArgs"] = value(list=value.ListValue(type=[x.dtype.as_datatype_enum]))
    inputs = [x, tf.constant(kernel), tf.constant(weights(4))]
    return x.graph.create_op(kind, inputs, [x.dtype], name="fused", attrs=attributes).outputs


for functions in (["BiasAdd"], ["BiasAdd", "Relu6"], ["BiasAdd", "Elu"], ["BiasAdd", "LeakyRelu"]):
    case(f"_FusedConv2D {functions[-1]}", partial(fused, "_FusedConv2D", KERNEL, functions), IMAGE, **LAYER)
    depthwise = partial(fused, "_FusedDepthwiseConv2dNative", KERNEL[..., :1], functions)
    case(f"_FusedDepthwiseConv2dNative {functions[-1]}", depthwise, IMAGE, **LAYER)
    case(f"_FusedMatMul {functions[-1]}", partial(fused, "_FusedMatMul", weights(6, 4), functions), ROWS, **LAYER)
