"""Records what BMv2 does, for test_replay.py. As root: `python -m tests.p4src.record`."""

import logging
import random
import subprocess
import sys

from p4src import pipeline
from p4src.protocol import CONTRIBUTION, RESULT
from tests.p4src import test_packets
from tests.support import recording
from tests.support.frames import Group, datagram, seeded_words
from tests.support.targets import Unavailable, bmv2
from tests.support.tester import Tester, attach

SEED = 1
RANDOM_PACKETS = 1500
HEADER_BYTES = 58  # from Ethernet to switchsum


def random_run(switch: Tester) -> None:
    """Overlapping leases come and go, with packets out of order and some of them damaged.

    Words use all 32 bits, so carries within the wide fields are compared too.
    """
    rng = random.Random(SEED)
    groups: list[Group] = []
    for step in range(RANDOM_PACKETS):
        if step % 100 == 0:
            root, base = rng.random() < 0.5, rng.randrange(6)
            groups.append(Group.grant(switch, rng.randint(1, 4), root=root, base=base, slots=2))
            if len(groups) > 2:
                switch.revoke(groups[-3].lease)
        [group] = rng.choices(groups[-3:], weights=[1, 3, 8][-len(groups) :])
        sender, kind = rng.choice(group.lease.children), CONTRIBUTION
        if group.lease.parent and rng.random() < 0.1:
            sender, kind = group.lease.parent, RESULT
        number = max(1, step // 20 - rng.choice([0, 0, 0, 0, 1, 1, 2]))
        words = seeded_words(switch.words, rng.randrange(16), bits=32)
        packet = group.packet(
            [],
            kind=kind,
            slot=number & 1,
            round=number,
            exponent=rng.getrandbits(16),
            words=rng.choice([words] * 8 + [[0xFFFFFFFF] * switch.words, [1] * switch.words]),
        )
        frame = bytearray(bytes(datagram(sender, packet)))
        if (damage := rng.random()) < 0.1:
            frame[rng.randrange(HEADER_BYTES)] ^= 1 << rng.randrange(8)
        elif damage < 0.13:
            del frame[rng.randrange(14, 2 * HEADER_BYTES) :]
        elif damage < 0.15:
            frame += b"trailer"
        switch.exchange(sender.port, bytes(frame))


def main() -> None:
    logging.getLogger("finsy").setLevel(logging.ERROR)  # it warns of each switch without gNMI
    built = pipeline.builtin()
    scripts = {name: test for name, test in vars(test_packets).items() if name.startswith("test_")}
    cases = {}
    try:
        for name, script in {**scripts, "random_run": random_run}.items():
            with bmv2(built) as target, attach(target) as switch:
                script(switch)
                cases[name.removeprefix("test_")] = switch.log
    except Unavailable as reason:
        sys.exit(f"error: recording {reason}")
    version = subprocess.run(["simple_switch_grpc", "--version"], capture_output=True, text=True)
    recording.save(
        {"pipeline": recording.pipeline_hash(built), "bmv2": version.stdout.strip(), "cases": cases}
    )
    print(f"{recording.PATH}: {len(cases)} cases")


if __name__ == "__main__":
    main()
