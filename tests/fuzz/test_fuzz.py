"""libFuzzer, with AddressSanitizer and UBSan, on the C that reads packets and requests.

A fixed number of seeded runs by default; `make fuzz` sets FUZZ_SECONDS for a longer search.
"""

import ctypes
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import ARP, Ether

from controlplane.entries import Identity, Lease, Neighbour, Route, lease_entries, switch_entries
from hostagent.engine import build
from hostagent.ipc.request import Kind, Type
from softswitch.datapath import Datapath, Impairment
from tests.support.inprocess import MAC, Switch, frame

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def _has_fuzzer():
    if not shutil.which("clang"):
        return False
    asked = subprocess.run(["clang", "-print-resource-dir"], capture_output=True, text=True)
    return any(Path(asked.stdout.strip()).glob("lib/*/libclang_rt.fuzzer*"))


pytestmark = [
    pytest.mark.skipif(not _has_fuzzer(), reason="needs clang and its sanitizer runtime"),
    pytest.mark.timeout(300 + int(os.environ.get("FUZZ_SECONDS", 0))),
]


def fuzz(folder, native, sources, seeds, must_reach):
    (corpus := folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    checks = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    flags = ["-O1", "-g", "-fno-inline", "-D_GNU_SOURCE=", f"-I{native}", f"-I{folder}", *checks]
    subprocess.run(["clang", *flags, *sources, "-lm", "-o", folder / "fuzzer"], check=True)
    seconds = os.environ.get("FUZZ_SECONDS")
    length = [f"-max_total_time={seconds}"] if seconds else ["-runs=15000", "-seed=1"]
    done = subprocess.run(
        [folder / "fuzzer", *length, "-print_coverage=1", corpus],
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    covered = re.findall(r"^COVERED_FUNC: .* edges: \S+ (\w+)", done.stderr, re.MULTILINE)
    if covered:  # names need llvm-symbolizer
        assert must_reach in " ".join(covered)


def header(kind, slot, lease, round_, exponent=150):
    return struct.pack("!BBHIIHH", 1, kind, slot, lease, round_, exponent, 0)


@pytest.mark.slow
def test_the_engine(tmp_path):
    def results(packets):
        for round_ in range(1, 7):
            for tree, positions in enumerate([2 * packets, 2]):
                for position in range(positions):
                    yield header(2, 2 * position + round_ % 2, tree + 1, round_) + bytes(
                        [0, 7, tree]
                    )

    seeds = [bytes([mode, 1]) + b"".join(results(8 >> mode % 4)) for mode in range(12)]
    fuzz_agent(tmp_path, "fuzz_engine.c", seeds, "decode_32")


@pytest.mark.slow
def test_the_queue_of_requests(tmp_path):
    def request(kind, count, buffer=0, type_=Type.FLOAT32):
        return struct.pack("<BBBBIQQ", kind, 0, type_, 0, 5, count, buffer)

    sums = request(Kind.SUM, 3000, 1 << 20) + request(Kind.SUM, 300, (1 << 20) + (1 << 16))
    seeds = [bytes([mode]) + sums + request(Kind.BARRIER, 0) for mode in range(4)]
    seeds += [b"\1" + request(Kind.EXACT, 300, type_=each) for each in Type]
    fuzz_agent(tmp_path, "fuzz_requests.c", seeds, "reduce_int16")


def fuzz_agent(folder, harness, seeds, must_reach):
    """The harness includes engine.c, whose functions are static."""
    (folder / "protocol.h").write_text(build.protocol_header())
    sources = [path for path in build.NATIVE.glob("*.c") if path.name != "engine.c"]
    fuzz(folder, build.NATIVE, [HERE / harness, *sources], seeds, must_reach)


class Recorder(Datapath):
    """Writes down the calls that set the switch up, as C."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def _call(self, name, *arguments):
        super()._call(name, *arguments)
        texts = ["&translated_program"] if name == "load" else map(self._literal, arguments)
        self.lines.append(f"if (datapath_{name}(datapath, {', '.join(texts)})) abort();")

    @staticmethod
    def _literal(value):
        if not isinstance(value, bytes | ctypes.Array):
            return str(value or 0)
        data = bytes(value) + bytes(8)
        words = struct.unpack_from(f"{len(data) // 8}Q", data)
        return f"(const void *)(const uint64_t[]){{{', '.join(f'{word}u' for word in words)}}}"


@pytest.mark.slow
def test_the_native_switch(tmp_path):
    own, ends = ("10.0.0.99", 9), [(f"10.0.0.{n}", 9) for n in range(4)]
    identity = Identity(MAC, *own)
    near = [Neighbour(port, MAC, *end) for port, end in enumerate(ends)]
    with Recorder() as datapath:
        datapath.add_port(3, entering=Impairment(loss=0.2), leaving=Impairment(loss=0.2))
        switch = Switch(range(3), datapath=datapath)
        switch.insert(switch_entries(identity, [Route(n.address, n.port, MAC) for n in near]))
        switch.insert(lease_entries(identity, Lease(1, 0, 8, (near[0],), None, 1)))
        switch.insert(lease_entries(identity, Lease(2, 16376, 8, tuple(near[1:3]), near[3], 2)))
        (tmp_path / "tables.inc").write_text("\n".join(datapath.lines))
        (program := tmp_path / "program.c").write_text(datapath.program.source)

    plain, words = bytes(10), bytes(1024)
    udp_batch = struct.pack("=BBHHHH", 1, 5, 42, 1040, 34, 6)
    tcp_batch = struct.pack("=BBHHHH", 1, 1, 54, 100, 34, 16)
    macs = {"src": MAC, "dst": MAC}
    seeds = [
        b"\0" + plain + frame(ends[0], own, header(1, 1, 1, 1) + words),
        b"\0" + udp_batch + frame(ends[0], own, (header(1, 2, 1, 2) + words) * 3),
        b"\1" + plain + frame(ends[1], own, header(1, 7, 2, 1) + words),
        b"\2" + plain + frame(ends[2], own, header(1, 7, 2, 1) + words),
        b"\3" + udp_batch + frame(ends[3], own, (header(2, 7, 2, 1) + words) * 2),
        b"\1"
        + tcp_batch
        + bytes(Ether(**macs) / IP(src=ends[1][0], dst=ends[3][0]) / TCP() / words),
        b"\1" + plain + bytes(Ether(**macs) / ARP(hwsrc=MAC, psrc=ends[1][0], pdst=own[0])),
    ]
    native = ROOT / "softswitch/native"
    fuzz(
        tmp_path,
        native,
        [HERE / "fuzz_switch.c", program, *native.glob("*.c")],
        seeds,
        "frame_split",
    )
