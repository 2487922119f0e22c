"""Decides which client may write. Only the default role exists."""

import threading
from queue import SimpleQueue

from finsy.proto import U128, p4r, rpc_code
from grpc import StatusCode

from softswitch.p4runtime.status import RequestError, invalid, unimplemented

MAX_CLIENTS = 16

# A client is its stream's outgoing messages. None or an error ends the stream.
Client = SimpleQueue[p4r.StreamMessageResponse | RequestError | None]


class Arbiter:
    """The primary is the client with the highest election id that was ever announced."""

    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self._lock = threading.Lock()
        self._clients: dict[Client, int | None] = {}
        self._highest: int | None = None

    def join(self) -> Client:
        with self._lock:
            if len(self._clients) >= MAX_CLIENTS:
                raise RequestError(
                    StatusCode.RESOURCE_EXHAUSTED, f"the switch has {MAX_CLIENTS} clients already"
                )
            client: Client = SimpleQueue()
            self._clients[client] = None
            return client

    def announce(self, client: Client, update: p4r.MasterArbitrationUpdate) -> None:
        if update.role.name or update.role.id:
            raise unimplemented("roles")
        election = U128.decode(update.election_id) if update.HasField("election_id") else None
        with self._lock:
            if client not in self._clients:
                return
            if election is not None and any(
                other is not client and theirs == election
                for other, theirs in self._clients.items()
            ):
                # Clients such as finsy look for these words, and then bid again.
                raise invalid(f"Election id already exists: another client has {election}")
            before = self._primary(), self._highest
            self._clients[client] = election
            if election is not None:
                self._highest = max(election, self._highest or 0)
            changed = before != (self._primary(), self._highest)
            for each in self._clients if changed else [client]:
                if each is client or self._clients[each] is not None:
                    self._notify(each)

    def leave(self, client: Client) -> None:
        with self._lock:
            was_primary = client is self._primary()
            self._clients.pop(client, None)
            for each, election in self._clients.items():
                if was_primary and election is not None:
                    self._notify(each)

    def require_primary(self, election_id: p4r.Uint128) -> None:
        with self._lock:
            if self._primary() is None or U128.decode(election_id) != self._highest:
                raise RequestError(
                    StatusCode.PERMISSION_DENIED, "only the primary client may write"
                )

    def _primary(self) -> Client | None:
        if self._highest is None:
            return None
        return next((c for c, election in self._clients.items() if election == self._highest), None)

    def _notify(self, client: Client) -> None:
        update = p4r.MasterArbitrationUpdate(device_id=self._device_id)
        if self._highest is not None:
            update.election_id.CopyFrom(U128.encode(self._highest))
        primary = self._primary()
        if primary is client:
            update.status.code, update.status.message = rpc_code.OK, "primary"
        elif primary is None:
            update.status.code, update.status.message = rpc_code.NOT_FOUND, "there is no primary"
        else:
            update.status.code, update.status.message = rpc_code.ALREADY_EXISTS, "backup"
        client.put(p4r.StreamMessageResponse(arbitration=update))
