"""The error that the command line prints as one line, without a traceback."""

from importlib.util import find_spec


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the cure."""


def require_torch(command: str) -> None:
    """A spare machine's installation has none."""
    if not find_spec("torch"):
        raise UserError(f"`{command}` needs torch, which is not installed; run `pip install torch`")
