"""What a loader hands to the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compiler.artifact.metadata import Generation, Image, Signature, Text
from compiler.artifact.signature import TensorSpec
from compiler.ir.sizes import SizeRule
from compiler.request.compiler_options import CompilerOptions

if TYPE_CHECKING:
    import numpy as np
    import onnx

    from compiler.ir.search import Search
    from compiler.ir.transformer import Transformer


@dataclass(frozen=True)
class Reference:
    """The source library, running the source model on one thread."""

    name: str
    run: Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]
    # For a quantised model: the library's other kernels, whose disagreement sets how closely we must agree.
    variants: Sequence[Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]] = ()


@dataclass(frozen=True)
class LoadSettings:
    options: CompilerOptions = field(default_factory=CompilerOptions)
    trusted: bool = False
    sample_inputs: Path | None = None


@dataclass(frozen=True)
class Offsets:
    """Describes an input that says where each group starts in a list."""

    of: str | None  # the input that holds the list, if one does
    ends_too: bool  # the last offset is the list's length


@dataclass(frozen=True)
class Tokenizer:
    content: str  # of a tokenizer.json
    use: Text | None  # None where the artifact only carries it, and its outputs are not answers for a whole text


@dataclass(frozen=True)
class SourceModel:
    graph: onnx.ModelProto
    folder: Path  # of the graph's external data
    inputs: list[TensorSpec]
    files: list[Path]  # those that the model was read from
    open_reference: Callable[[], Reference]
    notes: list[str] = field(default_factory=list)
    details: dict[str, dict[str, Any]] = field(default_factory=dict)  # more metadata, by input or output name
    alternative: Callable[[], SourceModel] | None = None  # another conversion, should this graph not import
    make_rows: Callable[[np.random.Generator, int], np.ndarray] | None = None  # that suit a tabular model
    entries: Mapping[str, SourceModel] = field(default_factory=dict)  # the model's other forms, such as for float64
    size_rules: Sequence[SizeRule] = ()  # where the graph is right for only some of the inputs' sizes
    usual_sizes: Mapping[str, int] = field(default_factory=dict)  # of free dimensions, as the model was trained
    squeezed_axes: Mapping[str, list[int]] = field(default_factory=dict)  # those that each output lacks when they are 1
    broadcasts_free: bool = False  # it is the form for runs in which a free dimension of 1 is broadcast
    offsets: Mapping[str, Offsets] = field(default_factory=dict)  # by the name of the input
    tokenizer: Tokenizer | None = None
    image: Image | None = None
    scratch: object = None  # a temporary folder that must last as long as this

    def amended(self, change: Callable[[SourceModel], SourceModel]) -> SourceModel:
        """With a change that holds for whichever conversion is used."""
        other = self.alternative
        return replace(change(self), alternative=None if other is None else lambda: other().amended(change))

    @property
    def optional_columns(self) -> int:
        """How many columns at the end of a table are flags for its `float32_groups`."""
        return sum(len(details.get("float32_groups", ())) for details in self.details.values())


@dataclass(frozen=True)
class ScoredText:
    """A fixed input and target, with the source library's logits for each of the target's tokens."""

    input: np.ndarray  # ids, or samples
    start: Sequence[int]  # the tokens before the target in a decoder that has an encoder
    target: Sequence[int]
    logits: np.ndarray


@dataclass(frozen=True)
class SourceGenerator:
    """A model that generates text. It is read from its configuration and weights, and not traced."""

    network: Transformer
    search: Search
    settings: Generation
    files: list[Path]
    library: str  # with its version
    score_texts: Callable[[], list[ScoredText]]
    tokenizer: Tokenizer | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def signature(self) -> Signature:
        """One input and its result. The entries' own tensors concern only the runtime."""
        audio, ids = TensorSpec("audio", "float32", ("samples",)), TensorSpec("input_ids", "int32", ("tokens",))
        output = TensorSpec("output_ids", "int32", ("new_tokens",))
        return Signature(Inputs=[(audio if self.network.speech else ids).to_json()], Outputs=[output.to_json()])
