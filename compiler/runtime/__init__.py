"""Loads and runs a neo-compile artifact. It needs only numpy, and Python 3.7 or later.

    from neo_runtime import Model
    outputs = Model("path/to/artifact").run({"input": array})

    from neo_runtime import Generator  # for a model that generates text
    results = Generator("path/to/artifact").generate(["some text"])

`python neo_runtime.py --self-test` repeats, on this device, the check that was made when compiling.
"""

from compiler.runtime.failures import ModelError, Status
from compiler.runtime.generator import Generator, Result
from compiler.runtime.model import Model

__all__ = ["Generator", "Model", "ModelError", "Result", "Status"]

# Each imports only earlier ones. Artifacts and exported Triton models carry copies of them.
MODULES = (
    *("failures.py", "library.py", "names.py", "categories.py", "frames.py", "tables.py", "small_calls.py"),
    *("files.py", "loaded.py", "model.py", "search_options.py", "tokenising.py", "generator.py", "self_test.py"),
)
