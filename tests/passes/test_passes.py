"""Each pass changes the graph that it is meant for. `test_speed_rewrites.py` has those that depend on the CPU."""

import numpy as np

from compiler.ir import ops
from compiler.passes import optimise
from compiler.passes.avoid_division import avoid_division
from compiler.passes.fuse_epilogues import fuse_epilogues
from compiler.passes.fuse_formulas import fuse_formulas
from compiler.passes.fuse_normalisation import fuse_normalisation
from compiler.passes.remove_unused import remove_unused
from compiler.passes.simplify_requantising import simplify_requantising
from compiler.passes.sink_transposes import sink_transposes
from graphs import Net, imported


def kinds(graph):
    return [type(node.op) for node in graph.nodes]


def steps(node):
    return [part.op for part in node.formula_parts()]


def test_unused_nodes_are_removed():
    net = Net()
    x = net.input(2, 3)
    graph = imported(net.model(net.Exp(x), net.Softmax(x)))
    graph.outputs.pop()
    remove_unused(graph)
    assert kinds(graph) == [ops.Map]


def test_formulas_are_joined():
    net = Net()
    x = net.input(2, 3)
    graph = imported(net.model(net.Mul(net.Exp(x), net.Erf(x))))
    assert kinds(graph) == [ops.Map] * 3
    fuse_formulas(graph)
    (node,) = graph.nodes
    assert {"exp", "erf", "multiply"} <= set(steps(node))


def test_a_formula_becomes_an_epilogue():
    net = Net()
    graph = imported(net.model(net.Erf(net.MatMul(net.input(2, 3), net.normal(3, 4)))))
    assert kinds(graph) == [ops.MatMul, ops.Map]
    fuse_epilogues(graph)
    assert kinds(graph) == [ops.MatMul] and "erf" in steps(graph.nodes[0])


def test_layer_normalisation_is_found():
    net = Net(opset=13)
    x = net.input(2, 8)
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    variance = net.ReduceMean(net.Pow(centred, 2.0), axes=[-1])
    graph = imported(net.model(net.Div(centred, net.Sqrt(net.Add(variance, 0.25)))))
    fuse_normalisation(graph)
    remove_unused(graph)
    assert [node.op for node in graph.nodes] == [ops.Normalize(0.25, centre=True)]


def test_a_transpose_sinks_below_a_formula():
    net = Net()
    y = net.Conv(net.input(1, 3, 5, 5), net.normal(4, 3, 1, 1))
    graph = imported(net.model(net.Erf(net.Transpose(y, perm=[0, 2, 3, 1]))))
    assert kinds(graph) == [ops.Conv, ops.Transpose, ops.Map]
    sink_transposes(graph)
    remove_unused(graph)
    assert kinds(graph) == [ops.Conv, ops.Map, ops.Transpose]


def test_an_epilogue_multiplies_by_a_reciprocal():
    net = Net()
    graph = imported(net.model(net.Div(net.MatMul(net.input(2, 3), net.normal(3, 4)), 8.0)))
    optimise(graph)
    assert "divide" in steps(graph.nodes[0])
    avoid_division(graph)
    assert "divide" not in steps(graph.nodes[0]) and "multiply" in steps(graph.nodes[0])


def test_requantising_stays_in_floats():
    net = Net()
    grid = 0.5, np.int8(3)
    graph = imported(net.model(net.DequantizeLinear(net.QuantizeLinear(net.input(2, 3), *grid), *grid)))
    optimise(graph)
    assert "cast" in steps(graph.nodes[-1])
    simplify_requantising(graph)
    assert "cast" not in steps(graph.nodes[-1])
