"""Our conversions of PyTorch's operators leave ordinary models in the forms that the passes and the row proof know."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

from graphs import assert_same, computing_steps, watching_builds
from pytorch_files import compile_module

pytestmark = pytest.mark.filterwarnings("ignore")


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.project, self.mix = nn.Embedding(20, 32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.norm = nn.LayerNorm(32)
        self.feed_forward = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, ids, present):
        x = self.words(ids)
        q, k, v = self.project(self.norm(x)).view(ids.size(0), ids.size(1), 3, 4, 8).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(q, k, v, present[:, None, None] > 0)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return functional.normalize((x + self.feed_forward(x)).mean(1))


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16), nn.ReLU6(), nn.Conv2d(16, 32, 1), nn.SiLU()),
        *(nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5), nn.Softmax(1)),
    )


def optimised_steps(module, inputs, form, folder):
    with watching_builds() as builds:
        model, result = compile_module(module, inputs, form, folder)
    assert result.metadata["Rows"] == {"Independent": True}
    with torch.no_grad():
        assert_same(["result"], model.run([x.numpy() for x in inputs]), [module(*inputs).numpy()])
    return computing_steps(builds[0])


@pytest.mark.parametrize("form", ["trace", "export"])
def test_a_transformer(tmp_path, form):
    torch.manual_seed(0)
    inputs = torch.randint(20, (3, 6)), torch.randint(2, (3, 6))
    steps = optimised_steps(Transformer(), inputs, form, tmp_path)
    kinds = Counter(kind for kind, _ in steps)
    assert (kinds["Chain"], kinds["Normalize"], kinds["MatMul"], kinds["Softmax"]) == (1, 2, 4, 0)
    assert [kind for kind, formula in steps if "erf" in formula] == ["MatMul"]


@pytest.mark.parametrize("form", ["trace", "export"])
def test_a_convolutional_network(tmp_path, form):
    torch.manual_seed(0)
    steps = optimised_steps(convolutional(), (torch.randn(2, 3, 20, 20),), form, tmp_path)
    assert [kind for kind, _ in steps] == ["Conv", "Pool", "Conv", "Conv", "Pool", "Reduce", "MatMul", "Softmax"]
