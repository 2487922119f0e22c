"""The extension module that build.py generates from the headers in native/."""

from typing import Any

ffi: Any
lib: Any
