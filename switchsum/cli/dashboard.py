"""The controller's status as `switchsum top` shows it."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from rich.console import Group
from rich.table import Table
from rich.text import Text

from controlplane.api import controller_pb2 as pb
from switchsum.cli.views import VIEWS, Row

_DECISIONS = 6


def facts(status: pb.StatusReply) -> dict[str, list[Row]]:
    jobs = []
    for job, row in zip(status.jobs, VIEWS["jobs"].rows(status), strict=False):
        activities = [group.activity for group in job.groups]
        hosts = {rank: h.name for group in job.groups for h in group.hosts for rank in h.ranks}
        late = sorted({rank for activity in activities for rank in activity.waits_for})
        path, reason = row["path"], row["reason"]
        # A job that holds leases may have found that they carry nothing. An idle group cannot know.
        busy = [a for a in activities if a.rate] or activities
        if path.startswith("switch") and (fallen := [a for a in busy if a.path == "peer"]):
            path = "switch+peer" if any(a.path == "switch" for a in busy) else "peer"
            reason = fallen[0].reason
        jobs.append(
            {key: row[key] for key in ("job", "hosts", "slots")}
            | {
                "path": path,
                "reason": reason,
                "rate": sum(activity.rate for activity in activities),
                "retransmits": sum(activity.retransmits for activity in activities),
                "waits_for": [{"rank": rank, "host": hosts.get(rank, "")} for rank in late],
            }
        )
    held: dict[str, Counter[str]] = defaultdict(Counter)
    for lease in status.leases:
        held[lease.switch][lease.job] += lease.slots
    switches = [row | {"held": dict(held[row["switch"]])} for row in VIEWS["switches"].rows(status)]
    decisions = [row for row in VIEWS["events"].rows(status) if row["cause"]]
    return {"jobs": jobs, "switches": switches, "decisions": decisions[-_DECISIONS:]}


def _table(titles: str, rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for title in titles.split(","):
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table


def picture(now: dict[str, list[Row]], trouble: str = "") -> Group:
    jobs = (
        (
            *(job["job"], len(job["hosts"]), job["path"], job["slots"]),
            f"{job['rate'] / 1e6:.1f}",
            job["retransmits"],
            ", ".join(f"rank {late['rank']} ({late['host']})" for late in job["waits_for"][:4]),
        )
        for job in now["jobs"]
    )
    # Of a large fabric, the switches that something is going on with come first.
    switches = (
        (
            *(row["switch"], row["state"] + ", drained" * row["drained"]),
            f"{row['free_slots']} of {row['slots']}",
            row["reason"] or ", ".join(f"{job} {slots}" for job, slots in row["held"].items()),
        )
        for row in sorted(now["switches"], key=lambda row: (row["state"] == "up", not row["held"]))
    )
    decisions = (
        (time.strftime("%T", time.localtime(row["time"])), f"{row['text']} ({row['cause']})")
        for row in reversed(now["decisions"])
    )
    return Group(
        *[Text(trouble, "red")] * bool(trouble),
        _table("job,hosts,path,slots,Mbit/s,resent,waits for", jobs),
        *(f"{job['job']}: {job['reason']}" for job in now["jobs"] if job["path"] != "switch"),
        "",
        _table("time,decision", decisions),
        "",
        _table("switch,state,free,slots held", switches),
    )
