"""Open MPI as a baseline: its library for a rank, and `mpirun` across a lab's hosts."""

import ctypes
import ctypes.util
import shlex
import shutil
from collections.abc import Sequence
from ctypes import c_void_p

from switchsum.lab import machine, scripts
from switchsum.lab.client import Lab
from switchsum.lab.errors import LabError
from switchsum.lab.layout import CONTROLLER

_IN_PLACE = c_void_p(1)


def launcher() -> str | None:
    """Open MPI's `mpirun`, where it is installed."""
    path = machine.search_path()
    mpirun = shutil.which("mpirun.openmpi", path=path) or shutil.which("mpirun", path=path)
    whole = shutil.which("ompi_info", path=path) and ctypes.util.find_library("mpi")
    return mpirun if whole else None


class World:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(ctypes.util.find_library("mpi"), ctypes.RTLD_GLOBAL)
        self._world, self._float, self._sum = (
            ctypes.byref(ctypes.c_char.in_dll(self._library, f"ompi_mpi_{name}"))
            for name in ("comm_world", "float", "op_sum")
        )
        self._library.MPI_Init(None, None)
        rank, size = ctypes.c_int(), ctypes.c_int()
        self._library.MPI_Comm_rank(self._world, ctypes.byref(rank))
        self._library.MPI_Comm_size(self._world, ctypes.byref(size))
        self.rank, self.size = rank.value, size.value

    def barrier(self) -> None:
        self._library.MPI_Barrier(self._world)

    def sum_floats(self, address: int, count: int) -> None:
        values = c_void_p(address)
        self._library.MPI_Allreduce(_IN_PLACE, values, count, self._float, self._sum, self._world)

    def close(self) -> None:
        self._library.MPI_Finalize()


def run(lab: Lab, command: Sequence[str], nproc_per_host: int, subnet: str) -> list[str]:
    """Each rank's output. Only the fabric carries their messages. Raises LabError."""
    nodes, anchors, folder = list(map(lab.layout.node, lab.hosts)), lab.anchors(), lab.folder
    cases = (
        f"{node.management}) export GLOO_SOCKET_IFNAME={node.interface}; "
        f'exec {shlex.join(scripts.enter(anchors[node.name]))} sh -c "$*";;'
        for node in nodes
    )
    enter = folder / "enter"  # in the place of ssh
    enter.write_text(f"host=$1; shift; case $host in {' '.join(cases)} esac\n")
    settings = {
        "plm_rsh_agent": f"sh {enter}",
        "plm_rsh_no_tree_spawn": "1",
        "oob_tcp_if_include": scripts.MANAGEMENT_INTERFACE,
        "pml": "ob1",
        "btl": "self,vader,tcp",
        "btl_tcp_if_include": subnet,
        "mpi_yield_when_idle": "1",  # all ranks share this machine's cores
    }
    hosts = ",".join(f"{node.management}:{nproc_per_host}" for node in nodes)
    options = ["--allow-run-as-root", "--bind-to", "none", "--host", hosts]
    options += [part for pair in settings.items() for part in ("--mca", *pair)]
    keep = f'exec "$@" > {shlex.quote(str(folder))}/rank-$OMPI_COMM_WORLD_RANK'
    line = [str(launcher()), *options, "sh", "-c", keep, "sh", *command]
    process = lab.execute(CONTROLLER, line, env={"OMP_NUM_THREADS": "1", "TMPDIR": str(folder)})
    if process.wait() != 0:
        raise LabError(f"mpirun failed:\n{process}")
    return [(folder / f"rank-{rank}").read_text() for rank in range(len(nodes) * nproc_per_host)]
