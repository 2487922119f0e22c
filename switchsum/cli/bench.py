"""`switchsum bench`: all-reduce and barrier, timed beside Gloo on the same links."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from switchsum.cli import fabric as flags
from switchsum.cli.errors import UserError


def bench(
    sizes: Annotated[
        str,
        typer.Option(metavar="LIST", help="Sizes of float32 tensors, and `barrier`, with commas."),
    ] = "barrier,1KiB,1MiB,16MiB",
    iterations: Annotated[
        int, typer.Option(metavar="N", min=1, max=100_000, help="Timed runs of each size.")
    ] = 7,
    nproc_per_host: Annotated[
        int, typer.Option(metavar="K", min=1, max=1024, help="Ranks on each host.")
    ] = 1,
    gloo: Annotated[bool, typer.Option(help="Time Gloo too, on bridges.")] = True,
    as_json: flags.Json = False,
    topo: flags.Topo = None,
    switch: flags.Switch = None,
    slots: flags.Slots = None,
    pipeline: flags.Pipeline = None,
    rate: flags.Rate = None,
    loss: flags.Loss = None,
    delay: flags.Delay = None,
    seed: flags.Seed = None,
    policy: flags.Policy = None,
    interval: flags.Interval = None,
    saturation: flags.Saturation = None,
) -> None:
    """Time all-reduce beside Gloo on the same links, and check every result."""
    from rich.console import Console

    from switchsum.bench import report
    from switchsum.bench.measure import compare
    from switchsum.bench.sizes import parse_sizes

    try:
        cases = parse_sizes(sizes)
    except ValueError as error:
        raise UserError(f"--sizes: {error}") from None
    fabric = flags.fabric_of(flags.given(locals()))

    def progress(text: str) -> None:
        if sys.stderr.isatty():
            print(text, file=sys.stderr)

    with flags.tidy_end():
        comparison = compare(fabric, cases, iterations, nproc_per_host, gloo, progress)
    if as_json:
        print(json.dumps(asdict(comparison), indent=2, default=str))
    else:
        Console(markup=False, highlight=False).print(
            report.title(comparison), report.table(comparison)
        )
