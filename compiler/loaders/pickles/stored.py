"""An object as a file describes it: the name of its class, its arguments and its state."""

from __future__ import annotations

import importlib
from typing import Any, ClassVar

import numpy as np

from compiler.errors import InputError


class Stored:
    """Stands in for a class or function that a file names. Calling it only records the arguments."""

    kind: ClassVar[str]  # the full name
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> Stored:
        self = super().__new__(cls)
        self.arguments, self.state = arguments, {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> Stored:
        return type(self)(*arguments)

    def __setitem__(self, key: str, value: Any) -> None:
        self.state[key] = value

    def __getitem__(self, key: str) -> Any:
        if not isinstance(self.state, dict) or key not in self.state:
            raise InputError(f"it has no attribute {key!r}. It may not have been fitted.")
        return self.state[key]

    def get(self, *keys: str, default: Any = None) -> Any:
        """The first that it has, since versions differ in their names for an attribute."""
        state = self.state if isinstance(self.state, dict) else {}
        return next((state[key] for key in keys if key in state), default)

    @property
    def name(self) -> str:
        return self.kind.rpartition(".")[2]


def placeholder(kind: str) -> type[Stored]:
    return type("Stored", (Stored,), {"kind": kind})


def _real(kind: str) -> Any:
    module, _, name = kind.rpartition(".")
    return getattr(importlib.import_module(module), name)


def revive(value: Any, live: frozenset[str], done: dict[int, Any] | None = None) -> Any:
    """Builds the real objects whose classes are named in `live`. The rest stay placeholders."""
    done = {} if done is None else done
    if id(value) in done:
        return done[id(value)]
    if isinstance(value, type) and getattr(value, "kind", "") in live:
        return _real(value.kind)  # type: ignore[attr-defined]
    if isinstance(value, Stored) and value.kind in live:
        kind, arguments = _real(value.kind), value.arguments
        if value.name == "newObj":  # scikit-learn's way to make an object of one of its compiled classes
            kind, arguments = revive(arguments[0], live), ()
        real = done[id(value)] = kind.__new__(kind, *arguments)
        getattr(real, "__setstate__", getattr(real, "__dict__", {}).update)(revive(value.state, live, done))
        return real
    if isinstance(value, Stored) and value.kind in ("functools.partial", "PartialNode"):
        return None  # histogram boosting keeps one, which only checks its input
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.fromiter((revive(item, live, done) for item in value.flat), object).reshape(value.shape)
    if type(value) in (list, tuple):
        return type(value)(revive(item, live, done) for item in value)
    if type(value) is dict:
        return {key: revive(item, live, done) for key, item in value.items()}
    return value
