"""switchsum for stock Mininet. Run it as root, with the `mn` of switchsum's environment:

    mn --custom mininet/custom.py --switch native --controller switchsum --topo single,4

It adds the switches `native` and `bmv2`, the controller `switchsum`, and the topology
`switchsum,SPEC` for any SPEC that `switchsum run --topo` takes.
"""

import mininet.net

try:
    from switchsum.lab import stock
except ImportError as error:
    raise SystemExit(f"switchsum: {error}; run the `mn` that is installed beside it") from None

topos = {"switchsum": stock.topo}
switches = {"native": stock.NativeSwitch, "bmv2": stock.Bmv2Switch}
controllers = {"switchsum": stock.Controller}

# Mininet would raise the machine's sysctls here, which these switches do not need.
mininet.net.fixLimits = lambda: None


def cleanup() -> None:
    """Replaces mn's own, which kills processes by name. These nodes all end with mn anyway."""
