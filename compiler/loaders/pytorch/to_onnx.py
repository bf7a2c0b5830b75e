"""PyTorch's two routes to ONNX."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.onnx._internal.exporter import _core

from compiler.artifact.signature import TensorSpec
from compiler.errors import CompileError, InputError, UnsupportedOperatorError, first_line
from compiler.loaders.onnx_writer import element_code
from compiler.loaders.pytorch.data_reads import refuse_traced_reads, refuse_unseen_reads
from compiler.loaders.pytorch.decompositions import DECOMPOSITIONS
from compiler.loaders.pytorch.layer_names import name_layers
from compiler.loaders.pytorch.operators.arguments import refusal
from compiler.loaders.pytorch.program_exporter import pin_attention_layout, refuse_mistranslated, registry
from compiler.loaders.pytorch.script_exporter import our_conversions, refuse_lost_writes
from compiler.loaders.pytorch.signature import flat_outputs
from compiler.system.blame import raise_if_ours

OPSET = 18


def last_line(error: BaseException) -> str:
    """TorchScript puts its traceback first; everything else, its message."""
    text = str(error).strip()
    if "TorchScript" not in text.partition("\n")[0]:
        return first_line(error).partition(" [Caused by the value")[0]
    said = re.findall(r"(?ms)^[\w.]*(?:Error|Exception):\s+(\S[^\n]*)", text)
    return said[-1][:300] if said else "it fails, and gives no reason"


def failure(error: BaseException) -> InputError:
    """In PyTorch's words, from the innermost cause."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    if ours := next((link for link in chain if isinstance(link, InputError)), None):
        return ours
    if isinstance(chain[-1], UnsupportedOperatorException):  # PyTorch cannot work out its result's shape
        return refusal(chain[-1].func._opname)
    text = " ".join(map(str, chain))
    if missing := re.findall(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", text):
        return UnsupportedOperatorError(f"The model uses operators that are not supported: {missing[0]}.")
    node = re.search(r"(?:Error when translating node|While executing) .*?target=torch\.ops\.(\w+\.\w+)", text)
    where = f"{node[1]}: " if node else ""
    return InputError(f"The PyTorch model cannot be converted: {where}{last_line(chain[-1])}")


@contextmanager
def converting() -> Iterator[None]:
    try:
        yield
    except CompileError:
        raise
    except Exception as error:  # the exporters raise every kind
        raise_if_ours(error)
        raise failure(error) from error


def _with_names(model: onnx.ModelProto, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> onnx.ModelProto:
    """Both exporters were told to call the inputs neo_input_N. They drop those that are not used."""
    graph, used = model.graph, {value.name for value in model.graph.input}
    if len(graph.output) != len(outputs):
        raise ValueError(f"{len(graph.output)} outputs were converted, of {len(outputs)}")
    own = {*(spec.name for spec in inputs), *outputs}

    def rename(part: onnx.GraphProto) -> None:
        for node in part.node:
            for names in (node.input, node.output):
                names[:] = [f"neo_tensor/{name}" if name in own else name for name in names]
            for attribute in node.attribute:
                rename(attribute.g)
        for item in (*part.initializer, *part.input, *part.output):
            item.name = f"neo_tensor/{item.name}" if item.name in own else item.name

    rename(graph)
    if not any(entry.domain == "" for entry in model.opset_import):  # a graph of no nodes
        model.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    results = [value.name for value in graph.output]
    del graph.input[:], graph.output[:], graph.value_info[:]
    for number, spec in enumerate(inputs):
        code = element_code("float32" if spec.dtype == "bfloat16" else spec.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(spec.name, code, spec.shape))
        if (inner := f"neo_input_{number}") in used:
            graph.node.insert(0, onnx.helper.make_node("Identity", [spec.name], [inner], inner))
    for name, result in zip(outputs, results, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [result], [name], f"neo_result/{name}"))
        graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    return model


def _input_names(inputs: Sequence[TensorSpec]) -> list[str]:
    """Outputs keep the exporter's names: naming one that is also an input would rename that input."""
    return [f"neo_input_{i}" for i in range(len(inputs))]


class _Flattened(torch.nn.Module):
    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(flat_outputs(self.inner(*inputs)).values())


def from_script(
    module: Any, examples: Sequence[Any], inputs: Sequence[TensorSpec], outputs: Sequence[str]
) -> onnx.ModelProto:
    """Translates the TorchScript graph itself, so free dimensions and branches stay as they are."""
    refuse_lost_writes(module)
    free = {
        f"neo_input_{i}": {axis: f"size_{i}_{axis}" for axis, n in enumerate(spec.shape) if isinstance(n, str)}
        for i, spec in enumerate(inputs)
    }
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), our_conversions(OPSET):
        if "Dict" in str(module.forward.schema.returns[0].type):
            # The exporter takes no dicts. Tracing a call to TorchScript keeps that call whole, branches included.
            module = torch.jit.trace(_Flattened(module).eval(), tuple(examples), strict=False, check_trace=False)
        settings = {"dynamo": False, "opset_version": OPSET, "do_constant_folding": False, "dynamic_axes": free}
        torch.onnx.export(module, tuple(examples), file, **settings, input_names=_input_names(inputs))
    return _with_names(onnx.ModelProto.FromString(file.getvalue()), inputs, outputs)


def from_program(program: Any, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> onnx.ModelProto:
    refuse_mistranslated(program)
    pin_attention_layout(program)
    with warnings.catch_warnings(action="ignore"):
        exported = _core.export(
            program, registry=registry(OPSET), optimize=False, verbose=False, input_names=_input_names(inputs)
        )
    model = exported.model_proto
    name_layers(model)
    return _with_names(model, inputs, outputs)


def retrace(module: Any, examples: Sequence[Any]) -> Any:
    """Records one run's operators as an exported program. A branch on data raises; it is never baked in."""
    from torch.fx.experimental.proxy_tensor import make_fx

    refuse_unseen_reads(module)
    with torch.no_grad(), torch.jit.optimized_execution(False), torch.backends.mkldnn.flags(enabled=False):
        traced = make_fx(
            lambda *args: tuple(flat_outputs(module(*args)).values()),
            DECOMPOSITIONS,
            _error_on_data_dependent_ops=False,
        )(*examples)
        refuse_traced_reads(traced.graph)
        traced.graph.eliminate_dead_code()
        traced.recompile()
        return torch.export.export(traced, tuple(examples))
