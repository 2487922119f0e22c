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
from hostagent.ipc.ports import Ports
from hostagent.ipc.queue import Queue
from hostagent.ipc.request import CODECS, MOST_RANKS, Codec
from switchsum import job_names, settings
from switchsum.backend import headroom
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.connection import Connection, Failure
from switchsum.compat import Store, c10d

_FORMING_SECONDS = 60.0  # more than the agents allow each other
_FIRST_COLLECTIVE_SECONDS = 30.0
_default_job: list[str] = []  # named after the first group of this world


class _Arrival(pydantic.BaseModel):
    """All that a rank tells the others, so that one round through the store forms a group."""

    job: str
    path: str
    precision: int
    fallback: str
    encrypt: int
    host: messages.Host | None = None
    failure: str = ""


def fresh_store(
    store: Store, rank: int, labels: list[int], timeout: timedelta, in_world: bool = False
) -> Store:
    """A part of the store that no earlier group of the same name has written to.

    Torchrun keeps its store over restarts, with whatever the ranks that died have left there. So
    rank 0 names the part, and tells each rank under a key which that rank has just made up.
    Ranks that are all `in_world` need not wait for that, if the default group is ours: its random
    name is new to the store.
    """
    if in_world and (world := getattr(dist.group.WORLD, "connection", None)) is not None:
        visit = store.add(f"visits/{world.group}/{rank}", 1)  # torch may use a name again
        return _part(store, f"switchsum/{world.group}/{visit}")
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
        # The first rank to come names the job, since their scripts may differ.
        name = settings.job() or store.compare_set("job", "", job_names.for_this_process()).decode()
        _default_job.append(name)
    address, authority, shared = settings.address(), settings.authority(), settings.secret()
    ports = settings.ports()
    job, forced = settings.job() or job or _default_job[0], settings.forced_path()
    own = _Arrival(
        job=job,
        path=forced or "unset",
        precision=codec.precision,
        fallback=settings.fallback(),
        encrypt=int(settings.encrypts()),
    )
    with contextlib.ExitStack() as undo, _refusing():
        with contextlib.ExitStack() as reserve:
            failure = None
            try:
                headroom.require_descriptors(len(labels))
                connection, own.host = _greet(job, _hello(group, address, ports))
                undo.callback(connection.close)
                reserve.enter_context(headroom.threads_held())
            except Failure as error:
                # It still meets the others, who would otherwise wait until the group's timeout.
                failure, own.failure = error, f"rank {labels[rank]} cannot join the group: {error}"
            store.set(f"arrival/{rank}", own.model_dump_json())
            told = gather(store, "arrival", labels, timeout)
        arrivals = list(map(_Arrival.model_validate_json, told))
        _require_agreement(arrivals, labels)
        if failure is not None:
            raise failure
        of_rank = list(map(_host_of, arrivals))
        hosts = {host: index for index, host in enumerate(dict.fromkeys(of_rank))}
        request = messages.Join(
            job=job,
            rank=rank,
            hosts=list(hosts),
            placement=[hosts[host] for host in of_rank],
            labels=labels,
            # Anybody who reaches the store can read it; the token keeps the key from them.
            key=hmac.digest(secret, b"key" + shared.encode(), "sha256").hex(),
            timeout=timeout.total_seconds(),
            controller=settings.controller(),
            token=settings.token(),
            ca=authority,
            precision=codec.precision,
            forced=forced,
            encrypts=bool(own.encrypt),
        )
        channel = _open_channel(connection, request)
        undo.pop_all()
    return connection, channel, len(hosts)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise Failure(f"the {first['loc'][0]} is refused: {first['msg']}") from None


def _host_of(arrival: _Arrival) -> messages.Host:
    if arrival.failure or arrival.host is None:
        raise Failure(arrival.failure)
    return arrival.host


def _hello(group: str, address: str, ports: Ports | None) -> messages.Hello:
    spare = settings.spare_address()
    with _refusing():
        return messages.Hello(
            protocol=messages.VERSION, group=group, address=address, spare=spare, ports=ports
        )


def _greet(job: str, hello: messages.Hello, tries: int = 3) -> tuple[Connection, messages.Host]:
    connection = Connection(job, hello.group)
    try:
        greeting = messages.HELLO + hello.model_dump_json().encode()
        welcome = connection.ask(greeting, _FORMING_SECONDS)
        return connection, messages.Host.model_validate_json(welcome)
    except BaseException as error:
        connection.close()
        if not (isinstance(error, Failure) and connection.death and tries > 1):
            raise
    return _greet(job, hello, tries - 1)  # an agent without ranks was just leaving


def _open_channel(connection: Connection, request: messages.Join) -> Channel:
    with contextlib.ExitStack() as undo:
        try:
            undo.callback((queue := Queue()).close)
            message = messages.JOIN + request.model_dump_json().encode()
            answer = connection.ask(message, _FORMING_SECONDS, queue.descriptor)
            if (routes := messages.Ready.model_validate_json(answer).routes) is not None:
                queue.adopt_engine(connection.take_descriptors(), routes)
            undo.callback((channel := Channel(connection, queue)).close, 0.0)
            # A first collective shows whether the controller's plan works.
            first = Operation("init_process_group()", [])
            channel.submit(first, _FIRST_COLLECTIVE_SECONDS, wait=True)
        except (Failure, OSError) as error:
            cause = connection.ended or error
            raise Failure(f"the process group could not form: {cause}") from None
        undo.pop_all()
    return channel


def _require_agreement(arrivals: list[_Arrival], labels: list[int]) -> None:
    if len(jobs := {arrival.job for arrival in arrivals}) > 1:
        names = ", ".join(sorted(jobs))
        raise Failure(f"the ranks belong to different jobs ({names}); check SWITCHSUM_JOB")
    for setting in "path", "precision", "fallback", "encrypt":
        values = [getattr(arrival, setting) for arrival in arrivals]
        if len(set(values)) > 1:
            sides = " and ".join(
                f"{value} on rank {labels[values.index(value)]}" for value in dict.fromkeys(values)
            )
            raise Failure(f"SWITCHSUM_{setting.upper()} is {sides}; give all the same")


def gather(store: Store, topic: str, labels: list[int], timeout: timedelta) -> list[bytes]:
    keys = [f"{topic}/{rank}" for rank in range(len(labels))]
    try:
        store.wait(keys, timeout)
    except dist.DistStoreError:
        late = [label for label, key in zip(labels, keys, strict=True) if not store.check([key])]
        raise _absent(late, timeout) from None
    return list(store.multi_get(keys))


def _absent(labels: list[int], timeout: timedelta) -> Failure:
    who = ", ".join(map(str, labels))
    return Failure(f"rank {who} did not join the group within {timeout.total_seconds():g} s")
