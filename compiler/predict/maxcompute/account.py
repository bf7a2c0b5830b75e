"""Finds MaxCompute's endpoint and credentials, in the environment or in odpscmd's configuration."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from compiler.errors import InputError
from compiler.system.text import decode

_USUAL_FILES = ("~/.odps_config.ini", "~/.odpscmd/odps_config.ini")
_KEY_VARIABLES = (
    ("ODPS_ACCESS_ID", "ODPS_ACCESS_KEY", "ODPS_STS_TOKEN"),
    ("ODPS_STS_ACCESS_KEY_ID", "ODPS_STS_ACCESS_KEY_SECRET", "ODPS_STS_TOKEN"),
    ("ALIBABA_CLOUD_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_SECRET", "ALIBABA_CLOUD_SECURITY_TOKEN"),
)
_KEY_SETTINGS = ("access_id", "access_key", "sts_token")


@dataclass(frozen=True)
class Account:
    endpoint: str
    tunnel_endpoint: str | None
    keys: tuple[str, ...] = field(repr=False)  # the ID, the secret, and a token or ""

    def without_secrets(self, text: str) -> str:
        """The service quotes the ID in some refusals."""
        for secret in filter(None, self.keys):
            text = text.replace(secret, "***")
        return text


def _read_file() -> dict[str, str]:
    """Its lines are KEY=VALUE. configparser needs a section, and its errors would quote a secret's line."""
    named = os.environ.get("ODPS_CONFIG_FILE_PATH")
    paths = [named] if named else list(filter(os.path.exists, map(os.path.expanduser, _USUAL_FILES)))
    if not paths:
        return {}
    try:
        lines = decode(Path(paths[0]).read_bytes()).splitlines()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {paths[0]}: {getattr(error, 'strerror', error)}.") from None
    return {key.strip().lower(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def find_account() -> Account:
    settings = _read_file()
    endpoint = os.environ.get("ODPS_ENDPOINT") or settings.get("end_point") or settings.get("endpoint")
    if not endpoint:
        raise InputError(f"MaxCompute needs an endpoint. Set ODPS_ENDPOINT, or end_point in {_USUAL_FILES[0]}.")
    if not endpoint.startswith(("http://", "https://")):
        raise InputError("MaxCompute's endpoint must start with https:// or http://.")
    tunnel_endpoint = os.environ.get("ODPS_TUNNEL_ENDPOINT") or settings.get("tunnel_endpoint") or None
    choices = [tuple(os.environ.get(name, "").strip() for name in names) for names in _KEY_VARIABLES]
    choices.append(tuple(settings.get(name, "") for name in _KEY_SETTINGS))
    for keys in choices:
        if all(keys[:2]):
            return Account(endpoint, tunnel_endpoint, keys)
    variables = " and ".join(_KEY_VARIABLES[-1][:2])
    advice = f"Set {variables}, or access_id and access_key in {_USUAL_FILES[0]}."
    raise InputError(f"There are no MaxCompute credentials. {advice}")
