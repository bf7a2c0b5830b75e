"""PyTorch files, against the eager module that they were made from."""

import os
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from compiler.errors import InputError
from compiler.loaders.pytorch.to_onnx import retrace
from graphs import assert_same, compile_file

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.ConvTranspose2d(8, 4, 2, 2)]
    module = nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module(torch.randn(4, 3, 8, 8) * 3)  # gives batch norm statistics
    return module


def saved(module, folder, name="model.pt"):
    module.save(folder / name)
    return folder / name


def agrees(model, module, *inputs):
    with torch.no_grad():
        expected = [y.numpy() for y in torch.utils._pytree.tree_leaves(module(*inputs))]
    assert_same(model.output_names, model.run([x.numpy() for x in inputs]), expected, rtol=1e-3)


def test_a_trace_needs_no_config(tmp_path):
    module, x = network().eval(), torch.randn(2, 3, 8, 8)
    model, result = compile_file(saved(torch.jit.trace(module, x), tmp_path, "model.pth"))
    assert result.metadata["Verification"]["Reference"].startswith("PyTorch")
    agrees(model, module, x)


def test_a_script_saved_in_training_mode_with_free_sizes(tmp_path):
    module = network()
    model, _ = compile_file(saved(torch.jit.script(module), tmp_path), input_shape={"image": [-1, 3, -1, -1]})
    assert model.input_names == ["image"]
    agrees(model, module.eval(), torch.randn(3, 3, 11, 6))


def test_a_trace_made_in_training_mode(tmp_path):
    x = torch.randn(4, 3, 8, 8)
    with pytest.raises(InputError, match=r"dropout.*model\.eval\(\)"):
        compile_file(saved(torch.jit.trace(network(), x, check_trace=False), tmp_path))
    module = network()[:3]
    model, result = compile_file(saved(torch.jit.trace(module, x), tmp_path))
    assert "training mode" in result.notes[0]
    agrees(model, module, x)


@pytest.mark.parametrize("layers", [slice(0, 3), slice(3, 4)])
def test_a_program_exported_in_training_mode(tmp_path, layers):
    torch.export.save(torch.export.export(network()[layers], (torch.randn(2, 3, 8, 8),)), tmp_path / "model.pt2")
    with pytest.raises(InputError, match=r"training mode.*model\.eval\(\)"):
        compile_file(tmp_path)


class Weighted(nn.Module):
    def forward(self, a, b, c, d, e, f, g, h, i, j, k):
        return sum(x * number for number, x in enumerate((a, b, c, d, e, f, g, h, i, j, k)))


@pytest.mark.parametrize("config", [[[2]] * 11, {name: [2] for name in sorted(f"input{i}" for i in range(11))}])
def test_input10_comes_after_input2(tmp_path, config):
    inputs = tuple(torch.randn(11, 2))
    model, _ = compile_file(saved(torch.jit.trace(Weighted(), inputs), tmp_path), input_shape=config)
    assert model.input_names == [f"input{i}" for i in range(11)]
    agrees(model, Weighted(), *inputs)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(50, 6), nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 4, batch_first=True)

    def forward(self, ids: torch.Tensor, scale: torch.Tensor) -> dict[str, torch.Tensor]:
        states, _ = self.lstm(self.words(ids))
        return {"tags": self.gru(states)[0] * torch.sqrt(scale.abs()), "states": states}


@pytest.mark.parametrize("form", ["trace", "script", "export"])
def test_integer_inputs_recurrent_layers_and_dict_outputs(tmp_path, form):
    module, inputs = Tagger().eval(), (torch.randint(50, (2, 7)), torch.randn(4))
    if form == "export":
        torch.export.save(torch.export.export(module, inputs), path := tmp_path / "model.pt2")
    else:
        path = saved(
            torch.jit.script(module) if form == "script" else torch.jit.trace(module, inputs, strict=False), tmp_path
        )
    config = {"ids": [2, 7], "scale": {"shape": [4], "dtype": "float32"}}
    model, _ = compile_file(path, input_shape=config)
    assert model.output_names == ["tags", "states"]
    agrees(model, module, *inputs)


class Nested(nn.Module):
    def forward(self, x):
        return x + 1, [x * 2, x.sum()]


