"""What the agent asks of its host and its link: `python -m benchmarks.host`."""

import socket
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.figures import figure, main
from tests.support.labs import Fabric, start_lab
from tests.support.ranks import Crew

FABRIC = Fabric("star:8", rate="500mbit")
MIB = 1 << 20


def beside_tcp(rank, address):
    """h1 sends a TCP stream to h2 while all hosts sum without a pause. Zeros would not be sent."""
    tensor, over, moved = torch.ones(4 * MIB), threading.Event(), [0]
    server = socket.create_server((address, 5001)) if rank == 1 else None
    dist.barrier()

    def stream():
        chunk = bytearray(MIB)
        with server.accept()[0] if server else socket.create_connection((address, 5001)) as flow:
            while server and (size := flow.recv_into(chunk)):
                moved[0] += size
            while not server and not over.is_set():
                flow.sendall(chunk)

    thread = threading.Thread(target=stream if rank < 2 else int)
    thread.start()
    dist.all_reduce(tensor)
    before, began = moved[0], time.monotonic()
    for work in [dist.all_reduce(tensor.clone(), async_op=True) for _ in range(10)]:
        work.wait()
    rates = [8 * size / (time.monotonic() - began) for size in (moved[0] - before, 160 * MIB)]
    over.set()
    thread.join()
    return rates


def tcp():
    with start_lab(FABRIC) as lab, Crew(lab) as crew:
        flow, ours = crew.run(beside_tcp, [1] * 8, lab.layout.node("h2").address)[1]
        detail = f"{flow / 1e6:.0f} Mbit/s, beside {ours / 1e6:.0f} Mbit/s of gradients"
        figure("a TCP flow's part of a shared link", flow / 5e6, "%", least=25, detail=detail)


def in_buckets(rank, count):
    times = []
    for _ in range(5):
        buckets = torch.ones(8 * MIB).chunk(count)
        dist.barrier()
        began = time.monotonic()
        for work in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
            work.wait()
        times.append(time.monotonic() - began)
    return sorted(times)[2]


def queue():
    with start_lab(FABRIC) as lab, Crew(lab) as crew:
        whole, queued = (max(crew.run(in_buckets, [1] * 8, count)) for count in (1, 16))
        detail = f"{queued * 1e3:.0f} ms, and {whole * 1e3:.0f} ms"
        figure("16 queued buckets of 2 MiB, over one of 32 MiB", queued / whole, "×", detail=detail)


def large_sums(rank):
    for _ in range(4):
        dist.all_reduce(torch.ones(64 * MIB))


def cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def footprint():
    for kind, path in ("bridge", "peer"), ("native", "switch"):
        with start_lab(Fabric("star:4", kind)) as lab, Crew(lab) as crew:
            crew.run(large_sums, [1] * 4)
            status = Path(f"/proc/{lab.pid('h1')}/status").read_text()
            peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            name = f"an agent's peak memory, 256 MiB on the {path} path"
            figure(name, peak, "MB", most=round(2 * 256 * MIB / 1e6 + 150))
            if kind == "native":
                time.sleep(3)
                pids = {node: lab.pid(node) for node in ("h1", "s1", "controller")}
                before = {node: cpu_seconds(pid) for node, pid in pids.items()}
                time.sleep(10)
                for node, pid in pids.items():
                    used = max(cpu_seconds(pid) - before[node], 0)
                    figure(f"part of a core that {node}'s idle daemon uses", used * 10, "%")


if __name__ == "__main__":
    main({"tcp": tcp, "queue": queue, "footprint": footprint})
