"""The `switchsum` command. Command modules import their heavy parts only when they run."""

import contextlib
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import NoReturn

import typer

from switchsum.cli import output
from switchsum.cli.errors import UserError

# Each command is the function, or the group of commands, that has its module's name.
_COMMANDS = (
    "demo",
    "serve",
    "run",
    "lab",
    "ctl",
    "top",
    "doctor",
    "shell",
    "bench",
    "plan",
    "controller",
    "agent",
    "switch",
    "credentials",
)
# Whatever follows the options of `run` belongs to the program that it starts.
_SETTINGS = {
    "run": {"allow_interspersed_args": False},
    "serve": {"allow_extra_args": True},  # it refuses them itself, without repeating them
}


def _root() -> None:
    """Sum PyTorch's gradients inside P4 switches."""


def build(arguments: list[str]) -> typer.Typer:
    """Build the command tree, loading only the command that `arguments` name, if they name one."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, callback=_root)
    for name in [name for name in _COMMANDS if name in arguments[:1]] or _COMMANDS:
        command: typer.Typer | Callable[..., None]
        command = getattr(import_module(f"{__name__}.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name, context_settings=_SETTINGS.get(name))(command)
    return app


def _fail(message: str, status: int) -> NoReturn:
    from controlplane.api.invitation import redacted

    with contextlib.suppress(output.OutputError):  # one line is enough
        sys.stdout.flush()
    # A message may repeat an argument, and a string from `serve` may be in the wrong place.
    print(f"switchsum: {redacted(message)}", file=sys.stderr)
    sys.exit(status)


def main() -> NoReturn:
    """Run the command line. A user's mistake ends in one line on stderr and a non-zero exit."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it logs every failed attempt to connect
    arguments = sys.argv[1:] or ["--help"]
    output.guard()
    try:
        status = build(arguments)(arguments, prog_name="switchsum", standalone_mode=False)
        sys.stdout.flush()
    except (UserError, output.OutputError) as error:
        _fail(str(error), 1)
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
    except Exception as error:
        # typer has no public name for the usage errors that it raises.
        if not hasattr(error, "format_message"):
            raise
        context = getattr(error, "ctx", None)
        hint = f" (see `{context.command_path} --help`)" if context else ""
        _fail(" ".join(error.format_message().split()) + hint, 2)
    sys.exit(status if isinstance(status, int) else 0)
