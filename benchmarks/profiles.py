"""All-reduce at Tofino's packet sizes: `python -m benchmarks.profiles`."""

from dataclasses import replace

from benchmarks.allreduce import MIB
from benchmarks.figures import figure, main
from p4src import pipeline
from switchsum.bench.measure import measure
from switchsum.lab.fabric import Fabric

FABRIC = Fabric("star:8", rate="250mbit")


def words():
    (gloo,) = measure("gloo", replace(FABRIC, switch="bridge"), [16 * MIB], 7)
    for count, least in (32, 1.15), (64, 1.35):
        fabric = replace(FABRIC, pipeline=pipeline.builtin_directory(count))
        (ours,) = measure("switchsum", fabric, [16 * MIB], 7)
        times = ours.median_seconds, gloo.median_seconds
        detail = f"{times[0] * 1e3:.0f} ms on the {ours.path} path, Gloo {times[1] * 1e3:.0f} ms"
        name = f"16 MiB, 8 hosts, 250mbit, {count} words"
        figure(name, times[1] / times[0], "×", least=least, detail=detail)


if __name__ == "__main__":
    main({"words": words})