def test_nested_outputs_and_the_dtype_option(tmp_path):
    path = saved(torch.jit.script(Nested()), tmp_path)
    model, _ = compile_file(path, input_shape=[[3]], compiler_options={"dtype": "long"})
    assert model.output_names == ["output_0", "output_1", "output_2"]
    agrees(model, Nested(), torch.tensor([1, 2, 3]))


def test_an_exported_program_with_a_free_batch(tmp_path):
    module = network().eval()
    program = torch.export.export(module, (torch.randn(2, 3, 8, 8),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    agrees(compile_file(tmp_path)[0], module, torch.randn(5, 3, 8, 8))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.post = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.pre = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True)
        self.attention = nn.MultiheadAttention(16, 4, batch_first=True)

    def forward(self, x):
        y = self.pre(self.post(x), src_key_padding_mask=torch.arange(5).expand(2, 5) > 2)
        return *self.attention(y, y, y), *y.chunk(3, 1)


def test_transformer_layers(tmp_path):
    module, x = Attending().eval(), torch.randn(2, 5, 16)
    with torch.no_grad():  # this records the fused operators
        path = saved(torch.jit.trace(module, x), tmp_path)
    agrees(compile_file(path)[0], module, x)


def test_a_graph_that_names_a_gpu(tmp_path):
    class OnGpu(nn.Module):
        def forward(self, x):
            return x + torch.ones(3, device=torch.device("cuda:0"))

    model, _ = compile_file(saved(torch.jit.script(OnGpu()), tmp_path), input_shape=[[3]])
    assert model.run(np.zeros(3))[0].tolist() == [1, 1, 1]


class SizeArithmetic(nn.Module):
    def forward(self, x):
        y = x.clone().view(x.size(0), x.size(1) // 2, 2, -1)
        y[..., :2] = y[..., :2].sigmoid()
        return nn.functional.adaptive_avg_pool2d(y, (2, 3)), y.cumsum(1)


def test_size_arithmetic_and_assignment_to_a_slice(tmp_path):
    x = torch.randn(2, 4, 7)
    agrees(compile_file(saved(torch.jit.trace(SizeArithmetic(), x), tmp_path))[0], SizeArithmetic(), x)


def test_retracing_refuses_a_branch_too():
    with pytest.raises(InputError, match="branches on"):
        retrace(torch.jit.script(Branching()), [torch.ones(4)])


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x + 1
        return x * 2


@pytest.mark.parametrize("shape", [[4], [-1]])
def test_a_branch_on_data_is_never_baked_in(tmp_path, shape):
    model, _ = compile_file(saved(torch.jit.script(Branching()), tmp_path), input_shape=[shape])
    for x in (torch.full([4], 3.0), torch.full([4], -3.0)):
        agrees(model, Branching(), x)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("what", ["state_dict", "pickled module"])
def test_weights_alone_get_advice(tmp_path, what, zipped):
    content = network().state_dict() if what == "state_dict" else network()
    torch.save(content, tmp_path / "model.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=f"{what}.*torch.jit.trace"):
        compile_file(tmp_path)


def test_a_wrong_config_speaks_of_pytorch(tmp_path):
    path = saved(torch.jit.trace(network().eval(), torch.randn(1, 3, 8, 8)), tmp_path)
    with pytest.raises(InputError, match=r"PyTorch cannot run .*\[1, 4, 8, 8\].*traced with \[1, 3, 8, 8\]"):
        compile_file(path, input_shape=[[1, 4, 8, 8]])
    with pytest.raises(InputError, match=r"takes 1 input.*gives 2"):
        compile_file(path, input_shape=[[1], [1]])
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="Framework cannot load the PyTorch model"):
        compile_file(path)


def test_a_pickle_in_an_exported_program_does_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.export.save(torch.export.export(nn.ReLU(), (torch.ones(1),)), tmp_path / "clean")
    torch.save(Payload(), tmp_path / "payload")
    with zipfile.ZipFile(tmp_path / "clean") as clean, zipfile.ZipFile(tmp_path / "model.pt2", "w") as bundle:
        for name in clean.namelist():
            bundle.writestr(name, (tmp_path / "payload").read_bytes() if "sample_inputs" in name else clean.read(name))
    with pytest.raises(InputError, match=r"mkdir.*--trust-model"):
        compile_file(tmp_path / "model.pt2")
    assert not (tmp_path / "ran").exists()
