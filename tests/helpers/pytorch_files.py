"""Saves a PyTorch module as each kind of file, and compiles it."""

import torch

from graphs import compile_file

FORMS = ["trace", "script", "export"]


def compile_module(module, inputs, form, folder, free=(0,), **options):
    """Returns the loaded artifact and the pipeline's result. The axes in `free` are free in every input."""
    path = folder / "model.pt"
    if form == "export":
        axes = [dict.fromkeys(free, torch.export.Dim.AUTO) for _ in inputs]
        with path.open("wb") as file:
            torch.export.save(torch.export.export(module.eval(), inputs, dynamic_shapes=axes), file)
        return compile_file(path, **options)
    (torch.jit.trace(module.eval(), inputs, strict=False) if form == "trace" else torch.jit.script(module)).save(path)
    config = {
        f"input{i}": {
            "shape": [-1 if axis in free else n for axis, n in enumerate(x.shape)],
            "dtype": x.numpy().dtype.name,
        }
        for i, x in enumerate(inputs)
    }
    return compile_file(path, input_shape=config, **options)
