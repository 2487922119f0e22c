"""The strings that `switchsum serve` prints: an address, whom to trust there, and a token.

    switchsum://HOST:PORT/SECRET

SECRET is base64url of a version, a role, the public key of the controller's certificate authority,
the signature of that role's token, and a CRC-16 of those. No error repeats any of it.
"""

import base64
import binascii
import re
import struct
from dataclasses import dataclass, field

from controlplane.api.address import split_address

SCHEME = "switchsum://"
CONTROLLER_NAME = "controller.switchsum.invalid"
"""The name in the certificate of `serve`, which therefore holds at any address."""
HOSTS, SERVERS = "hosts", "servers"
"""The subjects of the two tokens: one runs jobs, and the other adds aggregation servers."""
DAMAGED = "the string from `switchsum serve` is damaged; copy all of it again"

_VERSION = 1
_SUBJECTS = (HOSTS, SERVERS)
_SECRET = struct.Struct("BB33s32s")
_WRITTEN = re.compile(r"AQ[AE][\w-]{45,}")  # a SECRET, if enough of it to reach the signature


@dataclass(frozen=True)
class Invitation:
    address: str
    authority: bytes
    """A compressed point of P-256."""
    token: str = field(repr=False)

    @property
    def subject(self) -> str:
        return self.token.partition(".")[0]

    def text(self) -> str:
        signature = bytes.fromhex(self.token.partition(".")[2])
        packed = _SECRET.pack(_VERSION, _SUBJECTS.index(self.subject), self.authority, signature)
        packed += binascii.crc_hqx(packed, 0).to_bytes(2)
        return f"{SCHEME}{self.address}/{base64.urlsafe_b64encode(packed).decode()}"


def redacted(message: str) -> str:
    """Without the secret of any string in it."""
    return _WRITTEN.sub("...", message)


def parse(text: str) -> Invitation | None:
    """None for a plain HOST:PORT. Raises ValueError."""
    if "/" not in text and not _WRITTEN.search(text):
        return None
    address, _, secret = text.strip().removeprefix(SCHEME).partition("/")
    try:
        split_address(address)
        packed = base64.b64decode(secret, b"-_", validate=True)
        version, role, authority, signature = _SECRET.unpack(packed[:-2])
        subject = _SUBJECTS[role]
    except (ValueError, struct.error, IndexError):
        if "://" in text and SCHEME not in text:
            raise ValueError(f"a controller is HOST:PORT, or starts with {SCHEME}") from None
        raise ValueError(DAMAGED) from None
    if version != _VERSION or binascii.crc_hqx(packed, 0):
        raise ValueError(DAMAGED)
    return Invitation(address, authority, f"{subject}.{signature.hex()}")
