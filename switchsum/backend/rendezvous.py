"""Introduces the ranks' agents to each other, through torch's store."""

from __future__ import annotations

import contextlib
import hmac
import secrets
import time
from collections.abc import Iterator
from datetime import timedelta

import pydantic
import torch.distributed as dist

from hostagent.ipc import messages
from hostagent.ipc.queue import Queue
from hostagent.ipc.request import CODECS, MOST_RANKS, Codec
from switchsum import settings
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.connection import Connection, Failure
from switchsum.compat import Store, c10d

_FORMING_SECONDS = 60.0  # more than the agents allow each other
_FIRST_COLLECTIVE_SECONDS = 30.0
_NO_AGENT = "!"  # in place of a rank's host, before the reason
_default_job: list[str] = []  # named after the first group of this world


def fresh_store(store: Store, rank: int, labels: list[int], timeout: timedelta) -> Store:
    """A part of the store that no earlier group of the same name has written to.

    Torchrun keeps its store over restarts, with whatever the ranks that died have left there. So
    rank 0 names the part, and tells each rank under a key which that rank has just made up.
    """
    if rank > 0:
        store.set(f"asks/{rank}", key := secrets.token_hex(8))
        (part,) = gather(store, key, labels[:1], timeout)
        fresh = _part(store, part.decode())
        fresh.set(f"here/{rank}", "")
        return fresh
    fresh = _part(store, name := f"switchsum/{store.add('parts', 1)}")
    late, start = list(range(1, len(labels))), time.monotonic()
    while late := [other for other in late if not fresh.check([f"here/{other}"])]:
        if (waited := time.monotonic() - start) > timeout.total_seconds():
            raise _absent([labels[other] for other in late], timeout)
        for other in late:
            if store.check([f"asks/{other}"]):
                store.set(f"{store.get(f'asks/{other}').decode()}/0", name)
        time.sleep(min(0.001 + waited / 20, 0.05))
    return fresh


def _part(store: Store, name: str) -> Store:
    part: Store = c10d.PrefixStore(name, store)
    return part


def join(
    store: Store, rank: int, labels: list[int], timeout: timedelta, codec: Codec, job: str | None
) -> tuple[Connection, Channel, int]:
    """Have this host's agent serve the group. The number is that of the group's hosts.

    `job` is the name to use if SWITCHSUM_JOB gives none.
    """
    if len(labels) > MOST_RANKS:
        raise Failure(f"the group has {len(labels)} ranks; the limit is {MOST_RANKS}")
    if len(labels) > codec.most_ranks:
        fitting = min(bits for bits, each in CODECS.items() if each.most_ranks >= len(labels))
        raise Failure(
            f"{codec.precision}-bit lanes hold the sum of at most {codec.most_ranks} ranks, and "
            f"the group has {len(labels)}; set SWITCHSUM_PRECISION={fitting}"
        )
    secret = bytes(store.compare_set("secret", "", secrets.token_hex(16)))
    group = hmac.digest(secret, b"group", "sha256").hex()[:16]
    if dist.group.WORLD is None:
        _default_job.clear()
    if not _default_job and job is None:
        _default_job.append(f"job-{group[:6]}")
    address, authority, shared = settings.address(), settings.authority(), settings.secret()
    ports = settings.ports()

    # Wait for all ranks first, so that the agents need not wait long for each other.
    store.set(f"path/{rank}", (forced := settings.forced_path()) or "unset")
    store.set(f"precision/{rank}", str(codec.precision))
    store.set(f"fallback/{rank}", settings.fallback())
    store.set(f"job/{rank}", job := settings.job() or job or _default_job[0])
    if len(jobs := set(gather(store, "job", labels, timeout))) > 1:
        names = ", ".join(sorted(name.decode() for name in jobs))
        raise Failure(f"the ranks belong to different jobs ({names}); check SWITCHSUM_JOB")
    for setting in "path", "precision", "fallback":
        _require_same(store, setting, labels, timeout)

    try:
        with _refusing():
            hello = messages.Hello(
                protocol=messages.VERSION,
                group=group,
                address=address,
                spare=settings.spare_address(),
                ports=ports,
            )
        connection, welcome = _greet(job, hello)
    except Failure as error:
        # Or the other hosts would wait for this rank until the group's timeout.
        store.set(f"host/{rank}", f"{_NO_AGENT}rank {labels[rank]} cannot join the group: {error}")
        raise
    with contextlib.ExitStack() as undo, _refusing():
        undo.callback(connection.close)
        store.set(f"host/{rank}", welcome.decode())
        of_rank = list(map(_read_host, gather(store, "host", labels, timeout)))
        hosts = list(dict.fromkeys(of_rank))
        request = messages.Join(
            job=job,
            rank=rank,
            hosts=hosts,
            placement=[hosts.index(host) for host in of_rank],
            labels=labels,
            # Anybody who reaches the store can read it; the token keeps the key from them.
            key=hmac.digest(secret, b"key" + shared.encode(), "sha256").hex(),
            timeout=timeout.total_seconds(),
            controller=settings.controller(),
            token=settings.token(),
            ca=authority,
            precision=codec.precision,
            forced=forced,
        )
        channel = _open_channel(connection, request, codec)
        undo.pop_all()
    return connection, channel, len(hosts)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise Failure(f"the {first['loc'][0]} is refused: {first['msg']}") from None


