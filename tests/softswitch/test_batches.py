"""Offloaded frames, injected in memory."""

import random

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Ether

from softswitch.datapath import Datapath, Impairment, Offload
from softswitch.layout import Call
from tests.support.bmv2_json import assign, op, reflector, router

SIZE = 100
UDP_BATCH = Offload(1, 5, 42, SIZE, 34, 6)
TCP_BATCH = Offload(1, 1, 54, SIZE, 34, 16)


def payload(count):
    return b"".join(n.to_bytes(4) * (SIZE // 4) for n in range(count))


def frame(transport, data):
    ethernet = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
    return bytes(ethernet / IP(src="10.0.0.1", dst="10.0.0.2") / transport / data)


def completed(output):
    """The packet after the kernel has finished its checksum, which must then be right."""
    packet = Ether(output.frame)
    if output.offload.flags:
        covered = output.frame[output.offload.csum_start :]
        total = int.from_bytes(covered + bytes(len(covered) % 2)) % 0xFFFF
        packet[2].chksum = 0xFFFF - total
    expected = packet.copy()
    del expected[IP].chksum, expected[IP].len, expected[2].chksum
    assert bytes(packet) == bytes(expected)
    return packet


def route_all(datapath):
    router().load(datapath)
    datapath.set_default("routes", Call(1, (1, 2)))


def test_the_program_sees_each_udp_packet_and_the_batch_leaves_whole(datapath):
    reflector().load(datapath)
    data = payload(40) + b"\0\0\0\x63end"
    (output,) = datapath.inject(2, frame(UDP(sport=1, dport=2), data), UDP_BATCH)
    assert (output.port, output.offload) == (2, UDP_BATCH)
    expected = bytearray(data)
    expected[3::SIZE] = bytes(n + 1 for n in data[3::SIZE])
    assert bytes(completed(output)[UDP].payload) == expected


@pytest.mark.parametrize(("limit", "counts"), [(128, [128, 72]), (64, [64, 64, 64, 8])])
def test_batches_keep_to_the_segment_limit(bare, limit, counts):
    bare.add_port(1, max_segments=limit)
    route_all(bare)
    outputs = bare.inject(1, frame(UDP(sport=1, dport=2), payload(200)), UDP_BATCH)
    assert [(len(output.frame) - 42) // SIZE for output in outputs] == counts
    assert b"".join(output.frame[42:] for output in outputs) == payload(200)


@pytest.mark.parametrize("width", [32, 128])
@pytest.mark.parametrize("varies", [False, True])
def test_replicas_form_a_batch_each_and_share_only_equal_payloads(datapath, width, varies):
    program = reflector()
    program.config["header_types"][4]["fields"][0][1] = width
    program.run(assign("std.mcast_grp", 1))
    steps = [assign("udp.dst", "std.egress_rid")]
    if varies:
        steps.append(assign("data.word", op("+", "data.word", "std.egress_rid")))
    program.run(*steps, egress=True)
    program.load(datapath)
    replicas = [(1, 10), (1, 20), (2, 30)]
    datapath.set_group(1, replicas)
    outputs = datapath.inject(0, frame(UDP(sport=1, dport=2), payload(20)), UDP_BATCH)
    for output, (port, instance) in zip(outputs, replicas, strict=True):
        expected = bytearray(payload(20))
        expected[width // 8 - 1 :: SIZE] = bytes(n + 1 + instance * varies for n in range(20))
        assert (output.port, completed(output)[UDP].dport) == (port, instance)
        assert output.frame[42:] == expected


def test_a_tcp_batch_is_routed_as_one_packet(datapath):
    route_all(datapath)
    (output,) = datapath.inject(0, frame(TCP(), payload(600)), TCP_BATCH)
    assert output.offload._replace(hdr_len=54) == TCP_BATCH
    assert completed(output)[IP].ttl == 63
    assert output.frame[54:] == payload(600)


def test_a_wrong_checksum_is_not_repaired(datapath):
    route_all(datapath)
    sent = frame(UDP(sport=1, dport=2, chksum=0x1234), b"data")
    (output,) = datapath.inject(0, sent)
    assert (output.frame[34:], output.offload) == (sent[34:], Offload())
    damaged = bytearray(frame(UDP(sport=1, dport=2), payload(5)))
    damaged[24] ^= 1
    assert datapath.inject(0, bytes(damaged), UDP_BATCH) == []


@pytest.mark.parametrize("direction", ["entering", "leaving"])
def test_loss_takes_single_datagrams_and_follows_the_seed(direction):
    def survivors(seed):
        with Datapath() as datapath:
            datapath.add_port(1, seed=seed, **{direction: Impairment(loss=0.3)})
            route_all(datapath)
            (output,) = datapath.inject(1, frame(UDP(sport=1, dport=2), payload(120)), UDP_BATCH)
            return list(completed(output).load[3::SIZE])

    first = survivors(5)
    assert 64 < len(first) < 104
    assert first == sorted(set(first))
    assert survivors(5) == first != survivors(6)


@pytest.mark.parametrize("direction", ["entering", "leaving"])
def test_loss_takes_single_tcp_segments(bare, direction):
    bare.add_port(1, **{direction: Impairment(loss=0.1)})
    route_all(bare)
    data, base = payload(200), (1 << 32) - 5000
    outputs = bare.inject(1, frame(TCP(seq=base, flags="FPA"), data), TCP_BATCH)
    assert 1 < len(outputs) < 40
    assert 160 * SIZE < sum(len(output.frame) - 54 for output in outputs) < len(data)
    for output in outputs:
        tcp, part = completed(output)[TCP], output.frame[54:]
        offset = (tcp.seq - base) % (1 << 32)
        assert part == data[offset : offset + len(part)]
        assert tcp.flags == ("FPA" if offset + len(part) == len(data) else "A")


def test_malformed_frames_and_offloads_leave_the_switch_working(bare):
    bare.add_port(0)
    bare.add_port(1, entering=Impairment(loss=0.1), leaving=Impairment(loss=0.1))
    bare.load_cable()
    rng = random.Random(0)
    samples = [frame(UDP(), payload(4)), frame(TCP(), payload(4))]
    for _ in range(5000):
        data = bytearray(rng.choice(samples))
        data[rng.choice([12, 14, 17, 20, 23, 39, 46])] = rng.randrange(256)
        numbers = (rng.choice([0, 1, 6, 16, 34, 100, 65535]) for _ in range(4))
        offload = Offload(rng.randrange(4), rng.choice([0, 1, 4, 5, 0x81]), *numbers)
        bare.inject(rng.randrange(2), bytes(data[: rng.choice([0, 13, 34, 42, 55, 999])]), offload)
    bare.add_port(2)
    bare.add_port(3)
    assert [output.frame for output in bare.inject(2, samples[0])] == samples[:1]
