"""All-reduce beside Gloo, as `switchsum bench` times it: `python -m benchmarks.allreduce`."""

from dataclasses import replace

from benchmarks.figures import figure, main, spread
from benchmarks.sides import beside_gloo, faster, in_turns, milliseconds, side
from switchsum.bench import mpi
from switchsum.bench.measure import Result, Timing, compare, measure
from switchsum.bench.pace import Pace
from switchsum.bench.sizes import BARRIER, format_size
from switchsum.lab.fabric import Fabric

MIB = 1 << 20
USUAL = Fabric("star:8", rate="500mbit")
OVER_MPI = {BARRIER: None, 1 << 10: 0.7, 16 << 10: 1, 256 << 10: 1.2}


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


def with_mpi(sizes: list[int], iterations: int) -> list[Timing]:
    return measure("mpi", replace(USUAL, switch="bridge"), sizes, iterations)


def headline() -> None:
    """At 1 Gbit/s the cores are nearly full, so the figure scatters."""
    for rate in "1gbit", USUAL.rate:
        [(ours, gloo)] = beside_gloo(replace(USUAL, rate=rate), {16 * MIB: Pace(3, 1)}).values()
        faster(f"16 MiB, 8 hosts, {rate}", ours, gloo, least=1.6)
    if mpi.launcher():
        faster("  over Open MPI", ours, with_mpi([16 * MIB] * len(ours), 1))


def unshaped() -> None:
    """Without a switch. Here the cores are the limit."""
    for hosts, iterations in (2, 9), (8, 3):
        fabric = Fabric(f"star:{hosts}", "bridge")
        [runs] = beside_gloo(fabric, {64 * MIB: Pace(iterations, warm_ups=1)}).values()
        faster(f"64 MiB, {hosts} hosts, unshaped, no switch", *runs, least=1.1)


def switched() -> None:
    """The switch shares the cores that Gloo has to itself."""
    fabric, paces = replace(USUAL, rate=None), [(64 * MIB, Pace(5, 1))]
    with side("switchsum", fabric) as ours, side("gloo", replace(fabric, switch="bridge")) as gloos:
        (hidden, clear), (gloo, _) = in_turns(
            lambda: ours(paces) + gloos(paces), lambda: [*ours(paces, SWITCHSUM_ENCRYPT="0"), None]
        )
    for name, runs in ("encrypted", hidden), ("in the clear", clear):
        faster(f"64 MiB, 8 hosts, unshaped, {name}", runs, gloo, least=1)
        cpu = [a.cpu_seconds_per_gb / b.cpu_seconds_per_gb for a, b in zip(runs, gloo, strict=True)]
        spread("  our ranks' and agents' CPU time, as a part of Gloo's", cpu, most=0.55)
        rates = [8 / run.cpu_seconds_per_gb for run in runs]
        spread("  Gbit/s of tensors that one core of a host carries", rates)
        rates = [8 / run.switch_cpu_seconds_per_gb for run in runs]
        spread("  Gbit/s from all its hosts that one core of a switch carries", rates)
    costs = [
        a.cpu_seconds_per_gb - b.cpu_seconds_per_gb for a, b in zip(hidden, clear, strict=True)
    ]
    spread("a host's CPU seconds for encrypting a GB of lanes", costs, "s", most=0.5)


def small_name(size: int, baseline: str) -> str:
    return f"{format_size(size) if size else 'barrier'}, 8 hosts, 500mbit, over {baseline}"


def small() -> None:
    """Gloo is far behind here, and a few iterations show that."""
    paces = dict.fromkeys(OVER_MPI, Pace(3, warm_ups=1, burst=10, cpu=False))
    for size, runs in beside_gloo(USUAL, paces).items():
        faster(small_name(size, "Gloo"), *runs, least=5 if size <= 1024 else 1)


def openmpi() -> None:
    if not mpi.launcher():
        print("Open MPI is not installed")
        return
    paces = [(size, Pace(15, cpu=False)) for size in OVER_MPI]
    with side("switchsum", USUAL) as ours:
        sizes = in_turns(lambda: ours(paces), lambda: with_mpi(list(OVER_MPI), 15))
    for (size, least), runs in zip(OVER_MPI.items(), sizes, strict=True):
        faster(small_name(size, "Open MPI"), *runs, least=least)


def sizes() -> None:
    short, long = [MIB, 4 * MIB], [4**n for n in range(13, 15)]
    for result in compare(USUAL, short, 9).results + compare(USUAL, long, 3).results:
        speedup("8 hosts, 500mbit", result, 1)


def loss() -> None:
    paces = [(16 * MIB, Pace(5, warm_ups=1))]
    with side("switchsum", USUAL) as whole, side("switchsum", replace(USUAL, loss=0.01)) as leaky:
        [(clean, lossy)] = in_turns(lambda: whole(paces), lambda: leaky(paces))
    kept = [100 * a.median_seconds / b.median_seconds for a, b in zip(clean, lossy, strict=True)]
    detail = f"{milliseconds(lossy)}, without loss {milliseconds(clean)}"
    spread("speed kept with 1% loss", kept, "%", least=90, detail=detail)


def targets() -> None:
    native, bmv2 = (seconds(Fabric("star:4", kind), 16 * MIB, 5) for kind in ("native", "bmv2"))
    rates = (4 * 16 * MIB * 8 / time / 1e6 for time in (native, bmv2))
    detail = "{:.0f} and {:.0f} Mbit/s into the switch".format(*rates)
    figure(
        "native switch over BMv2, 4 hosts, unshaped", bmv2 / native, "×", least=30, detail=detail
    )


if __name__ == "__main__":
    parts = headline, unshaped, switched, small, openmpi, sizes, loss, targets
    main({part.__name__: part for part in parts})
