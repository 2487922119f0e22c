"""The key that hides a group's values from switches and servers. It never crosses a wire bare.

The first host makes it up, and wraps it for each other host under a key from X25519.
"""

from __future__ import annotations

import functools
import hmac
import secrets

from cryptography.hazmat.primitives import keywrap
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from hostagent.engine._native import lib

_PUBLIC_BYTES = 32


class KeyExchange:
    """One host's side. `key` is empty until it is dealt or taken."""

    def __init__(self, password: str) -> None:
        """Who lacks the group's `password` cannot take a host's place in the exchange."""
        self._password = password.encode()
        self.key = b""

    @functools.cached_property
    def _private(self) -> X25519PrivateKey:
        return X25519PrivateKey.generate()

    @property
    def public(self) -> bytes:
        return self._private.public_key().public_bytes_raw()

    def deal(self, public: bytes) -> bytes:
        """On the first host: the key, wrapped for the host that has sent `public`."""
        self.key = self.key or secrets.token_bytes(lib.KEY_BYTES)
        return self.public + keywrap.aes_key_wrap(self._shared_with(public), self.key)

    def take(self, dealt: bytes) -> None:
        """Raises InvalidUnwrap."""
        public, wrapped = dealt[:_PUBLIC_BYTES], dealt[_PUBLIC_BYTES:]
        self.key = keywrap.aes_key_unwrap(self._shared_with(public), wrapped)

    def _shared_with(self, public: bytes) -> bytes:
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(public))
        return hmac.digest(self._password, b"wrap" + shared, "sha256")
