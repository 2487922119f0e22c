"""Reads the tables of a lab's native switches, from the controller's node."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

import finsy as fy

from controlplane.api import credentials
from controlplane.driver import tables
from controlplane.driver.session import Session, open_channel
from controlplane.topology import load_topology
from p4src import pipeline


def lab_tables(lab) -> dict[str, list[str]]:
    """Each switch's entries and multicast groups, in comparable form."""
    reader = lab.execute("controller", [sys.executable, "-P", __file__, lab.folder])
    assert reader.wait(120) == 0, str(reader)
    return json.loads(reader.stdout)


async def _read(folder: Path) -> dict[str, list[str]]:
    keys, found = credentials.load(folder / "credentials"), {}
    queries = tables.queries(fy.P4Schema(pipeline.builtin().p4info))
    for switch in load_topology(str(folder / "topology.yaml")).switches:
        async with open_channel(switch.p4runtime, keys) as channel:
            with contextlib.closing(Session(channel, switch.device_id)) as session:
                rows = tables.index(await session.read(queries))
        found[switch.name] = sorted(str(row.entity) for row in rows.values())
    return found


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_read(Path(sys.argv[1])))))
