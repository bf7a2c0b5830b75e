"""Layers that PyTorch's own exporters fail on, with free sizes, against the eager module."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from commands import neo, pack
from compiler.errors import InputError
from compiler.loaders.pytorch.vision_operators import define_vision_operators
from compiler.runtime import Model, ModelError
from graphs import assert_same, compile_file
from sweeps.huggingface_models import small_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Calling(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


def compiled(module, examples, shapes, folder, form="traced"):
    with torch.no_grad():
        saved = torch.jit.script(module.eval()) if form == "scripted" else torch.jit.trace(module.eval(), examples)
    saved.save(folder / "model.pt")
    specs = ({"shape": shape, "dtype": x.numpy().dtype.name} for shape, x in zip(shapes, examples, strict=True))
    return compile_file(folder / "model.pt", input_shape={f"input{i}": spec for i, spec in enumerate(specs)})[0]


def agrees(model, module, *inputs, rtol=1e-3):
    with torch.no_grad():
        expected = [
            y.float().numpy() if y.is_floating_point() else y.numpy()
            for y in torch.utils._pytree.tree_leaves(module(*inputs))
        ]
    assert_same(model.output_names, model.run([x.numpy() for x in inputs]), expected, rtol)


def padding(*lengths, total=None):
    return torch.arange(total or max(lengths)) >= torch.tensor(lengths)[:, None]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, x, hidden):
        return self.layers(x, src_key_padding_mask=hidden)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Transformer(8, 2, 1, 1, 16)

    def forward(self, source, target):
        later = torch.full((target.size(0), target.size(0)), -torch.inf).triu(1)
        return self.layers(source, target, tgt_mask=later)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x, hidden):
        return self.layer(x, x, x, key_padding_mask=hidden)


@pytest.mark.parametrize("form", ["traced", "scripted"])
@pytest.mark.parametrize("kind", [Encoder, Attention])
def test_attention_with_a_padding_mask(kind, form, tmp_path):
    module = kind()
    model = compiled(module, (torch.randn(2, 5, 8), padding(5, 3)), [["n", "t", 8], ["n", "t"]], tmp_path, form)
    agrees(model, module, torch.randn(3, 9, 8), padding(2, 7, 4, total=9))
    agrees(model, module, torch.randn(1, 1, 8), padding(1))
    calls = model._profile([np.ones((1, 2, 8), "f4"), np.zeros((1, 2), bool)], 1)
    assert ("layers.1/" if kind is Encoder else "layer/") in " ".join(call[0] for call in calls)
    if form == "scripted":  # a trace has recorded that all padding comes last
        agrees(model, module, torch.randn(2, 4, 8), padding(4, 2).flip(1))


@pytest.mark.parametrize("form", ["traced", "scripted"])
def test_a_whole_transformer_with_a_causal_mask(form, tmp_path):
    module = Translator()
    model = compiled(
        module, (torch.randn(5, 2, 8), torch.randn(4, 2, 8)), [["s", "n", 8], ["t", "n", 8]], tmp_path, form
    )
    agrees(model, module, torch.randn(3, 4, 8), torch.randn(11, 4, 8))


def packed(layer, x, lengths):
    outputs, last = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return *rnn.pad_packed_sequence(outputs, padding_value=-2.0), last


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bidirectional=True),
        lambda: nn.GRU(3, 4, bias=False),
        lambda: nn.RNN(3, 4, nonlinearity="relu", bidirectional=True),
    ],
)
def test_packed_sequences(make, tmp_path):
    module = Calling(packed, make())
    model = compiled(module, (torch.randn(2, 5, 3), torch.tensor([3, 5])), [["n", "t", 3], ["n"]], tmp_path)
    agrees(model, module, torch.randn(4, 9, 3), torch.tensor([2, 7, 1, 7]))


@pytest.mark.parametrize(
    "settings", [{"mode": "sum"}, {"mode": "mean", "padding_idx": 2}, {"mode": "max", "include_last_offset": True}]
)
def test_embedding_bags(settings, tmp_path):
    module = Calling(lambda bag, *inputs: bag(*inputs), nn.EmbeddingBag(9, 4, **settings))
    model = compiled(module, (torch.arange(6), torch.tensor([0, 2, 6])), [["ids"], ["bags"]], tmp_path)
    agrees(model, module, torch.tensor([2, 8, 2, 0, 5, 5, 1]), torch.tensor([0, 0, 1, 4, 4, 7]))


def test_spectra_uneven_pooling_and_squeezing(tmp_path):
    def forward(_, x):
        spectrum = torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs()
        return nn.functional.adaptive_avg_pool2d(spectrum[:, None], (4, 3)), spectrum.mean((1, 2))[:, None].squeeze()

    module = Calling(forward)
    model = compiled(module, (torch.randn(2, 64),), [["n", "samples"]], tmp_path)
    agrees(model, module, torch.randn(3, 103))
    agrees(model, module, torch.randn(1, 40))


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_every_form_of_squeeze_on_free_dimensions(form, tmp_path):
    module = Calling(lambda _, x: (x.squeeze().sigmoid(), x.squeeze(0), x.squeeze((-1, 1)), x.squeeze().reshape(-1)))
    x = torch.randn(2, 1, 3)
    if form == "traced":
        model = compiled(module, (x,), [["n", 1, "m"]], tmp_path)
    else:
        free = dict.fromkeys((0, 2), torch.export.Dim.DYNAMIC)
        torch.export.save(torch.export.export(module, (x,), dynamic_shapes=((free,),)), tmp_path / "model.pt2")
        model, _ = compile_file(tmp_path / "model.pt2")
    for shape in [(1, 1, 1), (1, 1, 4), (4, 1, 1), (3, 1, 2)]:
        agrees(model, module, torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_dynamic_quantisation(dtype, tmp_path):
    layers = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 4, bias=False))
    module = torch.ao.quantization.quantize_dynamic(layers, dtype=dtype)
    model = compiled(module, (torch.randn(2, 3, 16),), [["n", 3, 16]], tmp_path)
    for scale in (1, 1e-4, 0):
        agrees(model, module, torch.randn(4, 3, 16) * scale)
    assert model.metadata["Rows"]["Independent"] == (dtype == torch.float16)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LSTM(4, 6, batch_first=True, bidirectional=True)
        self.second = nn.GRU(12, 5, num_layers=2)

    def forward(self, x):
        steps, (_, cells) = self.first(x)
        return cells, *self.second(steps.transpose(0, 1))


@pytest.mark.parametrize(("dtype", "form"), [(torch.qint8, "traced"), (torch.float16, "scripted")])
def test_dynamically_quantised_recurrent_layers(dtype, form, tmp_path):
    module = torch.ao.quantization.quantize_dynamic(Recurrent(), dtype=dtype)
    model = compiled(module, (torch.randn(2, 3, 4),), [["n", "t", 4]], tmp_path, form)
    for shape in (1, 1, 4), (3, 9, 4):
        agrees(model, module, torch.randn(shape))


def test_static_quantisation(tmp_path):
    quantising = torch.ao.quantization
    module = quantising.QuantWrapper(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))
    ).eval()
    module.qconfig = quantising.get_default_qconfig("x86")
    quantising.prepare(module, inplace=True)(x := torch.randn(8, 3, 8, 8))
    model = compiled(quantising.convert(module, inplace=True), (x[:2],), [["n", 3, 8, 8]], tmp_path)
    np.testing.assert_allclose(model.run(x.numpy())[0], module(x), atol=2.01 * module.module[3].scale)


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_bfloat16_weights_are_stored_narrow_and_computed_wide(form, tmp_path):
    module = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()).bfloat16().eval()
    x = torch.randn(2, 256)
    if form == "traced":
        torch.jit.trace(module, x.bfloat16()).save(path := tmp_path / "model.pt")
    else:
        torch.export.save(torch.export.export(module, (x.bfloat16(),)), path := tmp_path / "model.pt2")
    model, result = compile_file(path, input_shape=[[2, 256]])
    assert result.sizes["Weights"] < 3 * 256 * 256 and "bfloat16" in result.notes[0]
    agrees(model, module.float(), x)


def test_torchvisions_operators_without_torchvision(tmp_path):
    define_vision_operators()

    def forward(_, image, boxes, scores):
        kept = torch.ops.torchvision.nms(boxes, scores, 0.4)
        regions = nn.functional.pad(boxes[kept], [1, 0])
        return kept, torch.ops.torchvision.roi_align(image, regions, 0.5, 2, 3, -1, True)

    boxes = torch.tensor([[0, 0, 8, 8], [1, 1, 8, 8], [9, 2, 15, 7.5], [8, 8, 0, 0], [-3, 4, 5, 30]])
    inputs = (torch.randn(1, 2, 7, 9), boxes, torch.tensor([0.5, 0.9, -1.0, 0.7, 0.1]))
    module = Calling(forward)
    model = compiled(module, inputs, [[1, 2, 7, 9], ["n", 4], ["n"]], tmp_path)
    assert model.run([x.numpy() for x in inputs])[0].tolist() == [1, 3, 4, 2]
    agrees(model, module, *inputs)


def test_an_export_that_returns_a_model_output(tmp_path):
    module, ids = small_model("T5EncoderModel"), torch.randint(100, (2, 7))
    free = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim("length", max=30)},)
    torch.export.save(torch.export.export(module, (ids,), dynamic_shapes=free), tmp_path / "model.pt2")
    done = neo("compile", tmp_path / "model.pt2", "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    model = Model(next((tmp_path / "out").glob("*.tar.gz")))
    assert model.output_names == ["last_hidden_state"]
    assert model.metadata["Model"]["Inputs"][0]["dimension_names"] == ["batch", "sequence"]
    agrees(model, module, torch.randint(100, (3, 20)))
    with pytest.raises(ModelError, match="`input_ids` has 31 tokens, and the model takes up to 30"):
        model.run(np.ones((1, 31), "i8"))


class ByParity(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] % 2 else x * 3


def test_sizes_that_an_export_ruled_out_are_refused(tmp_path):
    program = torch.export.export(ByParity(), (torch.ones(5),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "model.pt2")
    model, _ = compile_file(tmp_path / "model.pt2")
    assert model.run(np.ones(7, "f4"))[0].tolist() == [2] * 7
    with pytest.raises(ModelError, match="the sizes for which PyTorch exported it"):
        model.run(np.ones(4, "f4"))


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total[:2] += x[:2]
        return x + self.total


@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_state_is_refused_with_the_way_out(form, tmp_path):
    if form == "scripted":
        torch.jit.script(Running()).save(path := tmp_path / "model.pt")
    else:
        torch.export.save(torch.export.export(Running(), (torch.ones(3),)), path := tmp_path / "model.pt2")
    with pytest.raises(InputError, match=r"keeps state between calls, in 'total'.*an argument of forward"):
        compile_file(path, input_shape=[[3]])


def test_a_state_dict_compiles_through_model_fn_only_with_trust(tmp_path):
    module = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Dropout(), nn.AdaptiveAvgPool1d(4)).eval()
    torch.save(module.state_dict(), weights := io.BytesIO())
    files = {
        "model.pth": weights.getvalue(),
        "code/net.py": b"from torch import nn\n"
        b"NET = nn.Sequential(nn.Conv1d(2, 3, 3), nn.Dropout(), nn.AdaptiveAvgPool1d(4))",
        "code/inference.py": b"import torch\nfrom net import NET\ndef model_fn(folder):\n"
        b"    NET.load_state_dict(torch.load(folder + '/model.pth'))\n    return NET",
    }
    arguments = [
        "compile",
        pack(tmp_path / "m.tar.gz", files),
        "-o",
        tmp_path / "out",
        "--input-shape",
        "[[-1, 2, -1]]",
    ]
    assert "model_fn in inference.py. If you trust its author, pass --trust-model" in neo(*arguments).stderr
    done = neo(*arguments, "--trust-model")
    assert done.returncode == 0, done.stderr
    agrees(Model(next((tmp_path / "out").glob("*.tar.gz"))), module, torch.randn(3, 2, 17))
