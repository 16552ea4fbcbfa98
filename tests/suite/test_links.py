"""What suits the kernels to real links: batches, pushed and pulled rings, and the link model."""

import pytest
import torch

from hybrid_ep import ConfigError
from hybrid_ep.backend.cuda import link_model
from tests.suite.trip import Rig, Trip

pytestmark = pytest.mark.only(when=lambda bed: bed.has_kernels)


@pytest.mark.parametrize(
    ("hidden", "top_k", "tokens", "lines"),
    [(4112, 2, 56, 24), (4112, 4, 56, 24), (144, 3, 400, 192), (144, 3, 60, 1)],
    ids=["wide by slot", "wide by rank", "batched", "batches longer than the ring"],
)
def test_rings_wrap(world, hidden, top_k, tokens, lines):
    depth = lines * world.bed.nodes * min(top_k, world.bed.ranks_per_node)
    topology = world.topology(kernels={"decode_sms": 1, "nvlink_depth": depth})
    sizes = {"hidden": hidden, "top_k": top_k, "max_tokens": tokens, "sms": 1}
    rig = Rig(world, fresh=True, topology=topology, **sizes)
    assert rig.ep.plan.tuning.push_window == (lines if lines > 1 else 0)
    for seed, layout in enumerate(("grouped", "plain")):
        rig.delay(seed)
        Trip(rig, seed, tokens=tokens, layout=layout).run()


@pytest.mark.only(when=lambda bed: bed.cuda or bed.nodes == 1)
def test_the_link_model_changes_no_result(world):
    """An access that went round the model's wrappers would fault here."""
    with link_model.building_with(0.125):
        rig = Rig(world, fresh=True, hidden=2048)
    rig.round_trips(modes=("grouped", "plain-fixed", "batched-decode"))
    Trip(rig, 7, quantize="fp8").run()
    if world.bed.ranks_per_node > 1:
        rig.ep.check()
        runtime = rig.ep._backend._runtime
        first = runtime.comms.normal.link_clocks
        assert runtime.region.tensor()[first : first + 16].view(torch.int64).all()


@pytest.mark.parametrize("share", ["yes", "0", "-1", "nan"])
def test_a_bad_share_is_named(share, monkeypatch):
    monkeypatch.setenv(link_model.VARIABLE, share)
    with pytest.raises(ConfigError, match=f"HYBRID_EP_LINK_MODEL='{share}' must be"):
        link_model.link_share()
