"""Compiled PyTorch operators on hard values, against the eager module, for each kind of file."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from compiler.errors import InputError
from graphs import computing_steps, watching_builds
from pytorch_files import FORMS, compile_module

pytestmark = pytest.mark.filterwarnings("ignore")


def compiled(*arguments, **options):
    return compile_module(*arguments, **options)[0]


def assert_exact(model, module, *inputs, atol=1e-37):
    """Each element is judged by its own size."""
    with torch.no_grad():
        expected = module(*inputs)
    for (name, theirs), ours in zip(expected.items(), model.run([x.numpy() for x in inputs]), strict=True):
        if theirs.is_floating_point():
            np.testing.assert_allclose(ours, theirs.numpy(), 2e-5, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs.numpy(), err_msg=name, strict=True)


def every_pair(first, second, dtype):
    return tuple(torch.tensor(column, dtype=dtype) for column in zip(*itertools.product(first, second), strict=True))


class Integers(nn.Module):
    def forward(self, a, b):
        divisor = torch.where(b == 0, 5, b)
        return {
            "floor": a // divisor,
            "by a constant": a // 7,
            "by a negative constant": torch.div(a, -60, rounding_mode="floor"),
            "trunc": torch.div(a, divisor, rounding_mode="trunc"),
            "remainder": a % divisor,
            "fmod": torch.fmod(a, divisor),
            "right": a >> b,
            "right by a constant": a >> 1,
            "left": a << b,
            "left by a constant": a << 3,
            "cube": a**3,
            "power": (a % 7 - 3) ** (b % 20),
            "ratio": a / divisor,
            "clamped": a.clamp(-2.5, 2.5),
            "any": torch.stack([a, -a], 1).any(1),
            "all": torch.stack([a, b], 1).all(1),
            "total": a.cumsum(0),
        }


@pytest.mark.parametrize(("form", "dtype"), [*((form, torch.int64) for form in FORMS), ("trace", torch.int32)])
def test_large_and_negative_integers(tmp_path, form, dtype):
    limits = torch.iinfo(dtype)
    values = [0, 1, -1, 7, -8, -13, 60, 2**24 + 1, 1_700_000_099, -1_700_000_041, limits.max, limits.min + 1]
    inputs = every_pair(values, [*values, 2, 31, 32, 62, 63, 64], dtype)
    model = compiled(Integers(), inputs, form, tmp_path)
    assert_exact(model, Integers(), *inputs)
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(limits.min + 1, limits.max, (2, 999), dtype=dtype, generator=generator)
    assert_exact(model, Integers(), a, b >> torch.arange(999, dtype=dtype) % limits.bits)


class Floats(nn.Module):
    def forward(self, x, y):
        return {
            "atan2": torch.atan2(x, y),
            "logaddexp": torch.logaddexp(x, y),
            "logsigmoid": functional.logsigmoid(x),
            "softplus": functional.softplus(x),
            "elu": functional.elu(x),
            "log1p": torch.log1p(x),
            "expm1": torch.expm1(x),
            "erfc": torch.erfc(x),
            "floor": x // y,
            "trunc": torch.div(x, y, rounding_mode="trunc"),
            "remainder": x % y,
            "sign": x.sign(),
            "copysign": torch.copysign(x, y),
            "any": torch.stack([x, -x], 1).any(1),
        }


@pytest.mark.parametrize("form", FORMS)
def test_zeros_and_extremes(tmp_path, form):
    sizes = [0.0, 1e-12, 3e-8, 1e-4, 0.1, 0.5, 1.0, 6.0, 19.0, 80.0, 120.0, 1e4, 3e9, math.inf]
    values = [*sizes, *(-size for size in sizes), math.nan]
    inputs = every_pair(values, values, torch.float32)
    assert_exact(compiled(Floats(), inputs, form, tmp_path), Floats(), *inputs)


class Losses(nn.Module):
    def forward(self, logits, classes):
        targets = (logits.flip(1) > 0).float()
        return {
            "classes": functional.cross_entropy(logits, classes, reduction="none", ignore_index=-1),
            "smoothed": functional.cross_entropy(logits, classes, ignore_index=-1, label_smoothing=0.1),
            "shares": functional.cross_entropy(logits, targets, reduction="none"),
            "logits": functional.binary_cross_entropy_with_logits(logits, targets, reduction="none"),
            "binary": functional.binary_cross_entropy((logits / 100).clamp(0, 1), targets, reduction="none"),
        }


@pytest.mark.parametrize("form", FORMS)
def test_cross_entropy_of_large_logits(tmp_path, form):
    logits = torch.tensor([[200, -200, 0], [-1e4, 30, 1e4], [0, 0, 0], [95, 120, -120.0]])
    inputs = logits, torch.tensor([1, 0, -1, 2])
    assert_exact(compiled(Losses(), inputs, form, tmp_path), Losses(), *inputs, atol=1e-6)


class Sorting(nn.Module):
    def forward(self, x):
        rising, order = x.sort(stable=True, dim=1)
        falling, reverse = x.sort(stable=True, dim=1, descending=True)
        return {
            "top": x.topk(3).values,
            "bottom": x.topk(35, largest=False).values,
            "rising": rising,
            "order": order,
            "falling": falling,
            "reverse": reverse,
            "ranks": x.argsort(stable=True, dim=-1),
        }


@pytest.mark.parametrize("form", FORMS)
def test_nan_sorts_last(tmp_path, form):
    pool = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 2.5], "f4")
    x = torch.from_numpy(np.random.default_rng(0).choice(pool, (50, 41)))
    assert_exact(compiled(Sorting(), (x,), form, tmp_path), Sorting(), x)


class Attention(nn.Module):
    def __init__(self, additive):
        super().__init__()
        self.additive = additive
        self.norm, self.project = nn.LayerNorm(16), nn.Linear(16, 48)

    def forward(self, x, present):
        batch, length = present.shape
        q, k, v = (
            functional.gelu(self.project(self.norm(x))).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
        )
        mask = present[:, None, None] & torch.ones(length, length, dtype=torch.bool).tril()
        if self.additive:
            mask = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
        return {"attended": functional.scaled_dot_product_attention(q, k, v, mask)}


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_attention_over_a_hidden_row_is_zero_and_stays_fused(tmp_path, form, additive):
    torch.manual_seed(0)
    present = torch.arange(6) >= torch.tensor([[0], [2], [6]])  # whole, padded on the left, and all padding
    module, inputs = Attention(additive), (torch.randn(3, 6, 16), present)
    with watching_builds() as builds:
        model = compiled(module, inputs, form, tmp_path, free=(0, 1) if form == "export" else (0,))
    assert_exact(model, module, *inputs, atol=1e-6)
    steps = computing_steps(builds[0])
    assert {"Chain", "Normalize"} <= {kind for kind, _ in steps}
    assert any(kind == "MatMul" and "erf" in formula for kind, formula in steps)


class Returning(nn.Module):
    def forward(self, x):
        return x, x[: x.size(0) // 2], x[: x.size(0) >> 1]


@pytest.mark.parametrize("form", ["trace", "script"])
def test_an_input_returned_as_it_is_and_division_of_a_free_size(tmp_path, form):
    model = compiled(Returning(), (torch.ones(6),), form, tmp_path)
    assert [y.tolist() for y in model.run(np.arange(5, dtype="f4"))] == [[0, 1, 2, 3, 4], [0, 1], [0, 1]]


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.rfft(x)


@pytest.mark.parametrize("form", ["trace", "export"])
def test_a_complex_result_is_refused(tmp_path, form):
    with pytest.raises(InputError, match="view_as_real"):
        compiled(Spectrum(), (torch.ones(2, 8),), form, tmp_path)


class Assigning(nn.Module):
    def forward(self, x, rows):
        filled, copied, stacked, columns = x.clone(), x.clone(), x.clone(), x.clone()
        filled[rows] = 0.0
        copied[rows] = x[0]
        stacked[rows] = x[rows].flip(0)
        columns[:, rows] = -1.0
        return {"filled": filled, "copied": copied, "stacked": stacked, "columns": columns}


@pytest.mark.parametrize("form", FORMS)
def test_assignment_through_a_mask_of_rows(tmp_path, form):
    x = torch.arange(16.0).view(4, 4)
    model = compiled(Assigning(), (x, torch.tensor([True, False, True, True])), form, tmp_path, free=())
    for rows in ([False, True, True, False], [True] * 4, [False] * 4):
        assert_exact(model, Assigning(), x, torch.tensor(rows))
