"""A refused call, in the form that AWS's clients turn into their own exceptions."""

from __future__ import annotations


class ServiceError(Exception):
    def __init__(self, kind: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status


def invalid(message: str) -> ServiceError:
    return ServiceError("ValidationException", message)
