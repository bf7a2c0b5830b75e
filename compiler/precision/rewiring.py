"""Copies a model with its products rounded: by the chosen schemes, or by any that an input chooses at each run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from compiler.precision.schemes import MICROSOFT, Rounding, Scheme, Writer

SWITCHES = "neo_schemes"


@dataclass(frozen=True)
class Choice:
    rounding: Rounding
    schemes: Sequence[Scheme]  # those that it may have, the fastest first


def _rewired(
    model: onnx.ModelProto,
    choices: Sequence[Choice],
    operands: Callable[[int, Writer], list[str]],
    remainders: Callable[[int, Writer], list[str]],
) -> onnx.ModelProto:
    """Each group's new nodes go before the first node that reads its data."""
    result = onnx.ModelProto.FromString(model.SerializeToString())
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    waiting = defaultdict(list)
    for number, choice in enumerate(choices):
        waiting[choice.rounding.group.data].append(number)
    for_products: dict[str, list[str]] = {}
    for_sums: dict[str, str] = {}
    to_add: dict[str, str] = {}
    del result.graph.node[:]
    for node in model.graph.node:
        for number in (number for name in node.input for number in waiting.pop(name, ())):
            group = choices[number].rounding.group
            writer = Writer(f"{group.data} (rounded {number})", opset)
            data, summed, *weights = operands(number, writer)
            to_add |= zip((it.node.output[0] for it in group.products), remainders(number, writer), strict=False)
            result.graph.node.extend(writer.nodes)
            result.graph.initializer.extend(writer.constants)
            for_sums |= {group.data: summed} if group.is_image else {}
            for_products |= {it.node.output[0]: [data, own] for it, own in zip(group.products, weights, strict=True)}
        result.graph.node.append(node)
        inputs = result.graph.node[-1].input
        if node.output[0] in for_products:
            inputs[:2] = for_products[node.output[0]]
        elif node.op_type == "Add":
            inputs[:] = [for_sums.get(name, name) for name in inputs]
        if (whole := node.output[0]) in to_add:
            part = result.graph.node[-1].output[0] = f"{whole} (without its loud channels)"
            result.graph.node.append(helper.make_node("Add", [part, to_add[whole]], [whole], f"{node.name} (whole)"))
    if all(entry.domain != MICROSOFT for entry in result.opset_import):
        result.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return result


def _round_before_pools(model: onnx.ModelProto, fixed: Mapping[str, Rounding]) -> None:
    """The largest value rounds to the largest step, so this changes no result, and the pool then reads bytes."""
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    for position in reversed(range(len(model.graph.node))):
        node = model.graph.node[position]
        if node.op_type == "MaxPool" and len(node.output) == 1 and node.output[0] in fixed:
            writer = Writer(f"{node.output[0]} (rounded before the pool)", opset)
            node.input[0] = fixed[node.output[0]].fixed(writer, node.input[0])
            model.graph.initializer.extend(writer.constants)
            for new in reversed(writer.nodes):
                model.graph.node.insert(position, new)


def with_schemes(model: onnx.ModelProto, choices: Sequence[Choice], schemes: Sequence[Scheme]) -> onnx.ModelProto:
    def remainders(number: int, w: Writer) -> list[str]:
        return choices[number].rounding.remainders(w) if schemes[number] is Scheme.SPLIT_8 else []

    result = _rewired(model, choices, lambda i, w: choices[i].rounding.operands(w, schemes[i]), remainders)
    exact = {name for node in result.graph.node if node.op_type != "QuantizeLinear" for name in node.input}
    exact |= {output.name for output in result.graph.output}
    fixed = (choice.rounding for choice, scheme in zip(choices, schemes, strict=True) if scheme is Scheme.FIXED)
    _round_before_pools(result, {it.group.data: it for it in fixed if it.group.data not in exact})
    replaced = {product.weights.name for choice in choices for product in choice.rounding.group.products} - exact
    has_bodies = any(attribute.HasField("g") for node in result.graph.node for attribute in node.attribute)
    for position in reversed(range(len(result.graph.initializer))):
        if result.graph.initializer[position].name in replaced and not has_bodies:
            del result.graph.initializer[position]
    return result


def _is_chosen(w: Writer, number: int, scheme: Scheme) -> str:
    return w.add("Equal", w.add("Gather", SWITCHES, np.array(number)), np.array(scheme.value))


def _switched(w: Writer, number: int, rounding: Rounding, schemes: Sequence[Scheme]) -> list[str]:
    def branch(side: str, rest: Sequence[Scheme]) -> onnx.GraphProto:
        inner = Writer(f"{w.prefix}/{side}", w.opset)
        results = [inner.add("Identity", name) for name in _switched(inner, number, rounding, rest)]
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results]
        return helper.make_graph(inner.nodes, inner.prefix, [], outputs, inner.constants)

    if len(schemes) == 1:
        return rounding.operands(w, schemes[0])
    is_first = _is_chosen(w, number, schemes[0])
    outputs = [f"{w.prefix}/operand{i}" for i in range(2 + len(rounding.group.products))]
    branches = {"then_branch": branch("then", schemes[:1]), "else_branch": branch("else", schemes[1:])}
    w.nodes.append(helper.make_node("If", [is_first], outputs, **branches))
    return outputs


def with_switches(model: onnx.ModelProto, choices: Sequence[Choice]) -> onnx.ModelProto:
    """The input `SWITCHES` holds each group's scheme, so that one session can try them all."""

    def remainders(number: int, w: Writer) -> list[str]:
        if Scheme.SPLIT_8 not in choices[number].schemes:
            return []
        is_split = w.add("Cast", _is_chosen(w, number, Scheme.SPLIT_8), to=TensorProto.FLOAT)
        return [w.add("Mul", remainder, is_split) for remainder in choices[number].rounding.remainders(w)]

    result = _rewired(model, choices, lambda i, w: _switched(w, i, choices[i].rounding, choices[i].schemes), remainders)
    result.graph.input.append(helper.make_tensor_value_info(SWITCHES, TensorProto.INT64, [len(choices)]))
    return result
