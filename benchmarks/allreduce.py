"""All-reduce beside Gloo, as `switchsum bench` times it: `python -m benchmarks.allreduce`."""

from dataclasses import replace

from benchmarks.figures import figure, main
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
    for rate, least in ("500mbit", 1.6), ("1gbit", 1.6):
        (result,) = compare(replace(USUAL, rate=rate), [16 * MIB], 15).results
        speedup(f"8 hosts, {rate}", result, least)


def unshaped() -> None:
    """Here the cores are the limit."""
    fabric = replace(USUAL, rate=None)
    (result,) = compare(fabric, [64 * MIB], 15).results
    speedup("8 hosts, unshaped", result, 0.9)
    assert result.gloo
    ours, gloo = result.switchsum.cpu_seconds_per_gb, result.gloo.cpu_seconds_per_gb
    switch = result.switchsum.switch_cpu_seconds_per_gb
    assert ours and gloo and switch
    detail = f"{gloo:.2f} and {ours:.2f} s for each GB and host"
    figure(
        "Gloo's CPU time over our ranks' and agents'", gloo / ours, "×", least=1.43, detail=detail
    )
    figure("Gbit/s of tensors that one core of a host carries", 8 / ours)
    figure("Gbit/s from all its hosts that one core of a switch carries", 8 / switch)
    (result,) = compare(replace(fabric, switch="bridge"), [64 * MIB], 15).results
    speedup("8 hosts, unshaped, no switch", result, 0.6)


def small() -> None:
    over_mpi = {BARRIER: None, 1 << 10: 0.6, 16 << 10: 0.8, 256 << 10: 1.2}
    for result in compare(USUAL, list(over_mpi), 25, with_mpi=bool(mpi.launcher())).results:
        speedup("8 hosts, 500mbit", result, 5 if result.bytes <= 1024 else 1)
        if result.mpi:
            theirs = result.mpi.median_seconds
            ratio, least = theirs / result.switchsum.median_seconds, over_mpi[result.bytes]
            figure("  over Open MPI", ratio, "×", least=least, detail=f"{1e3 * theirs:.4g} ms")


def sizes() -> None:
    short, long = [4, 4096, 4100, *(4**n for n in range(7, 12))], [4**n for n in range(12, 15)]
    for result in compare(USUAL, short, 9).results + compare(USUAL, long, 3).results:
        speedup("8 hosts, 500mbit", result, 1)


def loss() -> None:
    clean, lossy = (seconds(replace(USUAL, loss=p), 16 * MIB, 9) for p in (0, 0.01))
    detail = f"{lossy * 1e3:.4g} ms, without loss {clean * 1e3:.4g} ms"
    figure("speed kept with 1% loss", 100 * clean / lossy, "%", least=70, detail=detail)


def peer() -> None:
    for result in compare(
        replace(USUAL, switch="bridge"), [4 * MIB, 16 * MIB, 64 * MIB], 5
    ).results:
        speedup("8 hosts, 500mbit, no switch", result, round(1 / 1.15, 3))


def targets() -> None:
    native, bmv2 = (seconds(Fabric("star:4", kind), 16 * MIB, 5) for kind in ("native", "bmv2"))
    rates = (4 * 16 * MIB * 8 / time / 1e6 for time in (native, bmv2))
    detail = "{:.0f} and {:.0f} Mbit/s into the switch".format(*rates)
    figure(
        "native switch over BMv2, 4 hosts, unshaped", bmv2 / native, "×", least=30, detail=detail
    )


if __name__ == "__main__":
    main({part.__name__: part for part in (headline, unshaped, small, sizes, loss, peer, targets)})
