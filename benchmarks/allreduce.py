"""All-reduce beside Gloo, as `switchsum bench` times it: `python -m benchmarks.allreduce`."""

from dataclasses import replace

from benchmarks.figures import RUNS, figure, main, spread
from switchsum.bench import mpi
from switchsum.bench.measure import Result, compare
from switchsum.bench.sizes import BARRIER, format_size
from switchsum.lab.fabric import Fabric

MIB = 1 << 20
USUAL = Fabric("star:8", rate="500mbit")


def speedup(setting: str, result: Result, least: float | None) -> None:
    assert result.gloo and result.speedup
    size = format_size(result.bytes) if result.bytes else "barrier"
    ours, gloo = 1e3 * result.switchsum.median_seconds, 1e3 * result.gloo.median_seconds
    detail = f"{ours:.4g} ms on the {result.switchsum.path} path, Gloo {gloo:.4g} ms"
    figure(f"{size}, {setting}", result.speedup, "×", least=least, detail=detail)


def seconds(fabric: Fabric, size: int, iterations: int) -> float:
    timing = compare(fabric, [size], iterations, gloo=False).results[0].switchsum
    assert timing.path == "switch", timing.path
    return timing.median_seconds


def headline() -> None:
    """At 1 Gbit/s the cores are nearly full, so the figure scatters."""
    (result,) = compare(USUAL, [16 * MIB], 15, with_mpi=bool(mpi.launcher())).results
    speedup("8 hosts, 500mbit", result, 1.6)
    if result.mpi:
        detail = f"{1e3 * result.mpi.median_seconds:.4g} ms"
        figure("  over Open MPI", over_mpi(result), "×", detail=detail)
    runs = [compare(replace(USUAL, rate="1gbit"), [16 * MIB], 15).results[0] for _ in range(RUNS)]
    spread("16 MiB, 8 hosts, 1gbit", [run.speedup for run in runs], "×", least=1.6)
    spread("  switchsum", [1e3 * run.switchsum.median_seconds for run in runs], "ms")
    spread("  Gloo", [1e3 * run.gloo.median_seconds for run in runs], "ms")


def over_mpi(result: Result) -> float:
    assert result.mpi
    return result.mpi.median_seconds / result.switchsum.median_seconds


def unshaped() -> None:
    """Here the cores are the limit."""
    fabric = replace(USUAL, rate=None)
    runs = [compare(fabric, [64 * MIB], 9).results[0] for _ in range(RUNS)]
    spread("64 MiB, 8 hosts, unshaped", [run.speedup for run in runs], "×", least=0.9)
    ratios = [run.gloo.cpu_seconds_per_gb / run.switchsum.cpu_seconds_per_gb for run in runs]
    spread("Gloo's CPU time over our ranks' and agents'", ratios, "×", least=1.43)
    rates = [8 / run.switchsum.cpu_seconds_per_gb for run in runs]
    spread("Gbit/s of tensors that one core of a host carries", rates)
    rates = [8 / run.switchsum.switch_cpu_seconds_per_gb for run in runs]
    spread("Gbit/s from all its hosts that one core of a switch carries", rates)
    runs = [compare(replace(fabric, switch="bridge"), [64 * MIB], 9).results[0] for _ in runs]
    spread("64 MiB, 8 hosts, unshaped, no switch", [run.speedup for run in runs], "×", least=0.6)


def small() -> None:
    targets = {BARRIER: None, 1 << 10: 0.6, 16 << 10: 0.8, 256 << 10: 1.2}
    runs = [compare(USUAL, list(targets), 15, with_mpi=bool(mpi.launcher())) for _ in range(RUNS)]
    for results in zip(*(run.results for run in runs), strict=True):
        size = results[0].bytes
        name = f"{format_size(size) if size else 'barrier'}, 8 hosts, 500mbit"
        spread(name, [1e3 * each.switchsum.median_seconds for each in results], "ms")
        spread(
            "  over Gloo", [each.speedup for each in results], "×", least=5 if size <= 1024 else 1
        )
        if all(each.mpi for each in results):
            spread("  over Open MPI", [*map(over_mpi, results)], "×", least=targets[size])


def sizes() -> None:
    short, long = [MIB, 4 * MIB], [4**n for n in range(13, 15)]
    for result in compare(USUAL, short, 9).results + compare(USUAL, long, 3).results:
        speedup("8 hosts, 500mbit", result, 1)


def loss() -> None:
    clean, lossy = (seconds(replace(USUAL, loss=p), 16 * MIB, 9) for p in (0, 0.01))
    detail = f"{lossy * 1e3:.4g} ms, without loss {clean * 1e3:.4g} ms"
    figure("speed kept with 1% loss", 100 * clean / lossy, "%", least=70, detail=detail)


def peer() -> None:
    fabric = replace(USUAL, switch="bridge")
    runs = [compare(fabric, [4 * MIB, 16 * MIB, 64 * MIB], 5).results for _ in range(RUNS)]
    for results in zip(*runs, strict=True):
        name = f"{format_size(results[0].bytes)}, 8 hosts, 500mbit, no switch"
        spread(name, [each.speedup for each in results], "×", least=round(1 / 1.15, 3))


def targets() -> None:
    native, bmv2 = (seconds(Fabric("star:4", kind), 16 * MIB, 5) for kind in ("native", "bmv2"))
    rates = (4 * 16 * MIB * 8 / time / 1e6 for time in (native, bmv2))
    detail = "{:.0f} and {:.0f} Mbit/s into the switch".format(*rates)
    figure(
        "native switch over BMv2, 4 hosts, unshaped", bmv2 / native, "×", least=30, detail=detail
    )


if __name__ == "__main__":
    main({part.__name__: part for part in (headline, unshaped, small, sizes, loss, peer, targets)})
