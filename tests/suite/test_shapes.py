"""No lists of supported shapes."""

import pytest
import torch

from hybrid_ep.topology import Model
from tests.suite.trip import Rig, Trip

THREE = ("grouped", "plain-fixed", "batched-decode")


@pytest.mark.parametrize(
    ("hidden", "top_k", "dtype"),
    [
        (1, 1, "bfloat16"),
        (7, 64, "float16"),
        (130, 33, "float32"),
        (130, 5, "bfloat16"),
        (2880, 4, "float16"),
        (7177, 2, "bfloat16"),
        (8200, 2, "float32"),
    ],
)
def test_odd_shapes(world, hidden, top_k, dtype):
    experts = max(world.size, top_k) + (top_k > 1)
    sizes = {"hidden": hidden, "top_k": top_k, "num_experts": experts}
    rig = Rig(
        world, fresh=True, dtype=getattr(torch, dtype), max_tokens=5, decode_tokens=3, **sizes
    )
    rig.round_trips(modes=THREE)
    rig.round_trips(modes=("grouped", "grouped-decode"), quantize="fp8")
    Trip(rig, 1, routing="duplicates").run()


@pytest.mark.parametrize("routing", ["uniform", "one_rank", "sparse"])
def test_enough_tokens_to_wrap_rings(world, routing):
    short = world.topology(kernels={"decode_sms": 2, "nvlink_depth": 64, "rail_depth": 4})
    rig = Rig(world, topology=short, hidden=16, max_tokens=600, decode_tokens=70)
    Trip(rig, 1, 600, routing).run()
    rig.round_trips(modes=("plain", "grouped-decode"), routing=routing)


def check_model(world, name):
    model = Model.load(name)
    sizes = {"hidden": model.hidden, "top_k": model.top_k, "num_experts": model.num_experts}
    if model.num_experts < world.size:
        pytest.skip(f"{name} has fewer experts than there are ranks")
    rig = Rig(world, fresh=True, max_tokens=3, decode_tokens=2, **sizes)
    rig.round_trips(modes=("grouped", "plain", "grouped-decode"))
    rig.round_trips(modes=("plain-fixed", "batched-decode"), quantize="fp8")


@pytest.mark.only(when=lambda bed: bed.cuda)
@pytest.mark.parametrize("name", Model.shipped())
def test_every_model(world, name):
    check_model(world, name)


@pytest.mark.only(when=lambda bed: not bed.cuda)
@pytest.mark.parametrize("name", ["kimi-k3", "granite-3.1-1b"])
def test_two_models(world, name):
    check_model(world, name)
