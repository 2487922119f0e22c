"""A pushed pipeline and the entities written to it. Usable without a server."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from finsy.proto import p4d, p4i, p4r
from grpc import StatusCode

from softswitch import library
from softswitch.datapath import MAX_PORT, Datapath
from softswitch.errors import ProgramError
from softswitch.layout import Array
from softswitch.p4runtime.status import RequestError, invalid, not_found, unimplemented
from softswitch.p4runtime.tables import BoundTable, check_update, decode, encode
from softswitch.translate import translate

MAX_GROUP = 0xFFFF
MAX_REPLICAS = 1024

T = TypeVar("T")


class Pipeline:
    """Checks and compiles a config for `datapath`, or raises ProgramError. Not thread-safe."""

    def __init__(self, datapath: Datapath, p4info: p4i.P4Info, device_config: bytes) -> None:
        self._datapath = datapath
        self._program = program = translate(device_config)
        actions = {action.preamble.id: action for action in p4info.actions}
        self._tables = {
            info.preamble.id: BoundTable(_named(program.tables, info.preamble), info, actions)
            for info in p4info.tables
        }
        self._counters = _arrays(program.counters, (each.preamble for each in p4info.counters))
        self._registers = _arrays(program.registers, (each.preamble for each in p4info.registers))
        self._groups: dict[int, p4r.MulticastGroupEntry] = {}
        library.load_program(program.source)

    def commit(self) -> None:
        """Replaces whatever the datapath runs. Call it once, before `write` and `read`."""
        self._datapath.load(self._program)

    def write(self, update: p4r.Update) -> None:
        """Applies the update, or raises RequestError and changes nothing."""
        if update.type not in (p4r.Update.INSERT, p4r.Update.MODIFY, p4r.Update.DELETE):
            raise invalid("an update needs a type")
        entity = update.entity
        match entity.WhichOneof("entity"):
            case "table_entry":
                table = _find(self._tables, entity.table_entry.table_id, "table")
                table.write(self._datapath, update.type, entity.table_entry)
            case "packet_replication_engine_entry":
                self._write_group(update.type, _group_of(entity))
            case "counter_entry":
                self._write_counter(update.type, entity.counter_entry)
            case None:
                raise invalid("an update needs an entity")
            case other:
                raise unimplemented(f"writing a {other}")

    def read(self, query: p4r.Entity) -> Iterator[p4r.Entity]:
        match query.WhichOneof("entity"):
            case "table_entry":
                for _, table in _select(self._tables, query.table_entry.table_id, "table"):
                    for entry in table.read(query.table_entry):
                        yield p4r.Entity(table_entry=entry)
            case "packet_replication_engine_entry":
                wanted = _group_of(query).multicast_group_id
                for _, group in _select(self._groups, wanted, "multicast group"):
                    engine = p4r.PacketReplicationEngineEntry(multicast_group_entry=group)
                    yield p4r.Entity(packet_replication_engine_entry=engine)
            case "counter_entry":
                yield from self._read_counters(query.counter_entry)
            case "register_entry":
                yield from self._read_registers(query.register_entry)
            case None:
                raise invalid("a read needs an entity")
            case other:
                raise unimplemented(f"reading a {other}")

    def _write_group(self, kind: int, group: p4r.MulticastGroupEntry) -> None:
        number = group.multicast_group_id
        if not 0 < number <= MAX_GROUP:
            raise invalid(f"multicast group ids are from 1 to {MAX_GROUP}")
        check_update(kind, number in self._groups, f"multicast group {number}")
        if kind == p4r.Update.DELETE:
            self._datapath.set_group(number, [])
            del self._groups[number]
            return
        if len(group.replicas) > MAX_REPLICAS:
            raise RequestError(
                StatusCode.RESOURCE_EXHAUSTED, f"a group holds at most {MAX_REPLICAS} replicas"
            )
        replicas = [
            (decode(r.port, 32, "a port") if r.HasField("port") else r.egress_port, r.instance)
            for r in group.replicas
        ]
        if any(port > MAX_PORT or instance > 0xFFFF for port, instance in replicas):
            raise invalid(f"a replica's port is at most {MAX_PORT}, and its instance 65535")
        if len(set(replicas)) != len(replicas):
            raise invalid(f"multicast group {number} has the same replica twice")
        self._datapath.set_group(number, replicas)
        self._groups[number] = p4r.MulticastGroupEntry.FromString(group.SerializeToString())

    def _write_counter(self, kind: int, entry: p4r.CounterEntry) -> None:
        name, size = _find(self._counters, entry.counter_id, "counter")
        values = entry.data.packet_count, entry.data.byte_count
        if kind != p4r.Update.MODIFY or min(values) < 0:
            raise invalid("a counter can only be modified, to counts that are not negative")
        for index in _indexes(entry, size):
            self._datapath.write_counter(name, index, *values)

    def _read_counters(self, query: p4r.CounterEntry) -> Iterator[p4r.Entity]:
        for number, (name, size) in _select(self._counters, query.counter_id, "counter"):
            for index in _indexes(query, size):
                packets, octets = (n % (1 << 63) for n in self._datapath.read_counter(name, index))
                data = p4r.CounterData(packet_count=packets, byte_count=octets)
                entry = p4r.CounterEntry(counter_id=number, index=p4r.Index(index=index), data=data)
                yield p4r.Entity(counter_entry=entry)

    def _read_registers(self, query: p4r.RegisterEntry) -> Iterator[p4r.Entity]:
        for number, (name, size) in _select(self._registers, query.register_id, "register"):
            for index in _indexes(query, size):
                data = p4d.P4Data(bitstring=encode(self._datapath.read_register(name, index)))
                position = p4r.Index(index=index)
                entry = p4r.RegisterEntry(register_id=number, index=position, data=data)
                yield p4r.Entity(register_entry=entry)


def _named(objects: Mapping[str, T], preamble: p4i.Preamble) -> T:
    if preamble.name not in objects:
        raise ProgramError(f"the P4Info has {preamble.name[:100]!r}, which the device config lacks")
    return objects[preamble.name]


def _arrays(
    arrays: Mapping[str, Array], preambles: Iterable[p4i.Preamble]
) -> dict[int, tuple[str, int]]:
    return {each.id: (each.name, _named(arrays, each).size) for each in preambles}


def _find(objects: Mapping[int, T], number: int, what: str) -> T:
    if number not in objects:
        raise not_found(f"there is no {what} {number}")
    return objects[number]


def _select(objects: Mapping[int, T], number: int, what: str) -> list[tuple[int, T]]:
    """The object with this id, or all of them for 0."""
    return [(number, _find(objects, number, what))] if number else list(objects.items())


def _indexes(entry: p4r.CounterEntry | p4r.RegisterEntry, size: int) -> range:
    if not entry.HasField("index"):
        return range(size)
    index = entry.index.index
    if not 0 <= index < size:
        raise RequestError(StatusCode.OUT_OF_RANGE, f"index {index} is not below {size}")
    return range(index, index + 1)


def _group_of(entity: p4r.Entity) -> p4r.MulticastGroupEntry:
    if entity.packet_replication_engine_entry.HasField("clone_session_entry"):
        raise unimplemented("clone sessions")
    return entity.packet_replication_engine_entry.multicast_group_entry
