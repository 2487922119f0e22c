"""The scapy layer."""

import pytest
from scapy.layers.inet import IP, UDP

from p4src.packet import SwitchSum
from p4src.protocol import RESULT, UDP_PORT


def test_the_layout():
    packet = SwitchSum(kind=RESULT, slot=3, lease=4, round=5, exponent=6, words=[7, 0xFFFFFFFE])
    assert bytes(packet) == bytes.fromhex(
        "01 02 0003 00000004 00000005 0006 0000 00000007 fffffffe"
    )


@pytest.mark.parametrize(("sport", "dport"), [(5000, UDP_PORT), (UDP_PORT, 5000)])
def test_captures_decode_in_both_directions(sport, dport):
    words = list(range(256))
    payload = bytes(SwitchSum(slot=3, words=words))
    captured = IP(bytes(IP() / UDP(sport=sport, dport=dport) / payload))
    assert captured[SwitchSum].words == words
    assert "contribution lease 1 slot 3 round 1" in captured.summary()
