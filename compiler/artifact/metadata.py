"""The records of compiled.meta, which `docs/artifact.md` describes. At run time each is the plain dict of its JSON."""

from __future__ import annotations

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

Mode: TypeAlias = Literal["native", "emulated", "host-twin", "skipped"]


class Requirements(TypedDict):
    TargetDevice: str
    TargetDeviceType: str
    System: str
    Architecture: str
    VectorInstructions: str
    CpuFeatures: list[str]
    Levels: NotRequired[dict[str, list[str]]]  # each one's features, the best first; format 1 has none


class Signature(TypedDict):
    """Each tensor is a `TensorSpec` as JSON, with whatever its framework adds."""

    Inputs: list[dict[str, Any]]
    Outputs: list[dict[str, Any]]


class Rows(TypedDict):
    Independent: bool
    Reason: NotRequired[str]


class Compilation(TypedDict):
    CreatedTime: str
    CompilerVersion: str
    Framework: str
    CompilerOptions: dict[str, object]
    Precision: str


class Quantisation(TypedDict):
    Difference: float
    Allowed: float


class Answers(TypedDict):
    """How many of a classifier's answers reduced precision changes."""

    Output: str
    Changed: int
    Total: int
    Bounded: bool  # whether the output is surely enough a classifier's for the count to fail a job


class Verification(TypedDict):
    Mode: Mode
    Reference: str | None  # this and the next two are None if the check was skipped
    Error: float | None
    Tolerance: float | None
    Samples: int
    NearTies: NotRequired[int]
    HardCases: NotRequired[int]
    HardCasesLeftOut: NotRequired[int]
    Unchecked: NotRequired[list[str]]
    Quantisation: NotRequired[list[Quantisation]]  # one for each output
    Levels: NotRequired[dict[str, Mode]]  # how each was run, where there are several
    Float32Error: NotRequired[float]
    FloatLayers: NotRequired[list[str]]  # those that int8 left alone, to keep its error down
    Answers: NotRequired[Answers]
    Divergence: NotRequired[float]  # of a rounded generator's logits from float32's; it is then the `Error` too


class Text(TypedDict):
    """How a model that carries its tokeniser answers for a text."""

    Task: str  # classification, embedding or features
    MostTokens: int | None
    TruncatedLength: int | None  # in tokens; an embedding's text is always cut to it
    TruncatedSide: str
    Prompt: str  # goes before every text
    Padding: int | None  # the token with which texts may share a call; None where padding changes the answer
    Scores: NotRequired[str]  # what turns a classifier's logits into scores: softmax, sigmoid or none


class Image(TypedDict):
    """How an image is prepared: it is resized, then cropped at its centre, and then scaled. Sizes are height first."""

    Size: NotRequired[list[int]]
    ShortestEdge: NotRequired[int]  # in place of `Size`, to keep the image's proportions
    LongestEdge: NotRequired[int]
    Resampling: int  # Pillow's number for the filter
    Crop: NotRequired[list[int]]
    RoundsMargins: bool  # half of an odd margin goes to the nearest even number, and not down
    Channels: list[int]  # each one's place among red, green and blue
    Scale: list[float]
    Offset: list[float]


class Chat(TypedDict):
    Template: str  # in Jinja
    Tokens: dict[str, str]  # the special ones, which the template may name


class Generation(TypedDict):
    """What Python needs to know of a generator. The C runtime has its own record, in compiled.so."""

    Takes: Literal["text", "audio"]
    HasEncoder: bool
    HasTokens: bool
    Defaults: dict[str, Any]  # the options that the model sets
    Text: Literal["ids", "pieces", "tokens"] | None  # see `runtime/tokenising.py`
    HeldBack: int  # how many characters at the end of an unfinished text may still change
    MarksWords: NotRequired[list[str]]  # with "tokens": of "source" and "target", those that are SentencePiece's
    Special: NotRequired[list[str]]  # with "pieces": the tokens that a text leaves out
    NeedsStart: NotRequired[bool]  # the model has no start token, and takes the first of `target_prefix` as that
    Chat: NotRequired[Chat]
    Languages: NotRequired[dict[str, int]]
    Tasks: NotRequired[dict[str, int]]
    StepBytes: NotRequired[int]  # of the weights that are read for each new token
    WideLayers: NotRequired[list[str]]  # those that --precision int8 left in 16 bits


class RuntimeMetadata(TypedDict):
    """The part that loading needs."""

    FormatVersion: int
    Requirements: Requirements
    Model: Signature


class Metadata(RuntimeMetadata):
    Entries: NotRequired[dict[str, Signature]]  # those after the first, from format 2
    Rows: NotRequired[Rows]  # version 0.1 did not record it
    Text: NotRequired[Text]
    Image: NotRequired[Image]
    Generation: NotRequired[Generation]
    Compilation: Compilation
    Digests: dict[str, Any]
    Verification: Verification
