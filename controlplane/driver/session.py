"""One P4Runtime session with a switch, as its primary controller.

finsy's own `Switch` waits up to 15 s between attempts to connect and offers no setting for it, so
this uses finsy's messages and stub on a channel of ours.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Any

import finsy as fy
import grpc
from finsy.p4client import P4RpcStatus
from finsy.p4schema import P4RuntimeVersion
from finsy.proto import U128, p4r, p4r_grpc

from controlplane.api.credentials import Credentials

TIMEOUT = 5.0  # seconds for an answer, after which a switch counts as dead
_BULK_TIMEOUT = 30.0  # to read all its tables
_PUSH_TIMEOUT = 120.0  # the native switch may have to compile the pipeline
_BATCH = 128  # a refused write reports on each update, in metadata of limited size

_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 400),
    ("grpc.min_reconnect_backoff_ms", 3000),  # despite its name, the time allowed for connecting
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.max_metadata_size", 256 << 10),
    ("grpc.max_receive_message_length", 64 << 20),
)


class SessionError(Exception):
    """The session cannot go on."""


class Rejected(SessionError):
    """The switch answered, but refused an update."""


def open_channel(address: str, credentials: Credentials | None) -> grpc.aio.Channel:
    if credentials is None:
        return grpc.aio.insecure_channel(f"dns:///{address}", _OPTIONS)
    mutual = grpc.ssl_channel_credentials(credentials.ca, credentials.key, credentials.cert)
    return grpc.aio.secure_channel(f"dns:///{address}", mutual, _OPTIONS)


class Session:
    """Its methods raise SessionError or grpc.RpcError."""

    def __init__(self, channel: grpc.aio.Channel, device_id: int) -> None:
        self._stub: Any = p4r_grpc.P4RuntimeStub(channel)
        self._device = device_id
        # The latest controller wins, even while the switch still holds a dead one's stream.
        self._election = self._highest = U128.encode(time.time_ns() // 1000)
        self._stream = self._stub.StreamChannel()

    def close(self) -> None:
        self._stream.cancel()

    async def arbitrate(self) -> bool:
        """Ask to be the primary. Returns whether the switch agreed."""
        verdict = await self._bid()
        if verdict == fy.GRPCStatusCode.NOT_FOUND:
            # There is no primary, but the switch remembers one that bid higher.
            self._election = self._highest
            verdict = await self._bid()
        return verdict == fy.GRPCStatusCode.OK

    async def _bid(self) -> int:
        bid = p4r.MasterArbitrationUpdate(device_id=self._device, election_id=self._election)
        with contextlib.suppress(asyncio.InvalidStateError):  # it has ended; reading tells why
            await self._stream.write(p4r.StreamMessageRequest(arbitration=bid))
        return await self.next_verdict()

    async def next_verdict(self) -> int:
        """The status in the switch's next arbitration message."""
        while (message := await self._stream.read()) is not grpc.aio.EOF:
            if message.HasField("arbitration"):
                self._highest = message.arbitration.election_id
                return int(message.arbitration.status.code)
        raise SessionError("it ended the session")

    async def version(self) -> P4RuntimeVersion:
        try:
            reply = await self._stub.Capabilities(p4r.CapabilitiesRequest(), timeout=TIMEOUT)
            return P4RuntimeVersion.parse(reply.p4runtime_api_version)
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
        except ValueError:
            pass
        return P4RuntimeVersion.parse("1.3.0")

    async def cookie(self) -> int | None:
        """What identifies the switch's pipeline, if it has one."""
        config = await self.config(p4info=False)
        return int(config.cookie.cookie) if config.HasField("cookie") else None

    async def config(self, p4info: bool) -> p4r.ForwardingPipelineConfig:
        """Empty if the switch has no pipeline."""
        ask = p4r.GetForwardingPipelineConfigRequest
        kind = ask.P4INFO_AND_COOKIE if p4info else ask.COOKIE_ONLY
        request = ask(device_id=self._device, response_type=kind)
        try:
            reply = await self._stub.GetForwardingPipelineConfig(request, timeout=TIMEOUT)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                return p4r.ForwardingPipelineConfig()
            raise
        config: p4r.ForwardingPipelineConfig = reply.config
        return config

    async def push(self, schema: fy.P4Schema) -> None:
        """Load the pipeline, which clears the switch's tables and slots."""
        request = p4r.SetForwardingPipelineConfigRequest(
            device_id=self._device,
            election_id=self._election,
            action=p4r.SetForwardingPipelineConfigRequest.VERIFY_AND_COMMIT,
            config=schema.get_pipeline_config(),
        )
        await self._stub.SetForwardingPipelineConfig(request, timeout=_PUSH_TIMEOUT)

    async def read(self, queries: list[p4r.Entity]) -> list[p4r.Entity]:
        request = p4r.ReadRequest(device_id=self._device, entities=queries)
        replies = self._stub.Read(request, timeout=_BULK_TIMEOUT)
        return [entity async for reply in replies for entity in reply.entities]

    async def write(
        self, kind: "p4r.Update.Type.ValueType", entities: Iterable[p4r.Entity]
    ) -> None:
        updates = [p4r.Update(type=kind, entity=entity) for entity in entities]
        for start in range(0, len(updates), _BATCH):
            request = p4r.WriteRequest(
                device_id=self._device,
                election_id=self._election,
                updates=updates[start : start + _BATCH],
            )
            try:
                await self._stub.Write(request, timeout=TIMEOUT)
            except grpc.aio.AioRpcError as error:
                for detail in P4RpcStatus.from_rpc_error(error).details.values():
                    cause = f"{detail.canonical_code.name}: {detail.message}"
                    raise Rejected(f"it refused an entry ({cause})") from None
                raise
