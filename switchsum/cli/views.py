"""The controller's status as rows of plain data, and those rows as tables for people."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.padding import Padding
from rich.table import Table

from controlplane.api import controller_pb2 as pb

Row: TypeAlias = dict[str, Any]

_WIDEST_NAME = 20
_NUMBERS = {"hosts", "slots", "share", "priority", "free", "leases"}


@dataclass(frozen=True)
class View:
    rows: Callable[[pb.StatusReply], list[Row]]
    """What --json prints."""
    cells: Callable[[Row], Mapping[str, object]]
    """A row's cells by title. The last is prose, and takes the width that the others leave."""
    empty: str
    prose_below: bool = False
    """Whether the prose is so long that it goes under its row."""

    def show(self, rows: Sequence[Row]) -> None:
        if not rows:
            print(self.empty)
            return
        cells = [{title: str(cell) for title, cell in self.cells(row).items()} for row in rows]
        *titles, prose = cells[0]
        widths = {
            title: min(max(len(title), *(cell_len(row[title]) for row in cells)), _WIDEST_NAME)
            for title in titles
        }
        console = Console(markup=False, emoji=False, highlight=False)
        with console.capture() as captured:
            if self.prose_below:
                for row in cells:
                    console.print(_table(widths, [row], header=row is cells[0]))
                    console.print(Padding.indent(row[prose], 4))
            else:
                console.print(_table(widths | {prose: None}, cells, header=True))
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _table(widths: Mapping[str, int | None], rows: Sequence[Row], header: bool) -> Table:
    table = Table(box=None, pad_edge=False, show_header=header)
    for title, width in widths.items():
        side: JustifyMethod = "right" if title in _NUMBERS else "left"
        table.add_column(title, overflow="fold", width=width, justify=side)
    for row in rows:
        table.add_row(*(row[title] for title in widths))
    return table


def _path(share: float) -> str:
    return "switch" if share == 1 else "switch+peer" if share else "peer"


def _group(group: pb.GroupStatus, leases: Sequence[pb.LeaseStatus]) -> Row:
    roots = [lease for lease in leases if not lease.parent]
    share = round(sum((lease.share for lease in roots), 0.0), 6)
    path, reason = "waiting" if group.waiting else _path(share), group.reason
    if gossiping := group.HasField("gossip"):
        path = "gossip"
        reason = f"{group.gossip.reason}; the copies are {group.gossip.distance:.2%} apart"
    return {
        "group": group.name,
        "hosts": [host.name for host in group.hosts],
        "path": path,
        "slots": sum(lease.slots for lease in roots),
        "share": share,
        "switches": list(dict.fromkeys(lease.switch for lease in leases)),
        "saturated": group.saturated,
        "gain": group.split.gain if group.HasField("split") else None,
        "bottleneck": group.split.bottleneck or None,
        "measured": group.split.measured,
        "distance": group.gossip.distance if gossiping else None,
        "reason": reason,
    }


def _jobs(status: pb.StatusReply) -> list[Row]:
    leases = defaultdict(list)
    for lease in status.leases:
        leases[lease.job, lease.group].append(lease)
    rows = []
    for job in status.jobs:
        groups = [_group(group, leases[job.name, group.name]) for group in job.groups]
        shares = [group["share"] for group in groups if group["path"] != "waiting"]
        share = round(sum(shares) / len(shares), 6) if shares else 0.0
        hosts = {(host.name, host.address): host.name for g in job.groups for host in g.hosts}
        reasons = Counter(group["reason"] for group in groups)
        distances = [group["distance"] for group in groups if group["path"] == "gossip"]
        if len(groups) > 1:
            why = "\n".join(f"{n} group{'s' * (n > 1)}: {text}" for text, n in reasons.items())
        else:
            [why] = reasons
        rows.append(
            {
                "job": job.name,
                "hosts": list(hosts.values()),
                "path": "gossip" if distances else _path(share) if shares else "waiting",
                "slots": sum(group["slots"] for group in groups),
                "share": share,
                "priority": job.priority,
                "weight": job.weight,
                "arrived": job.arrived,
                "distance": max(distances, default=None),
                "reason": why,
                "groups": groups,
            }
        )
    for name in sorted(status.priorities.keys() - {job.name for job in status.jobs}):
        rows.append(
            {"job": name, "hosts": [], "path": "absent", "slots": 0, "share": 0.0}
            | {"priority": status.priorities[name], "weight": None, "arrived": None}
            | {"distance": None, "reason": "its priority is kept for when it arrives", "groups": []}
        )
    return rows


def _switches(status: pb.StatusReply) -> list[Row]:
    jobs: dict[str, list[str]] = defaultdict(list)
    for lease in status.leases:
        jobs[lease.switch].append(lease.job)
    return [
        {"switch": switch.name}
        | _fields(switch, "state drained aggregates slots free_slots words p4runtime reason note")
        | {"server": switch.server or None, "rate": switch.rate or None}
        | {"leases": len(jobs[switch.name]), "jobs": list(dict.fromkeys(jobs[switch.name]))}
        for switch in status.switches
    ]


def _leases(status: pb.StatusReply) -> list[Row]:
    return [
        _fields(lease, "id job group switch base slots share installed")
        | {"parent": lease.parent or None, "children": list(lease.children)}
        for lease in status.leases
    ]


def _events(status: pb.StatusReply) -> list[Row]:
    return [_fields(event, "time job text cause") for event in status.events]


def _fields(message: object, names: str) -> Row:
    return {name: getattr(message, name) for name in names.split()}


def _percent(share: float) -> str:
    """Only all is 100%, and only nothing 0%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def _some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    return " ".join(listed[:most]) + (f" and {len(listed) - most} more" * (len(listed) > most))


def _job_cells(row: Row) -> Row:
    return {
        "job": row["job"],
        "hosts": len(row["hosts"]),
        "path": row["path"],
        "slots": row["slots"],
        "share": _percent(row["share"]),
        "priority": row["priority"],
        "why": row["reason"],
    }


def _switch_cells(row: Row) -> Row:
    idle = "" if row["aggregates"] else "it only forwards"
    notes = [
        idle or (f"for {_some(row['jobs'])}" if row["jobs"] else ""),
        f"its server takes {row['rate'] / 1e6:,.0f} Mbit/s" if row["rate"] else "",
        row["note"],
    ]
    return {
        "switch": row["switch"],
        "state": row["state"] + ", drained" * row["drained"],
        "slots": row["slots"],
        "free": row["free_slots"],
        "leases": row["leases"],
        "note": row["reason"] or "; ".join(filter(None, notes)),
    }


def _lease_cells(row: Row) -> Row:
    return {
        "lease": row["id"],
        "job": row["job"],
        "switch": row["switch"],
        "range": f"{row['base']}-{row['base'] + row['slots'] - 1}",
        "share": _percent(row["share"]),
        "parent": row["parent"] or "-",
        "children": _some(row["children"]) + " (not installed yet)" * (not row["installed"]),
    }


def _event_cells(row: Row) -> Row:
    recent = time.time() - row["time"] < 20 * 3600
    return {
        "time": time.strftime("%T" if recent else "%b %d %T", time.localtime(row["time"])),
        "event": row["text"] + (f"\ncause: {row['cause']}" if row["cause"] else ""),
    }


VIEWS = {
    "jobs": View(_jobs, _job_cells, "no job is running", prose_below=True),
    "switches": View(_switches, _switch_cells, "the topology has no switch"),
    "leases": View(_leases, _lease_cells, "no lease is held"),
    "events": View(_events, _event_cells, "nothing has happened yet"),
}
