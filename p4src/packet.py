"""The aggregation packet as a scapy layer, decoded on the default UDP port."""

from typing import ClassVar

from scapy.fields import AnyField, ByteEnumField, ByteField, FieldListField, IntField, ShortField
from scapy.layers.inet import UDP
from scapy.packet import Packet, bind_bottom_up, bind_layers

from p4src.protocol import CONTRIBUTION, RESULT, UDP_PORT, VERSION


class SwitchSum(Packet):
    """The header and the words: `IP() / UDP() / SwitchSum(lease=1, words=[0] * 256)`."""

    name = "switchsum"
    fields_desc: ClassVar[list[AnyField]] = [
        ByteField("version", VERSION),
        ByteEnumField("kind", CONTRIBUTION, {CONTRIBUTION: "contribution", RESULT: "result"}),
        ShortField("slot", 0),
        IntField("lease", 1),
        IntField("round", 1),
        ShortField("exponent", 0),
        ShortField("reserved", 0),
        FieldListField("words", [], IntField("word", 0), max_count=1 << 14),
    ]

    def mysummary(self) -> str:
        return self.sprintf("switchsum %kind% lease %lease% slot %slot% round %round%")


bind_layers(UDP, SwitchSum, dport=UDP_PORT)
bind_bottom_up(UDP, SwitchSum, sport=UDP_PORT)
