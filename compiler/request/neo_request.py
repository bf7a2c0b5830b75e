"""SageMaker's CreateCompilationJob request as a job, and that job's end as a DescribeCompilationJob response."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote, urlsplit

from compiler.artifact.signature import TensorSpec
from compiler.errors import CompileError, InputError, did_you_mean
from compiler.request.input_config import config_for
from compiler.request.job import CompileResult
from compiler.request.literals import LiteralError, read_literal

# A dict is a structure, a list gives its items' type, and a star marks what is required.
REQUEST: dict[str, Any] = {
    "CompilationJobName*": str,
    "RoleArn*": str,
    "ModelPackageVersionArn": str,
    "InputConfig": {"S3Uri*": str, "DataInputConfig": str, "Framework*": str, "FrameworkVersion": str},
    "OutputConfig*": {
        "S3OutputLocation*": str,
        "TargetDevice": str,
        "TargetPlatform": {"Os*": str, "Arch*": str, "Accelerator": str},
        "CompilerOptions": str,
        "KmsKeyId": str,
    },
    "VpcConfig": {"SecurityGroupIds*": [str], "Subnets*": [str]},
    "StoppingCondition*": {"MaxRuntimeInSeconds": int, "MaxWaitTimeInSeconds": int, "MaxPendingTimeInSeconds": int},
    "Tags": [{"Key*": str, "Value*": str}],
}
_JSON_AS_TEXT = ("DataInputConfig", "CompilerOptions")
_KINDS = {dict: "an object", list: "a list", str: "text", int: "a whole number from 1 up"}
_NAME = re.compile(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?")
_S3_HOST = re.compile(r"(?:(.+)\.)?s3(?:[.-][a-z0-9-]+)*\.amazonaws\.com(?:\.cn)?")
ECHOED = ("CompilationJobName", "StoppingCondition", "RoleArn", "InputConfig", "OutputConfig", "VpcConfig")


def _invalid(why: str) -> InputError:
    return InputError(f"Cannot load the CreateCompilationJob request: {why}.")


def _checked(value: Any, shape: Any, path: str) -> Any:
    """The value, without its nulls, and with JSON that was written in place turned into the text that Neo takes."""
    if path.endswith(_JSON_AS_TEXT) and isinstance(value, dict | list):
        return json.dumps(value)
    kind: Any = shape if isinstance(shape, type) else type(shape)
    if kind is int and re.fullmatch(r"\d{1,10}(\.0)?", str(value)):
        value = int(float(value))
    if isinstance(value, bool) or not isinstance(value, kind) or (kind is int and not 1 <= value < 2**31):
        raise _invalid(f"{path or 'it'} must be {_KINDS[kind]}, not {value!r:.60}")
    if kind is list:
        return [_checked(item, shape[0], f"{path}[{i}]") for i, item in enumerate(value)]
    if kind is not dict:
        return value
    members, prefix = {key.rstrip("*"): member for key, member in shape.items()}, path and f"{path}."
    for key in value.keys() - members:
        hint = did_you_mean(str(key), list(members), " (did you mean {}?)")
        raise _invalid(f"{prefix}{key} is not a field{hint}")
    for key in members:
        if f"{key}*" in shape and value.get(key) in (None, "") and key != "Value":
            raise _invalid(f"{prefix}{key} is missing")
    return {key: _checked(item, members[key], prefix + key) for key, item in value.items() if item is not None}


def _place(uri: str) -> str:
    """Neo also takes S3's https addresses. A local path is our own addition."""
    address = urlsplit(uri) if uri.startswith("https://") and "[" not in uri else None
    if address and (host := _S3_HOST.fullmatch(address.hostname or "")):
        return f"s3://{host[1] or ''}{unquote(address.path if host[1] else address.path[1:])}"
    return uri.removeprefix("file://")


class Request:
    def __init__(self, given: str) -> None:
        """`given` is a path, `file://` and a path, or the JSON itself, as the AWS command line takes."""
        self._created = datetime.now(UTC)
        try:
            text = given if given.lstrip().startswith("{") else f"@{given.removeprefix('file://')}"
            self._fields = _checked(read_literal(text), REQUEST, "")
        except LiteralError as error:
            raise _invalid(str(error)) from error
        if not _NAME.fullmatch(name := self._fields["CompilationJobName"]):
            raise _invalid(f"CompilationJobName is {name!r:.80}; it takes up to 63 letters, digits and inner hyphens")
        if "InputConfig" not in self._fields or self._fields.get("ModelPackageVersionArn"):
            raise _invalid("it needs InputConfig, and no ModelPackageVersionArn, which only SageMaker can look up")
        if bool(self._fields["OutputConfig"].get("TargetDevice")) == ("TargetPlatform" in self._fields["OutputConfig"]):
            raise _invalid("OutputConfig needs exactly one of TargetDevice and TargetPlatform")

    def options(self) -> dict[str, Any]:
        """The keywords of `Job.create`."""
        source, output = self._fields["InputConfig"], self._fields["OutputConfig"]
        platform = filter(None, map(output.get("TargetPlatform", {}).get, ("Os", "Arch", "Accelerator")))
        return {
            "model": _place(source["S3Uri"]),
            "framework": source["Framework"],
            "input_shape": source.get("DataInputConfig"),
            "output_dir": _place(output["S3OutputLocation"]),
            "target": output.get("TargetDevice") or "_".join(platform),
            "compiler_options": output.get("CompilerOptions"),
            "kms_key": output.get("KmsKeyId"),
            "timeout": self._fields["StoppingCondition"].get("MaxRuntimeInSeconds"),
        }

    def notes(self) -> Iterator[str]:
        if "VpcConfig" in self._fields:
            yield "VpcConfig has no effect: S3 is reached through this machine's own network."
        if (options := self.options())["kms_key"] and not options["output_dir"].startswith("s3://"):
            yield "KmsKeyId has no effect: a local artifact is not encrypted."

    def arn(self, region: str | None = None) -> str:
        role = re.match(r"arn:(aws[a-z-]*):iam::(\d{12}):", self._fields["RoleArn"])
        partition, account = role.groups() if role else ("aws", "0" * 12)
        region = region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        return f"arn:{partition}:sagemaker:{region}:{account}:compilation-job/{self._fields['CompilationJobName']}"

    def describe(self, end: CompileResult | CompileError) -> Mapping[str, Any]:
        began, now = (time.isoformat(timespec="milliseconds") for time in (self._created, datetime.now(UTC)))
        return {
            **{key: self._fields[key] for key in ECHOED if key in self._fields},
            "CompilationJobArn": self.arn(),
            **describe_end(end),
            **dict.fromkeys(("CreationTime", "CompilationStartTime"), began),
            **dict.fromkeys(("CompilationEndTime", "LastModifiedTime"), now),
        }


def describe_end(end: CompileResult | CompileError) -> dict[str, Any]:
    """The response requires both an artifact and a reason, so the one that does not apply is empty."""
    ended = end.as_result() if isinstance(end, CompileError) else end.to_json()
    fields = {
        "CompilationJobStatus": ended["CompilationJobStatus"],
        "FailureReason": ended.get("FailureReason", ""),
        "ModelArtifacts": ended.get("ModelArtifacts", {"S3ModelArtifacts": ""}),
    }
    if "Inputs" in ended:
        config = config_for(list(map(TensorSpec.from_json, ended["Inputs"])))
        fields["DerivedInformation"] = {"DerivedDataInputConfig": json.dumps(config)}
    return fields
