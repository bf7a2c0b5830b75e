"""What every loader has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from compiler.errors import CompileError, InputError, first_line
from compiler.loaders.detect import list_names, looks_like, other_framework_hint
from compiler.loaders.source import LoadSettings, SourceGenerator, SourceModel
from compiler.request.frameworks import TITLES, Framework
from compiler.request.input_config import InputConfig, read_config
from compiler.request.job import PathLike
from compiler.system.blame import raise_if_ours

_HANDLERS = "inference.py"


class AbstractModelLoader(ABC):
    """Call `load_model()`, then read `model_objects`, `metadata` and `aux_files`."""

    framework: ClassVar[Framework]

    def __init__(self, model_artifacts: Iterable[PathLike], data_shape: Any = None) -> None:
        self._files = [path for path in map(Path, model_artifacts) if not path.name.startswith("._")]
        self._config = data_shape if isinstance(data_shape, InputConfig) else read_config(data_shape)
        self._settings = LoadSettings()
        self.model_objects: Any = None  # the TVM module
        self.metadata: dict[str, Any] = {}
        self.aux_files: list[Path] = []  # those given that are not part of the model

    def load_model(self) -> None:
        source = self._read()
        if isinstance(source, SourceGenerator):
            raise InputError("A model that generates text has no Relax module. Compile it with compile_model.")
        from compiler.importer.source_model import import_source

        source, self.model_objects, graph = import_source(source)
        self.metadata = dict(graph.signature(source.details))
        self.aux_files = [path for path in self._files if path not in source.files]

    @abstractmethod
    def _read(self) -> SourceModel | SourceGenerator:
        """Finds the model among the files, and converts it. It needs no TVM."""

    def _with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self._files if path.name.lower().endswith(suffixes)]

    def _only(self, found: list[Path], kind: str) -> Path:
        title = TITLES[self.framework]
        if len(found) > 1:
            raise InputError(f"Exactly one {kind} file is allowed for {title} models; found {list_names(found)}.")
        if not found:
            hint = other_framework_hint(self._files, self.framework)
            raise InputError(f"No model file found for {title}: no {kind} file among {list_names(self._files)}.{hint}")
        return found[0]

    def _only_file(self, *suffixes: str) -> Path:
        """The file with one of these suffixes or, failing that, with this framework's content."""
        found = self._with_suffix(*suffixes) or [path for path in self._files if looks_like(path) is self.framework]
        return self._only(found, " or ".join(suffixes))

    @contextmanager
    def _loading(self, path: Path, parsing: bool = True) -> Iterator[None]:
        """Reports a failure against the file, unless it is ours. `parsing` is as for `raise_if_ours`."""
        try:
            yield
        except CompileError:
            raise
        except Exception as error:
            raise_if_ours(error, parsing)
            title = TITLES[self.framework]
            raise InputError(f"Framework cannot load the {title} model {path.name!r}: {first_line(error)}") from error

    def _require_trust(self, what: str) -> None:
        if not self._settings.trusted:
            raise InputError(f"The model holds {what}. If you trust its author, pass --trust-model.")


def _handler_notes(files: Iterable[Path]) -> list[str]:
    """SageMaker's containers run this script around the model, so its answers may not be the model's own."""
    found = [path for path in files if path.name == _HANDLERS]
    scripts = {f"code/{_HANDLERS}" if path.parent.name == "code" else _HANDLERS for path in found}
    advice = "The artifact holds only the model, so its callers must do what that script does to inputs and outputs."
    return [f"{script} was not compiled. {advice}" for script in sorted(scripts)]


def read_source(loader: AbstractModelLoader, settings: LoadSettings) -> SourceModel | SourceGenerator:
    """For the pipeline, which imports as a stage of its own."""
    loader._settings = settings
    source = loader._read()
    notes = _handler_notes(loader._files)
    if isinstance(source, SourceGenerator):
        return replace(source, notes=[*source.notes, *notes])
    return source.amended(lambda each: replace(each, notes=[*each.notes, *notes]))
