"""The C engine's structures and functions. Calls into it release the GIL."""

import ctypes
import importlib.util
from ctypes import c_int, c_int32, c_uint32, c_uint64, c_void_p
from typing import Any


class CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("largest", c_void_p),
        ("filled", c_void_p),
        ("done", c_void_p),
        ("count", c_uint32),
        ("more", c_uint32),
        ("local", c_uint32),
        ("world", c_uint32),
        ("divisor", c_uint32),
        ("lanes", c_uint32),
        ("ranks", c_void_p),
    )


class EngineStats(ctypes.Structure):
    _fields_ = (
        ("bytes", c_uint64),
        ("retransmits", c_uint64),
        ("results", c_uint64),
        ("ignored", c_uint64),
        ("round", c_uint32),
        ("window", c_uint32),
        ("error", c_int32),
    )


class Meetings(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("kept", c_void_p),
        ("number", c_uint64),
        ("switch_bytes", c_uint64),
        ("peer_bytes", c_uint64),
        ("retransmits", c_uint64),
        ("host", c_uint32),
        ("hosts", c_uint32),
        ("kept_bytes", c_uint32),
        ("largest", c_uint32),
        ("rank", c_int32),
        ("ended", c_uint32),
        ("started", c_uint32),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "buffer_fill": (None, *[c_void_p] * 3, c_uint64, c_void_p, c_uint64, c_uint32, c_uint32),
    "has_zero_blocks": (c_int, c_void_p, c_uint64, c_uint32, c_uint32, c_uint64),
    "collective_digest": (c_uint64, c_uint64, c_uint32, c_void_p, c_uint32),
    "engine_meet": (None, c_void_p, c_void_p, c_void_p),
    "tensor_filled": (c_uint64, c_void_p),
    "tensor_exponents": (None, c_void_p, c_void_p, c_uint32, c_void_p),
    "tensor_add": (None, c_void_p, c_void_p, c_uint32, c_void_p, c_void_p),
    "tensor_decode": (None, c_void_p, c_void_p, c_uint32, c_void_p, c_void_p),
    "engine_new": (c_void_p, c_int, c_void_p, c_uint32, c_void_p, c_uint32, c_void_p),
    "engine_free": (None, c_void_p),
    "engine_start_raw": (None, c_void_p, c_void_p, c_uint64),
    "engine_start_sum": (None, c_void_p, c_void_p, c_void_p, c_uint32, c_void_p),
    "engine_run": (c_int, c_void_p, c_uint32, c_uint32),
}


def _load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("hostagent._engine")
    if spec is None or spec.origin is None:
        raise ImportError("the agent's C engine is not built; install switchsum with pip")
    library = ctypes.CDLL(spec.origin)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


lib = _load()