def _read_host(value: bytes) -> messages.Host:
    if (text := value.decode()).startswith(_NO_AGENT):
        raise Failure(text.removeprefix(_NO_AGENT))
    return messages.Host.model_validate_json(text)


def _greet(job: str, hello: messages.Hello, tries: int = 3) -> tuple[Connection, bytes]:
    connection = Connection(job, hello.group)
    try:
        greeting = messages.HELLO + hello.model_dump_json().encode()
        return connection, connection.ask(greeting, _FORMING_SECONDS)
    except BaseException as error:
        connection.close()
        if not (isinstance(error, Failure) and connection.death and tries > 1):
            raise
    return _greet(job, hello, tries - 1)  # an agent without ranks was just leaving


def _open_channel(connection: Connection, request: messages.Join, codec: Codec) -> Channel:
    with contextlib.ExitStack() as undo:
        try:
            undo.callback((queue := Queue(codec)).close)
            message = messages.JOIN + request.model_dump_json().encode()
            connection.ask(message, _FORMING_SECONDS, queue.descriptor)
            undo.callback((channel := Channel(connection, queue)).close, 0.0)
            # A first collective adopts the controller's plan, and shows whether it works.
            first = Operation("init_process_group()", [])
            channel.submit(first, _FIRST_COLLECTIVE_SECONDS, wait=True)
        except (Failure, OSError) as error:
            cause = connection.ended or error
            raise Failure(f"the process group could not form: {cause}") from None
        undo.pop_all()
    return channel


def _require_same(store: Store, setting: str, labels: list[int], timeout: timedelta) -> None:
    values = gather(store, setting, labels, timeout)
    if len(set(values)) > 1:
        sides = (f"{v.decode()} on rank {labels[values.index(v)]}" for v in dict.fromkeys(values))
        raise Failure(f"SWITCHSUM_{setting.upper()} is {' and '.join(sides)}; give all the same")


def gather(store: Store, topic: str, labels: list[int], timeout: timedelta) -> list[bytes]:
    keys = [f"{topic}/{rank}" for rank in range(len(labels))]
    try:
        store.wait(keys, timeout)
    except dist.DistStoreError:
        late = [label for label, key in zip(labels, keys, strict=True) if not store.check([key])]
        raise _absent(late, timeout) from None
    return [store.get(key) for key in keys]


def _absent(labels: list[int], timeout: timedelta) -> Failure:
    who = ", ".join(map(str, labels))
    return Failure(f"rank {who} did not join the group within {timeout.total_seconds():g} s")
