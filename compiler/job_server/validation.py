"""Holds a call's parameters to botocore's description of SageMaker, most of whose rules the client does not check."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import Any

import botocore.session

from compiler.errors import did_you_mean
from compiler.job_server.failures import invalid

# We take more frameworks, targets and places than Neo does, and check these when the job is made.
_OUR_OWN = {"Framework", "TargetDevice", "Os", "Arch", "Accelerator", "S3Uri", "S3OutputLocation"}
_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "structure": ((dict,), "an object"),
    "list": ((list,), "a list"),
    "string": ((str,), "text"),
    "integer": ((int,), "a whole number"),
    "timestamp": ((int, float), "a time in seconds"),
}
_LARGEST = 2**53


@cache
def input_shape(operation: str) -> Any:
    return _service().operation_model(operation).input_shape


@cache
def _service() -> Any:
    return botocore.session.get_session().get_service_model("sagemaker")


def _check_range(amount: float, shape: Any, what: str) -> None:
    least = shape.metadata.get("min", -_LARGEST)
    most = shape.metadata.get("max", _LARGEST)
    if not least <= amount <= most:
        bound = f"at most {most}" if amount > most or math.isnan(amount) else f"at least {least}"
        raise invalid(f"{what} must be {bound}, not {amount!r:.40}.")


def _check_text(value: str, shape: Any, path: str) -> None:
    if re.search("[\0\ud800-\udfff]", value):
        raise invalid(f"{path} holds a character that is not text.")
    if path.rpartition(".")[2] in _OUR_OWN:
        return
    if shape.enum and value not in shape.enum:
        raise invalid(f"{path} must be one of {', '.join(shape.enum)}, not {value!r:.60}.")
    pattern = shape.metadata.get("pattern", ".*")
    if not re.fullmatch(pattern.replace(r"\p{L}\p{Z}\p{N}", r"\w\s"), value, re.DOTALL):  # Python lacks those classes
        raise invalid(f"{path} must match {pattern}, and {value!r:.80} does not.")


def _check_members(value: dict[str, Any], shape: Any, path: str) -> None:
    prefix = path and f"{path}."
    for name in shape.required_members:
        if name not in value:
            raise invalid(f"{prefix}{name} is missing.")
    for name, member in value.items():
        if name not in shape.members:
            raise invalid(f"{prefix}{name!r:.60} is not a field.{did_you_mean(name[:60], shape.members)}")
        check(member, shape.members[name], prefix + name)


def check(value: Any, shape: Any, path: str = "") -> None:
    types, words = _KINDS[shape.type_name]
    if type(value) not in types:
        raise invalid(f"{path or 'The body'} must be {words}, not {value!r:.60}.")
    if isinstance(value, dict):
        _check_members(value, shape, path)
    elif isinstance(value, list):
        _check_range(len(value), shape, f"The length of {path}")
        for index, item in enumerate(value):
            check(item, shape.member, f"{path}[{index}]")
    elif isinstance(value, str):
        _check_range(len(value), shape, f"The length of {path}")
        _check_text(value, shape, path)
    else:
        _check_range(value, shape, path)
