"""Runs traffic.cu, under the emulator or on a GPU."""

import functools
import hashlib
from typing import NamedTuple

import torch

from hybrid_ep.allocator.nvshmem import QUEUES
from hybrid_ep.backend.cuda.transport.ibgda import lists_by_queue
from hybrid_ep.backend.cuda.transport.nvshmem import link_nvshmem
from hybrid_ep.jit import KernelSpec
from hybrid_ep.runtime.resources import resource_dir
from tests.support.soft_nic.fabric import HEAP_OFFSET, HERE, TEAM_BYTES, Report, State
from tests.support.soft_nic.installs import BUILD
from tests.support.soft_nic.machines import ARCH, MACHINES

SENDER = 1
FAULTS = {0: None, 1: "timeout", 2: "transport"}
SOURCES = {
    "ibgda": [*(f"ibgda/{name}.cuh" for name in ("state", "wqe", "keys", "queue")), "ibgda.cuh"],
    "nvshmem": ["nvshmem.cuh"],
}


class Outcome(NamedTuple):
    fault: str | None
    peer: int
    detail: int
    wrong_words: int
    messages: int
    bytes: int
    report: Report

    @property
    def clean(self):
        return not (self.fault or self.wrong_words or self.report.violation)


def spec(transport, install=None, change=None):
    """The kernel. `change` is a text and its replacement, made on a copy of the transport."""
    header = _mutant(transport, *change) if change else f"transport/{transport}.cuh"
    defines = (("HEP_TRANSPORT", f'"{header}"'),)
    plain = KernelSpec(str(HERE / "traffic.cu"), ARCH, defines, flags=("-maxrregcount=128",))
    return link_nvshmem(plain, install) if transport == "nvshmem" else plain


def run(
    spec,
    install,
    config,
    device,
    streams=6,
    rounds=12,
    queues=2,
    timeout=20.0,
    handles=None,
    simple=False,
    link=None,
):
    """Each of `streams` warps sends `rounds` messages, on one of `queues` queue numbers.

    With a `link`, a bandwidth and a latency, the NIC is the paced one.
    """
    arenas = _arenas(device)[: config.ranks, : HEAP_OFFSET + config.heap_bytes]
    addresses = [arena.data_ptr() for arena in arenas]
    states = [State(install, config, rank, address) for rank, address in enumerate(addresses)]
    machine = MACHINES[device]
    arenas[:, HEAP_OFFSET:] = 0
    for state in states:
        state.place(machine)
        if link:
            state.pace(machine, *link)

    module = machine.load(spec)
    if spec.archives:
        states[SENDER].register(machine, module)
        rail = torch.tensor(handles or config.handles(QUEUES), dtype=torch.int32, device=device)
    else:
        rail = torch.tensor(
            states[SENDER].ibgda_state(lists_by_queue(install.version)), device=device
        )

    # Before 3.5, the nvshmem transport's state is some bytes of the heap.
    sink = spec.archives and not install.has_queue_calls
    state = addresses[SENDER] + HEAP_OFFSET + config.heap_bytes - 16 if sink else rail.data_ptr()

    board = torch.zeros(32, dtype=torch.int64, device=device)
    nic_blocks, threads, shared = (1, 128, TEAM_BYTES) if link else (-(-config.ports // 32), 32, 0)
    fabric = config.words(addresses)
    launch = module.launcher("run", 2 * streams + nic_blocks, threads, shared, fabric)
    options = (SENDER, streams, rounds, queues, int(timeout * 1e9), int(simple), int(bool(link)))
    call = (*options, state, board.data_ptr())
    launch(0, call)
    _, fault, _, peer, detail, _, wrong_words, messages, nbytes, *_ = board.tolist()
    module.close()
    return Outcome(
        FAULTS[fault], peer, detail, wrong_words, messages, nbytes, Report.of(arenas[SENDER])
    )


@functools.cache
def _arenas(device):
    """The same for every run, so that equal runs post equal addresses."""
    return torch.empty((4, HEAP_OFFSET + (1 << 20)), dtype=torch.uint8, device=device)


def _mutant(transport, old, new):
    folder = resource_dir("csrc") / "transport"
    lines = [line for name in SOURCES[transport] for line in (folder / name).open()]
    text = "".join(line for line in lines if not line.startswith('#include "transport/ibgda'))
    assert text.count(old) == 1, f"the transport has {text.count(old)} places with {old!r}"
    text = text.replace(old, new)
    path = BUILD / "mutants" / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.cuh"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
