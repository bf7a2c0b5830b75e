"""The machine code of a model's kernels, as assembly."""

import re
from dataclasses import replace
from unittest import mock

import pytest

from compiler.codegen import build
from compiler.kernels.gemm.product import Product
from compiler.kernels.interface import build_function
from compiler.targets import find_target
from graphs import Net, compile_here, quantised


def assembly(kind, model, target, folder, **options):
    """The first kernel of that kind at the target's own level, and its instructions."""
    row = find_target(target)
    with mock.patch.object(build, "generate", side_effect=StopIteration) as generate, pytest.raises(StopIteration):
        compile_here(model, folder, replace(row.for_cpu(row.cpu), gpu=None), **options)
    level = generate.call_args.args[0][0]
    kernel = next(it for it in level.programs[0].kernels() if isinstance(it, kind))
    cpu = level.target.cpu
    return kernel, build.compile_function(build_function(kernel, "kernel", cpu), cpu).inspect_source("asm")


def inner_loop(model, target, folder, **options):
    """The product's micro-kernel, and the loop of instructions that has the most multiply-adds."""
    kernel, listing = assembly(Product, model, target, folder, **options)
    loops = re.findall(r"(?m)^(\.?LBB\w+):.*\n((?:(?!\.?LBB).*\n)*?)\s+[bj][\w.]+\s+(?:\w+, )?\1\n", listing)
    busiest = max((body for _, body in loops), key=lambda body: len(re.findall("mla|madd|mul|dot|dp", body)))
    return kernel.tiling.micro_kernel, re.sub(r"(?m)^\s*\..*\n", "", busiest)


def deep_convolution(precision):
    """A model, with the options that compile it at that precision."""
    if precision == "int8":
        return quantised(128, 96), {}
    net = Net()
    model = net.model(net.Conv(net.input(1, 128, 56, 60), net.normal(96, 128, 3, 3), pads=[1] * 4, strides=[2, 2]))
    return model, {"precision": precision} if precision == "bfloat16" else {}
