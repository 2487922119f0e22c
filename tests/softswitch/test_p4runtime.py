"""The P4Runtime server, through finsy and, for requests that finsy would not send, bare gRPC."""

import asyncio
import contextlib
import functools
import itertools
import queue

import finsy as fy
import grpc
import pytest
from finsy.proto import U128, p4r, p4r_grpc, rpc_code, rpc_status
from scapy.layers.inet import IP
from scapy.layers.l2 import Ether

from controlplane.api import credentials
from softswitch.errors import SwitchError
from softswitch.p4runtime.server import listening
from tests.support.bmv2_json import Builder, argument, assign, router

PACKET = bytes(
    Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / IP(src="0.0.0.9", dst="10.1.1.1")
)
SetConfig = p4r.SetForwardingPipelineConfigRequest
Code = grpc.StatusCode


@pytest.fixture
def address(datapath):
    with listening(datapath, "127.0.0.1:0") as address:
        yield address


@pytest.fixture
def stub(address):
    with grpc.insecure_channel(address) as channel:
        yield p4r_grpc.P4RuntimeStub(channel)


@contextlib.contextmanager
def session(stub, election, device=1):
    """Yields the status codes of the arbitration messages that the switch sends."""
    requests = queue.SimpleQueue()
    update = p4r.MasterArbitrationUpdate(device_id=device, election_id=U128.encode(election))
    requests.put(p4r.StreamMessageRequest(arbitration=update))
    stream = stub.StreamChannel(iter(requests.get, None), timeout=60)
    try:
        yield (response.arbitration.status.code for response in stream)
    finally:
        requests.put(None)


def push(stub, program, election=1, action=SetConfig.VERIFY_AND_COMMIT):
    config = p4r.ForwardingPipelineConfig(p4info=program.p4info, p4_device_config=program.encoded())
    config.cookie.cookie = 77
    stub.SetForwardingPipelineConfig(
        SetConfig(device_id=1, election_id=U128.encode(election), action=action, config=config)
    )


def refusal(function, *arguments, **keywords):
    with pytest.raises(grpc.RpcError) as caught:
        function(*arguments, **keywords)
    return caught.value


ELECTIONS = itertools.count(10)


def connect(address, program, **options):
    """As the primary, even if the switch has not yet seen the last connection close."""
    options |= {"p4info": program.p4info, "p4blob": program.encoded()}
    options.setdefault("initial_election_id", next(ELECTIONS))
    return fy.Switch("s1", address, fy.SwitchOptions(**options))


def route(prefix, port):
    action = fy.P4TableAction("forward", port=port, mac=2)
    return fy.P4TableEntry("routes", match=fy.P4TableMatch(dst=prefix), action=action)


def test_finsy_programs_a_router(datapath, address):
    def ports():
        return [output.port for output in datapath.inject(0, PACKET)]

    async def scenario():
        async with connect(address, router()) as switch:
            await switch.insert([route("10.0.0.0/8", 1), route("10.1.0.0/16", 2)])
            assert ports() == [2]
            await switch.modify([route("10.1.0.0/16", 3)])
            assert ports() == [3]
            await switch.delete([route("10.1.0.0/16", 3)])
            assert ports() == [1]
            counters = switch.read(fy.P4CounterEntry("routed"))
            assert [entry.packet_count async for entry in counters] == [0, 1, 1, 1]
            await switch.modify([fy.P4CounterEntry("routed", index=1, data=fy.P4CounterData())])
            assert datapath.read_counter("routed", 1) == (0, 0)
            registers = switch.read(fy.P4RegisterEntry("last_source", index=1))
            assert [entry.data async for entry in registers] == [9]

            group = fy.P4MulticastGroupEntry(5, replicas=[(1, 1), (1, 2)])
            await switch.insert([group])
            (found,) = [entry async for entry in switch.read(fy.P4MulticastGroupEntry())]
            assert found.encode(switch.p4info) == group.encode(switch.p4info)

            with pytest.raises(fy.P4ClientError) as caught:
                await switch.write(
                    [+route("10.0.0.0/8", 1), +route("10.1.1.0/24", 2), -route("9.0.0.0/8", 1)]
                )
            codes = {i: error.canonical_code.name for i, error in caught.value.details.items()}
            assert codes == {0: "ALREADY_EXISTS", 2: "NOT_FOUND"}
        async with connect(address, router()):
            assert ports() == [2]  # the cookie matched, so nothing was pushed
        async with connect(address, router(), p4force=True) as switch:
            assert ports() == []
            assert [entry async for entry in switch.read(fy.P4TableEntry())] == []
            assert [entry async for entry in switch.read(fy.P4MulticastGroupEntry())] == []
            assert datapath.read_register("last_source", 1) == 0

    asyncio.run(scenario())


def test_a_second_finsy_with_the_same_election_id_becomes_a_backup(address):
    async def scenario():
        same = functools.partial(connect, address, router(), initial_election_id=10)
        async with same() as first, same() as second:
            assert (first.is_primary, second.is_primary) == (True, False)
            await first.insert([route("10.0.0.0/8", 1)])
            assert len([entry async for entry in second.read(fy.P4TableEntry())]) == 1
            with pytest.raises(fy.P4ClientError, match="PERMISSION_DENIED"):
                await second.insert([route("11.0.0.0/8", 1)])

    asyncio.run(scenario())


def test_the_highest_election_id_is_primary_while_it_stays(stub):
    with session(stub, 1) as low:
        assert next(low) == rpc_code.OK
        with session(stub, 2) as high:
            assert (next(high), next(low)) == (rpc_code.OK, rpc_code.ALREADY_EXISTS)
            assert refusal(push, stub, router(), 1).code() == Code.PERMISSION_DENIED
            push(stub, router(), 2)
        assert next(low) == rpc_code.NOT_FOUND
        assert refusal(push, stub, router(), 2).code() == Code.PERMISSION_DENIED
    with session(stub, 3, device=9) as stray:
        assert refusal(next, stray).code() == Code.NOT_FOUND


