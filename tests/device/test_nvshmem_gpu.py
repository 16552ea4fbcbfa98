"""On a GPU: NVSHMEM's own posting code and ours through the software NIC, and a real world.

The kernels run in a rank's process, which the harness can end: NVSHMEM's waits have no deadline.
"""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from hybrid_ep import ConfigError
from hybrid_ep.allocator.nvshmem import QUEUES, checks
from hybrid_ep.jit import build
from tests.support.soft_nic import traffic
from tests.support.soft_nic.fabric import DEFAULT_QUEUE, Config
from tests.support.soft_nic.installs import VERSIONS, install
from tests.support.soft_nic.mutants import IBGDA_MUTANTS, NO_FENCE, QUIET_ON_ONE_HANDLE

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.beds("torch:1x1:cuda"),
]
each_version = pytest.mark.parametrize("version", VERSIONS)
DEFAULT_HANDLES = [DEFAULT_QUEUE] * QUEUES


def run(transport, version, config, change=None, **options):
    if transport == "nvshmem":
        # Before 3.5, NVSHMEM keeps a warp on one queue pair only with one NIC.
        nics = config.nics if install(version).has_queue_calls else 1
        config = config._replace(forgiving=True, nics=nics)
    spec = traffic.spec(transport, install(version), change)
    return traffic.run(spec, install(version), config, "cuda", **{"timeout": 5.0, **options})


@pytest.fixture(scope="module", autouse=True)
def compiled():
    """All at once, which is faster than each at its first use."""
    changes = [None, *(mutant.change for mutant in IBGDA_MUTANTS.values())]
    specs = [traffic.spec("ibgda", change=change) for change in changes]
    specs += [traffic.spec("nvshmem", install(version)) for version in VERSIONS]
    mutants = (NO_FENCE, QUIET_ON_ONE_HANDLE)
    build([*specs, *(traffic.spec("nvshmem", install("3.7.2"), m.change) for m in mutants)])


@pytest.mark.parametrize("host_doorbell", [False, True])
@each_version
@pytest.mark.parametrize("transport", ["nvshmem", "ibgda"])
def test_messages_arrive(world, transport, version, host_doorbell):
    config = Config(host_doorbell=host_doorbell, first_index=65000, stall=3000)
    outcome = run(transport, version, config, streams=8, rounds=30, queues=3)
    assert outcome.clean, outcome
    assert outcome.messages == 8 * 30
    assert outcome.report.most_outstanding > config.depth // 2


def test_messages_arrive_on_nvshmems_default_queue_pairs(world):
    outcome = run("nvshmem", "3.7.2", Config(), rounds=30, handles=DEFAULT_HANDLES)
    assert outcome.clean, outcome
    assert outcome.messages == 6 * 30


@each_version
def test_both_posters_write_the_same_work_requests(world, version):
    config = Config(nics=1, queues=1)
    theirs, ours = (
        run(name, version, config, streams=1, simple=True) for name in ("nvshmem", "ibgda")
    )
    assert theirs.clean and ours.clean, (theirs, ours)
    assert ours.report.slots == theirs.report.slots > 0
    assert ours.report.digest == theirs.report.digest


def test_one_queue_pair_takes_more_than_65536_requests(world):
    outcome = run("ibgda", "3.7.2", Config(ranks=2, nics=1, queues=1, stall=30), rounds=220)
    assert outcome.clean, outcome
    assert outcome.report.slots > 65536


def test_an_error_completion_is_reported_with_its_syndrome(world):
    outcome = run("ibgda", "3.7.2", Config(fail_at=500), streams=1, rounds=40)
    assert (outcome.fault, outcome.peer, outcome.detail) == ("transport", 2, 0x15)


@pytest.mark.parametrize("name", IBGDA_MUTANTS)
def test_the_nic_catches_a_mutant(world, name):
    mutant = IBGDA_MUTANTS[name]
    config = mutant.config._replace(stall=3000)
    outcome = run("ibgda", "3.7.2", config, mutant.change, rounds=30, timeout=0.5)
    assert mutant.caught(outcome), outcome


def test_the_nic_catches_a_missing_nvshmem_fence(world):
    outcome = run("nvshmem", "3.7.2", Config(), NO_FENCE.change, rounds=30, handles=DEFAULT_HANDLES)
    assert NO_FENCE.caught(outcome), outcome


def test_nvshmems_quiet_misses_a_handle_that_is_listed_once(world):
    outcome = run("nvshmem", "3.7.2", Config(), QUIET_ON_ONE_HANDLE.change, rounds=30)
    assert QUIET_ON_ONE_HANDLE.caught(outcome), outcome


@pytest.mark.skipif(checks.active_mlx5_port().ok, reason="this host has a NIC")
def test_ibgda_without_a_nic_says_so(world):
    with pytest.raises(ConfigError, match=r"ibgda backend cannot run here.*port.* is missing"):
        world.executor(topology=world.topology(backend="ibgda"))


RANK = """
    import sys, types
    import pytest, torch, torch.distributed as dist
    from hybrid_ep import ConfigError
    from hybrid_ep.runtime.bootstrap import Bootstrap
    from hybrid_ep.allocator import device_tensor
    from hybrid_ep.allocator.nvshmem import NvshmemWorld
    from hybrid_ep.backend.cuda.transport.ibgda import IbgdaTransport
    from hybrid_ep.plan import Cluster

    rank, path, ending = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    peers = Bootstrap(dist.FileStore(path, -1), rank, range(2), 40)
    device = torch.device("cuda", 0)
    world = NvshmemWorld.join(peers, device, needs_ibgda=False)
    for _ in range(100 if ending == "closed" else 1):
        region = world.heap.allocate(peers, range(2), 64 << 20)
        assert not region.tensor().any().item()
        peers.gather(None, "the check")
        device_tensor(region.addresses[1 - rank], region.nbytes, device, None).fill_(rank + 1)
        torch.cuda.synchronize()
        peers.gather(None, "the writes")
        assert (region.tensor() == 2 - rank).all().item()
        region.close()

    IbgdaTransport.needs_ibgda = False
    plan = types.SimpleNamespace(cluster=Cluster((1, 1)))
    with pytest.raises(ConfigError, match="without IBGDA's queue pairs"):
        IbgdaTransport(types.SimpleNamespace(peers=peers, device=device, plan=plan))
    if ending == "open":
        region = world.heap.allocate(peers, range(2), 16)
"""


@pytest.mark.parametrize("ending", ["closed", "open"])
def test_a_real_world_reuses_its_heap_and_lets_its_processes_end(tmp_path, ending):
    """With all regions closed NVSHMEM is finished at exit, and with one open it is not."""
    settings = {
        "NVSHMEM_IB_ENABLE_IBGDA": "0",
        "NVSHMEM_MAX_MEMORY_PER_GPU": "4G",  # Less than the regions would take if none were freed.
    }
    script = [sys.executable, "-c", textwrap.dedent(RANK)]
    ranks = [
        subprocess.Popen(
            [*script, rank, tmp_path / "store", ending], env={**os.environ, **settings}
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(45) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
