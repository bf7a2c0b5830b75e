"""Questions about a GraphDef, answered without running any of it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from compiler.errors import InputError

_OUTSIDE = re.compile(
    r"PyFunc|^(Read|Write)File$|MatchingFiles|Reader|^ImmutableConst$|^PrintV2$|^Debug[IN]|Rpc|FromTextFile|Remapping"
    r"|^(TFRecord|TextLine|FixedLengthRecord|CSV|Sql|LMDB|Cache|Snapshot|Save|Load|DataService)\w*Dataset|SummaryFileWriter"
)
_CHECKPOINTS = re.compile(r"^(Save|Restore)(V2|Slices?)?$|^MergeV2Checkpoints$")
_NEVER_OUTPUTS = re.compile(
    r"^(NoOp|Assert|Const|Placeholder|Assign|Apply|ResourceApply|Var|Initialize|MakeIterator)|Summary"
)


def node_name(tensor: str) -> str:
    return re.sub(r"^\^|:\d+$", "", tensor)


def tensor_name(name: str) -> str:
    return name if re.search(r":\d+$", name) else f"{name}:0"


def _called(node: Any) -> Iterator[str]:
    yield node.op
    for attribute in node.attr.values():
        yield from (function.name for function in (attribute.func, *attribute.list.func))


def feeding(graph: Any, outputs: Iterable[str], stops: Collection[str] = ()) -> list[Any]:
    """The nodes that `outputs` need, in the graph's order, looking no further back than `stops`."""
    nodes, needed, pending = {node.name: node for node in graph.node}, set(), list(map(node_name, outputs))
    while pending:
        if (name := pending.pop()) not in needed:
            if name not in nodes:
                raise InputError(f"The graph has no node {name!r}.")
            needed.add(name)
            pending += [] if name in stops else map(node_name, nodes[name].input)
    return [node for node in graph.node if node.name in needed]


def with_callees(graph: Any, nodes: Iterable[Any]) -> list[Any]:
    functions, found = {function.signature.name: function for function in graph.library.function}, list(nodes)
    for node in found:  # it grows as we go
        for name in _called(node):
            found += functions.pop(name).node_def if name in functions else []
    return found


def _prefix_names(function: Any, prefix: str) -> None:
    for item in (*function.signature.input_arg, *function.node_def):
        item.name = prefix + item.name
    for node in function.node_def:
        node.input[:] = [f"^{prefix}{name[1:]}" if name.startswith("^") else prefix + name for name in node.input]
        node.attr.pop("_class", None)
    for results in (function.ret, function.control_ret):
        for key in results:
            results[key] = prefix + results[key]


def separate_functions(graph: Any) -> None:
    """Gives each call a function of its own, whose names occur nowhere else. Functions that nothing calls are dropped.

    tf2onnx joins functions by their tensors' names, and changes each one as it does so.
    """
    library = type(graph.library)()
    library.CopyFrom(graph.library)
    originals = {function.signature.name: function for function in library.function}
    graph.library.Clear()

    def separated(name: str) -> str:
        if name not in originals:
            return name
        function = graph.library.function.add()
        function.CopyFrom(originals[name])
        number = len(graph.library.function)
        function.signature.name = f"{name}_{number}"
        _prefix_names(function, f"call{number}_")
        separate_calls(function.node_def)
        return function.signature.name

    def separate_calls(nodes: Iterable[Any]) -> None:
        for node in nodes:
            node.op = separated(node.op)
            for attribute in node.attr.values():
                for callee in (attribute.func, *attribute.list.func):
                    if callee.name:
                        callee.name = separated(callee.name)

    separate_calls(graph.node)


def reaching_outside(nodes: Iterable[Any], checkpoints_too: bool = True) -> str:
    """Words for the operators that run Python or touch files; empty if there are none."""
    kinds = {
        node.op: node.name
        for node in nodes
        if _OUTSIDE.search(node.op) or (checkpoints_too and _CHECKPOINTS.match(node.op))
    }
    listed = ", ".join(f"{kind} (node {name!r})" for kind, name in kinds.items())
    return listed and f"operators that run Python code or touch files: {listed}"


def find_outputs(graph: Any) -> list[str]:
    """The ends of the graph that depend on an input, without those that only train, save or log."""
    read = {node_name(name) for node in graph.node for name in node.input}
    ends = [node for node in graph.node if node.name not in read and not _NEVER_OUTPUTS.search(node.op)]

    def is_result(end: Any) -> bool:
        kinds = {node.op for node in feeding(graph, [end.name])}
        fed = any(kind.startswith(("Placeholder", "IteratorGetNext")) for kind in kinds)
        return fed and not any(map(_CHECKPOINTS.match, kinds))

    return [end.name for end in ends if is_result(end)]