def test_a_refused_pipeline_leaves_the_old_one(stub):
    get = p4r.GetForwardingPipelineConfigRequest(device_id=1)
    unsupported, mismatched = router(), router()
    unsupported.config["meter_arrays"] = [{"name": "policer"}]
    mismatched.p4info.actions[1].params[0].bitwidth = 32
    with session(stub, 1) as codes:
        next(codes)
        push(stub, router(), action=SetConfig.VERIFY)
        assert not stub.GetForwardingPipelineConfig(get).HasField("config")
        assert (
            refusal(list, stub.Read(p4r.ReadRequest(device_id=1))).code()
            == Code.FAILED_PRECONDITION
        )
        push(stub, router())
        assert "policer" in refusal(push, stub, unsupported).details()
        assert "disagree about table 'routes'" in refusal(push, stub, mismatched).details()
        config = stub.GetForwardingPipelineConfig(get).config
        assert (config.cookie.cookie, config.p4_device_config) == (77, router().encoded())


def test_entries_are_checked_one_by_one_and_read_back(stub):
    kinds = ("exact", "lpm", "ternary", "range", "optional")
    program = Builder(h=dict.fromkeys(kinds, 8))
    actions = [program.action("miss"), program.action("set", assign("h.lpm", argument(0)), v=4)]
    program.table("t", {f"h.{kind}": kind for kind in kinds}, actions, max_size=2)
    table_id = program.p4info.tables[0].preamble.id

    def entry(value=b"\1", priority=1, **matches):
        matches = {"exact": {"value": b"\1"}} | matches
        action = {"action_id": program.p4info.actions[1].preamble.id}
        return p4r.TableEntry(
            table_id=table_id,
            priority=priority,
            match=[{"field_id": kinds.index(k) + 1, k: m} for k, m in matches.items() if m],
            action={"action": action | {"params": [{"param_id": 1, "value": value}]}},
        )

    full = entry(
        lpm={"value": b"\x80", "prefix_len": 2},
        ternary={"value": b"\1", "mask": b"\3"},
        range={"low": b"\0", "high": b"\7"},
        optional={"value": b"\5"},
    )
    cases = [
        (full, rpc_code.OK),
        (entry(exact=None), rpc_code.INVALID_ARGUMENT),
        (entry(priority=0), rpc_code.INVALID_ARGUMENT),
        (entry(value=b"\x10"), rpc_code.OUT_OF_RANGE),
        (entry(exact={"value": b"\1\0"}), rpc_code.OUT_OF_RANGE),
        (entry(lpm={"value": b"\1", "prefix_len": 2}), rpc_code.INVALID_ARGUMENT),
        (entry(lpm={"value": b"\0", "prefix_len": 9}), rpc_code.INVALID_ARGUMENT),
        (entry(range={"low": b"\2", "high": b"\1"}), rpc_code.INVALID_ARGUMENT),
        (p4r.TableEntry(table_id=5), rpc_code.NOT_FOUND),
        (entry(), rpc_code.OK),
        (entry(exact={"value": b"\0\1"}), rpc_code.ALREADY_EXISTS),
        (entry(priority=2), rpc_code.RESOURCE_EXHAUSTED),
    ]
    updates = [p4r.Update(type="INSERT", entity={"table_entry": each}) for each, _ in cases]
    with session(stub, 1) as codes:
        next(codes)
        push(stub, program)
        request = p4r.WriteRequest(device_id=1, election_id=U128.encode(1), updates=updates)
        trailers = dict(refusal(stub.Write, request).trailing_metadata())
        request.updates.extend([p4r.Update()] * 10_000)
        assert refusal(stub.Write, request).code() == Code.RESOURCE_EXHAUSTED
    details = rpc_status.Status.FromString(trailers["grpc-status-details-bin"]).details
    assert [p4r.Error.FromString(d.value).canonical_code for d in details] == [c for _, c in cases]
    (response,) = stub.Read(p4r.ReadRequest(device_id=1, entities=[{"table_entry": {}}]))
    assert [entity.table_entry for entity in response.entities] == [full, entry()]


def test_tls_admits_only_clients_of_the_same_authority(datapath, tmp_path):
    for name in ("ours", "theirs"):
        credentials.create(tmp_path / name, ["127.0.0.1"])
    authority = (tmp_path / "ours/ca.pem").read_bytes()

    def ask(channel):
        with channel:
            return p4r_grpc.P4RuntimeStub(channel).Capabilities(
                p4r.CapabilitiesRequest(), timeout=30
            )

    def secure(address, name=None):
        pair = [(tmp_path / name / f).read_bytes() for f in ("key.pem", "cert.pem") if name]
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(authority, *pair))

    with listening(datapath, "127.0.0.1:0", credentials=tmp_path / "ours") as address:
        assert ask(secure(address, "ours")).p4runtime_api_version.startswith("1.")
        for channel in (secure(address, "theirs"), secure(address), grpc.insecure_channel(address)):
            assert refusal(ask, channel).code() == Code.UNAVAILABLE


def test_addresses_and_credentials_that_cannot_serve(datapath, address, tmp_path):
    for words, arguments in [
        ("--insecure", ["0.0.0.0:0"]),
        ("in use", [address]),
        ("HOST:PORT", ["9559"]),
        ("ca.pem", ["127.0.0.1:0", 1, tmp_path]),
    ]:
        with pytest.raises(SwitchError, match=words), listening(datapath, *arguments):
            pass
