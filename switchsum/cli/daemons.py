"""What the daemons' commands share: their log, and where they serve metrics."""

import json
import logging
from typing import Annotated

import typer

from switchsum.cli.errors import UserError

_LEVELS = ("debug", "info", "warning", "error")

LogLevel = Annotated[str, typer.Option(metavar="LEVEL", help="debug, info, warning or error.")]
LogJson = Annotated[bool, typer.Option("--log-json", help="Log a JSON object on each line.")]
Metrics = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics there.")
]
InsecureMetrics = Annotated[
    bool, typer.Option("--insecure-metrics", help="Allow --metrics beyond loopback, without TLS.")
]


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": record.created, "level": record.levelname.lower(), "logger": record.name}
        line["message"] = record.getMessage()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def start_log(level: str, as_json: bool) -> None:
    if level.lower() not in _LEVELS:
        raise UserError(f"--log-level {level}: choose one of {', '.join(_LEVELS)}")
    handler, text = logging.StreamHandler(), "%(asctime)s %(levelname)s %(message)s"
    handler.setFormatter(_JsonLines() if as_json else logging.Formatter(text))
    logging.basicConfig(level=level.upper(), handlers=[handler])


def serve_metrics(address: str | None, insecure: bool) -> bool:
    """Serve Prometheus's default registry, if there is an address. Return whether there is."""
    if address is None:
        return False
    from prometheus_client import start_http_server

    from controlplane.api.address import is_loopback, split_address

    try:
        host, port = split_address(address)
        if not (insecure or is_loopback(host)):
            raise ValueError("anyone there could read jobs' names; add --insecure-metrics")
        start_http_server(port, host.strip("[]"))
    except ValueError as error:
        raise UserError(f"--metrics {address}: {error}") from None
    except OSError as error:
        raise UserError(f"cannot listen on {address}: {error.strerror}; change --metrics") from None
    return True
