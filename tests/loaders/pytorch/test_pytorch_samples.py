"""PyTorch runs a model on the user's samples while converting it. None of their values may stay in the result."""

import numpy as np
import pytest
import torch
from torch import nn

from compiler import pipeline
from compiler.errors import InputError
from compiler.loaders.pytorch.to_onnx import retrace
from compiler.request.job import Job

pytestmark = pytest.mark.filterwarnings("ignore")


class Ranking(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(7, 4)

    def forward(self, ids, amounts):
        scores = self.users(ids % 7) * amounts
        if amounts.max() > 5:
            scores = scores / float(amounts.max())
        return {"scores": scores}


class Retraced(nn.Module):
    """The TorchScript exporter has no `xlogy`."""

    def forward(self, ids, amounts):
        scores = amounts.clone()
        scores[:, :2] = torch.xlogy(amounts[:, :2], (ids % 7)[:, None] + 1)
        return scores


def files_compiled_with(path, samples, folder):
    folder.mkdir()
    np.savez(folder / "samples.npz", *samples)
    job = Job.create(path, sample_inputs=folder / "samples.npz")
    pipeline.compile_job(job, folder, lambda *progress: None)
    return {file.name: file.read_bytes() for file in (folder / "artifact").iterdir()}


@pytest.mark.parametrize(("module", "form"), [(Ranking, "script"), (Retraced, "trace"), (Retraced, "export")])
def test_the_code_and_weights_do_not_depend_on_the_samples(tmp_path, module, form):
    path, inputs = tmp_path / "model.pt", (torch.arange(3), torch.ones(3, 4))
    if form == "export":
        with path.open("wb") as file:
            torch.export.save(torch.export.export(module(), inputs), file)
    else:
        (torch.jit.script(module()) if form == "script" else torch.jit.trace(module(), inputs)).save(path)
    secret = np.full(3, 987_654_321), np.full((3, 4), 1234.567, "f4")
    first = files_compiled_with(path, secret, tmp_path / "first")
    second = files_compiled_with(path, (np.arange(3), np.ones((3, 4), "f4")), tmp_path / "second")
    for name in ("compiled.so", "compiled.params"):
        assert first[name] == second[name], name
    for name, content in first.items():
        for trace in (b"987654321", b"1234.56", *(x.flat[0].tobytes() for x in secret)):
            assert trace not in content, name


def as_a_list(x):
    values: list[int] = x.tolist()
    return x + values[0]


def as_a_count_of_selected_elements(x):
    return x + x[x > 1].numel()


def as_places_to_split_at(x):
    return torch.tensor_split(x, x[:2])[0]


def through_a_view(x):
    copy = torch.zeros(4, dtype=torch.int64)
    copy[:2] = x[:2]
    return x + int(copy.max())


@pytest.mark.parametrize("read", [as_a_list, as_a_count_of_selected_elements, as_places_to_split_at, through_a_view])
def test_retracing_refuses_to_read_a_value(read):
    with pytest.raises(InputError, match=r"the values of its data \((aten|prim)\."):
        retrace(torch.jit.script(read), [torch.arange(1, 5)])
