"""Refusals, with gRPC's status codes."""

from grpc import StatusCode


class RequestError(Exception):
    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> RequestError:
    return RequestError(StatusCode.INVALID_ARGUMENT, message)


def not_found(message: str) -> RequestError:
    return RequestError(StatusCode.NOT_FOUND, message)


def unimplemented(what: str) -> RequestError:
    return RequestError(StatusCode.UNIMPLEMENTED, f"the native switch does not support {what}")
