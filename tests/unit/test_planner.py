"""How the planner sizes combine's rings."""

import pytest

from hybrid_ep import Topology
from hybrid_ep.plan import Cluster, Shape
from hybrid_ep.plan.planner import make_plan


def plan_for(nodes=1, ranks=8, hidden=7168, sms=16, maskable=False):
    topology = Topology(nodes=nodes, ranks_per_node=ranks)
    cluster = Cluster((ranks,) * nodes, maskable=maskable)
    return make_plan(topology, cluster, Shape(hidden, 288, 8, 4096), sms)


@pytest.mark.parametrize(
    ("job", "pushes"),
    [
        ({}, True),
        ({"hidden": 2048}, True),
        ({"sms": 32}, True),
        ({"ranks": 72}, True),
        ({"sms": 64}, False),
        ({"ranks": 72, "maskable": True}, False),
        ({"nodes": 2}, True),
        ({"nodes": 8}, False),
    ],
    ids=str,
)
def test_sums_are_pushed_where_a_long_ring_is_affordable(job, pushes):
    plan = plan_for(**job)
    assert bool(plan.tuning.push_window) == pushes
    assert plan.tuning.nvlink_depth * plan.sms * plan.shape.row_bytes <= 128 << 20


@pytest.mark.parametrize(("nodes", "batch"), [(1, 1), (2, 4), (8, 2), (36, 1)])
def test_wide_sums_are_batched_only_where_a_rails_ring_has_room(nodes, batch):
    assert plan_for(nodes=nodes).tuning.sum_batch == batch


def test_an_executor_of_the_benchs_shape_stays_under_200_mib():
    assert plan_for().memory.nbytes < 200 << 20
