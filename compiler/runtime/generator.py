"""Generates text with an artifact, through the functions of neo_generate.h."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from compiler.runtime.failures import ModelError, Status, last_error, status_of, unfit_input
from compiler.runtime.files import TOKENIZER_FILE, read_metadata, read_tokenizer
from compiler.runtime.loaded import MAIN_ENTRY, LoadedArtifact
from compiler.runtime.model import Model
from compiler.runtime.search_options import Ids, Options, option_fields
from compiler.runtime.tokenising import Texts

ENCODER_ENTRY = "encoder"
USUAL_NEW_TOKENS = 256  # of transformers' pipelines, and of our commands
TIMED_TOKENS = 32
_FINISHES = (None, "eos_token", "length")
_LOUDEST_SAMPLE = 100  # far past full scale, and far short of 16-bit integers


class Result(NamedTuple):
    """The new tokens, without the prompt or the end token."""

    ids: list[int]
    tokens: list[str] | None  # None if the model came without a vocabulary
    text: str | None  # None without a tokeniser, or without the tokenizers package
    score: float  # the log probability, divided by the length to the power of length_penalty
    finish_reason: str | None  # "eos_token", or "length" if it was cut short


class _Input(ctypes.Structure):
    _fields_ = [("ids", ctypes.c_void_p), ("samples", ctypes.c_void_p), ("count", ctypes.c_int64)]


class _Progress(ctypes.Structure):
    _fields_ = [("tokens", Ids), ("score", ctypes.c_float), ("finish", ctypes.c_int32)]


def _as_input(array: np.ndarray) -> _Input:
    address = array.ctypes.data
    return _Input(None, address, len(array)) if array.dtype.kind == "f" else _Input(address, None, len(array))


def _as_samples(given: Any) -> np.ndarray:
    if not isinstance(given, np.ndarray) or given.dtype.kind != "f" or given.ndim != 1:
        found = f"{given.dtype} {list(given.shape)}" if isinstance(given, np.ndarray) else type(given).__name__
        raise unfit_input(
            f"The model takes one channel of audio at 16 kHz, as an array of floats, but was given {found}."
        )
    if np.abs(given).max(initial=0) > _LOUDEST_SAMPLE:
        raise unfit_input("Samples must be from -1 to 1. Divide 16-bit ones by 32768.")
    return np.ascontiguousarray(given, np.float32)


def _as_ids(given: Sequence[Any]) -> np.ndarray:
    for id_ in given:
        if isinstance(id_, bool) or not isinstance(id_, (int, np.integer)) or not -(2**31) <= id_ < 2**31:
            raise unfit_input(f"An input is text, ids, tokens or a chat's messages, but this one holds {id_!r:.40}.")
    return np.array(given, np.int32)


def _token_bytes(token: str) -> bytes:
    return token.replace("\0", "\ufffd").encode(errors="replace")


class Request:
    """An input on its way through the batch. Its generator must release it."""

    def __init__(self, model: Generator, pointer: int | None) -> None:
        self._model = model
        self.pointer = ctypes.c_void_p(pointer)
        self._shown = 0  # characters

    def _progress(self) -> _Progress:
        progress = _Progress()
        if self._model._library.NeoGetResult(self.pointer, ctypes.byref(progress)):
            raise last_error(self._model._library)
        return progress

    def _result(self) -> Result:
        progress = self._progress()
        ids = progress.tokens.ids[: progress.tokens.count]
        return Result(ids, self._model._tokens(ids), None, progress.score, _FINISHES[progress.finish])

    @property
    def has_finished(self) -> bool:
        return bool(self._model._exclusively(self._progress).finish)

    def result(self) -> Result:
        """As far as it has come."""
        result: Result = self._model._exclusively(self._result)
        texts = self._model._texts
        return result._replace(text=texts.decode(result.ids, result.tokens or ())) if texts.load() else result

    def new_text(self, result: Result) -> str:
        """What `result` adds to the text that this has given before."""
        text = result.text or ""
        text = text if result.finish_reason else self._model._texts.settled(text)
        piece = text[self._shown :]
        self._shown += len(piece)
        return piece


class Generator(LoadedArtifact):
    """A loaded translator, language model or speech recogniser. Calls from several threads share one running batch.

    An input is text, a list of ids, of tokens or of a chat's messages, or for speech a float32 array at 16 kHz.
    Options have transformers' names, and default to the model's own.
    """

    def _check_kind(self) -> None:
        if "Generation" not in self.metadata:
            advice = "Use `neo-compile run`, or in Python the Model class."
            raise ModelError(f"This model does not generate text. {advice}", Status.BAD_CALL)

    def _set_up(self, folder: Path) -> None:
        self._settings = self.metadata["Generation"]
        try:
            has_tokenizer = TOKENIZER_FILE in self.metadata["Digests"]
            self._texts = Texts(self._settings, read_tokenizer(folder, self.metadata) if has_tokenizer else b"")
        except OSError as error:
            raise ModelError(f"Cannot read {folder / TOKENIZER_FILE}: {error.strerror}.", status_of(error)) from error
        size = ctypes.c_int32()
        self._call("NeoGetVocabularySize", ctypes.byref(size))
        self.vocabulary_size = size.value
        self._known_tokens: dict[int, str] = {}

    @property
    def takes_audio(self) -> bool:
        return bool(self._settings["Takes"] == "audio")

    @property
    def cache_bytes(self) -> int:
        """The memory that keys and values have come to take."""
        count = ctypes.c_int64()
        self._exclusively(self._call, "NeoGetCacheBytes", ctypes.byref(count))
        return count.value

    def generate(self, inputs: Iterable[Any], **options: Any) -> list[Result]:
        """Gives a result for each input, in order. None depends on the other inputs."""
        if isinstance(inputs, (str, bytes, Mapping)) or (isinstance(inputs, np.ndarray) and inputs.ndim < 2):
            raise ModelError("generate takes a list of inputs. Put a single one in a list.", Status.BAD_CALL)
        self._texts.load()  # before the cache grows, since reading a tokeniser takes memory for a moment
        with self._running_requests(self._submit(list(map(self._encode, inputs)), options)) as requests:
            self._finish(requests)
            return [request.result() for request in requests]

    def stream(self, one_input: Any, **options: Any) -> Iterator[Any]:
        """Yields the text in pieces, or without a tokeniser each id. Closing the iterator cancels the rest."""
        count = 0
        with contextlib.closing(self._pieces(one_input, options)) as pieces:
            for piece, result in pieces:
                yield from result.ids[count:] if result.text is None else filter(None, [piece])
                count = len(result.ids)

    def _pieces(self, one_input: Any, options: Mapping[str, Any]) -> Any:
        """After each step, the new text and the result so far."""
        with self._running_requests(self._submit([self._encode(one_input)], options)) as (request,):
            while True:
                result = request.result()
                yield request.new_text(result), result
                if result.finish_reason:
                    return
                self._step()

    def logits(self, one_input: Any, target_ids: Sequence[int], **options: Any) -> np.ndarray:
        """Gives a row for each target id: the logits from which it would be chosen, before any option changes them."""
        return self._score([(one_input, target_ids)], options)[0]

    def _score(self, pairs: Sequence[tuple[Any, Any]], options: Mapping[str, Any]) -> list[np.ndarray]:
        arrays = [self._encode(given) for given, _ in pairs]
        results = [np.empty((len(target), self.vocabulary_size), np.float32) for _, target in pairs]

        def submit(number: int) -> Request:
            chosen = self._options({**options, "target_prefix": list(pairs[number][1])})
            pointer = ctypes.c_void_p()
            given, logits = _as_input(arrays[number]), ctypes.c_void_p(results[number].ctypes.data)
            self._call("NeoSubmitScoring", ctypes.byref(given), ctypes.byref(chosen), logits, ctypes.byref(pointer))
            return Request(self, pointer.value)

        with self._running_requests([]) as requests:
            requests.extend(self._exclusively(submit, number) for number in range(len(pairs)))
            self._finish(requests)
        return [rows[:-1] for rows in results] if self._settings.get("NeedsStart") else results

    def _checked_logits(self, pairs: Sequence[tuple[Any, Any]]) -> list[np.ndarray]:
        """In the first language, since a near-tie could make detection differ from the source's."""
        languages = self._settings.get("Languages")
        return self._score(pairs, {"language": min(languages, key=languages.get)} if languages else {})

    def _encode(self, given: Any) -> np.ndarray:
        if self.takes_audio:
            return _as_samples(given)
        if isinstance(given, str):
            given = self._texts.encode(given)
        elif not isinstance(given, (list, tuple, np.ndarray)) or getattr(given, "ndim", 1) != 1:
            raise unfit_input(f"An input is text, or a list of ids, tokens or messages, but this one is {given!r:.40}.")
        elif len(given) and isinstance(given[0], Mapping):
            given = self._texts.encode_chat(list(given))
        if len(given) and all(isinstance(token, str) for token in given):
            return self._exclusively(self._token_ids, given)
        return _as_ids(given)

    def _token_ids(self, tokens: Sequence[str]) -> np.ndarray:
        texts = (ctypes.c_char_p * len(tokens))(*map(_token_bytes, tokens))
        ids = np.empty(len(tokens) + 2, np.int32)
        count = ctypes.c_int32()
        self._call("NeoEncodeTokens", texts, len(tokens), ctypes.c_void_p(ids.ctypes.data), ctypes.byref(count))
        return ids[: count.value]

    def _target_id(self, token: str) -> int:
        found = ctypes.c_int32()
        self._call("NeoGetTargetId", _token_bytes(token), ctypes.byref(found))
        return found.value

    def _tokens(self, ids: Sequence[int]) -> list[str] | None:
        if not self._settings["HasTokens"]:
            return None
        token = ctypes.c_char_p()
        for id_ in set(ids) - self._known_tokens.keys():
            self._call("NeoGetToken", id_, ctypes.byref(token))
            self._known_tokens[id_] = (token.value or b"").decode()
        return [self._known_tokens[id_] for id_ in ids]

    def _speech_tokens(self, options: Mapping[str, Any]) -> dict[str, Any]:
        named = {key: options[key] for key in ("language", "task") if options.get(key) is not None}
        tokens = {}
        for key, name in named.items():
            known = self._settings.get(f"{key.title()}s", {})
            tokens[key] = known.get(str(name).lower().strip("<|>"))
            if tokens[key] is None:
                choices = (
                    f"It may be {', '.join(sorted(known, key=len)[:12])} and so on"
                    if known
                    else "It has no choice of one"
                )
                raise unfit_input(f"The model has no {key} {name!r:.40}. {choices}.")
        return tokens

    def _options(self, given: Mapping[str, Any]) -> Options:
        options = Options()
        self._call("NeoGetDefaultOptions", ctypes.byref(options))
        options.update(option_fields({**given, **self._speech_tokens(given)}, self._target_id))
        if options.language >= 0 and options.task < 0:
            options.task = self._settings["Tasks"].get("transcribe", -1)
        return options

    def _with_usual_length(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """transformers stops at 20 tokens unless it is told otherwise, which is too few for a command or a server."""
        is_stated = any(
            key in it for key in ("max_new_tokens", "max_length") for it in (options, self._settings["Defaults"])
        )
        return {**({} if is_stated else {"max_new_tokens": USUAL_NEW_TOKENS}), **options}

    def _require_text(self, options: Mapping[str, Any], chat: bool) -> None:
        """Refuses at once what would fail for every text."""
        self._submit([], options)
        self._texts.encode_chat([{"role": "user", "content": "a"}]) if chat else self._texts.encode("")

    def _submit(self, arrays: Sequence[np.ndarray], options: Mapping[str, Any]) -> list[Request]:
        inputs = (_Input * len(arrays))(*map(_as_input, arrays))
        pointers = (ctypes.c_void_p * len(arrays))()

        def submit() -> None:
            self._call("NeoSubmit", inputs, len(arrays), ctypes.byref(self._options(options)), pointers)

        self._exclusively(submit)
        return [Request(self, pointer) for pointer in pointers]

    def _step(self) -> None:
        """A failure is left to the requests that it ended."""
        self._exclusively(self._library.NeoStep, self._pointer, ctypes.byref(ctypes.c_int32()))

    def _finish(self, requests: Sequence[Request]) -> None:
        for request in requests:
            while not request.has_finished:
                self._step()

    def _release(self, requests: Sequence[Request]) -> None:
        with self._lock:
            for request in requests if self._handle else ():
                self._library.NeoRelease(request.pointer)
                request.pointer = ctypes.c_void_p()

    @contextlib.contextmanager
    def _running_requests(self, requests: list[Request]) -> Iterator[list[Request]]:
        try:
            yield requests
        finally:
            self._release(requests)

    def _timed_run(self, inputs: Mapping[str, np.ndarray]) -> list[Result]:
        """What a benchmark times: the model's own search, for a fixed number of tokens."""
        return self.generate(list(inputs.values()), min_new_tokens=TIMED_TOKENS, max_new_tokens=TIMED_TOKENS)

    def _profile(self, inputs: Mapping[str, np.ndarray], runs: int) -> list[tuple[str, float, float]]:
        entries = [ENCODER_ENTRY.encode()] * self._settings["HasEncoder"] + [MAIN_ENTRY.encode()]
        for entry in entries:
            self._call("NeoSelectEntry", entry)
            self._call("NeoStartProfile")
        for _ in range(runs):
            self._timed_run(inputs)
        rows = []
        for entry in entries:
            self._call("NeoSelectEntry", entry)
            rows += self._profile_rows(runs)
        return rows


def open_artifact(archive_or_folder: str | os.PathLike[str], threads: int | None = None) -> Any:
    """A Generator or a Model, whichever it is."""
    return (Generator if "Generation" in read_metadata(archive_or_folder) else Model)(archive_or_folder, threads)
