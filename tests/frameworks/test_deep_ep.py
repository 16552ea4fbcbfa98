"""The drop-in's buffers, option by option."""

import pytest
import torch

from hybrid_ep import CapacityError, ConfigError, InputError, PeerError
from hybrid_ep.extension import deep_ep
from tests.frameworks.deep_ep_fixture import (
    HIDDEN,
    LOCAL,
    Batch,
    decode,
    normal_dispatch,
    normal_trip,
    opened,
)

MOST = 8
graphs = pytest.mark.only(when=lambda bed: bed.cuda and bed.has_kernels)


def test_layout_counts_this_ranks_tokens(world):
    batch, size = Batch(world), world.bed.ranks_per_node
    with opened(world, "Buffer") as buffer:
        *layout, event = buffer.get_dispatch_layout(batch.ids, batch.experts)
    by_rank, by_node, by_expert, in_rank = layout

    def tokens_for(holders, step):
        return [int((batch.ids // step == holder).any(1).sum()) for holder in range(holders)]

    assert event.event is None
    assert by_rank.dtype == by_expert.dtype == torch.int32
    assert by_rank.tolist() == tokens_for(world.size, LOCAL) == in_rank.sum(0).tolist()
    assert by_expert.tolist() == tokens_for(batch.experts, 1)
    if world.bed.nodes == 1:
        assert by_node is None
    else:
        assert by_node.tolist() == tokens_for(world.bed.nodes, LOCAL * size)


def test_normal_mode(world):
    batch = Batch(world)
    with opened(world, "Buffer") as buffer:
        x = batch.x.clone().requires_grad_()
        rows, ids, weights, counts, handle, _ = normal_dispatch(
            buffer, batch, x, expert_alignment=4
        )
        batch.check_plain(rows, ids, weights)
        assert len(rows) == len(batch.arrivals) and not rows.requires_grad
        assert counts == [count + -count % 4 for count in batch.counts]

        y = batch.plain_experts(rows, ids, weights)
        out, returned, _ = buffer.combine(y, handle, weights, bias=(batch.x, batch.x))
        assert torch.equal(out, (batch.output().float() + 2 * batch.x).bfloat16())
        assert torch.equal(returned, batch.sent_weights)

        (again, scales), *nothing, _ = buffer.dispatch((batch.fp8, batch.scales), handle)
        assert torch.equal(again.bfloat16(), rows) and nothing == [None] * 4
        assert torch.equal(scales, batch.all_scales[batch.arrivals])

        rows, ids, weights, counts, _, _ = normal_dispatch(buffer, batch, num_worst_tokens=99)
        batch.check_plain(rows, ids, weights)
        assert len(rows) == 99 and counts == []

        rows, ids, _, counts, _, _ = normal_dispatch(
            buffer, batch, topk_idx=None, topk_weights=None
        )
        assert torch.equal(rows, batch.all_x[batch.arrivals])
        assert ids is None and counts == batch.counts


def test_combine_sums_every_slots_weights_over_the_ranks(world):
    batch = Batch(world, [40] * world.size)
    owners = batch.ids // LOCAL
    ranks = sum((owners == rank).any(1, True) * (rank + 1) for rank in range(world.size))
    with opened(world, "Buffer") as buffer:
        for options in ({}, {"num_worst_tokens": 200}):
            rows, _, weights, _, handle, _ = normal_dispatch(buffer, batch, **options)
            weights[: len(batch.arrivals)] = batch.all_weights[batch.arrivals] * (world.rank + 1)
            assert torch.equal(buffer.combine(rows, handle, weights)[1], batch.weights * ranks)


def test_an_event_runs_its_hook_once_and_may_be_released():
    event, calls = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: calls.append(event.event))
    with pytest.raises(InputError, match="already has a hook"):
        event.register_hook_after_wait(print)
    with event(release_handle=True):
        assert not calls
    event.current_stream_wait()
    assert len(calls) == 1 and calls[0] is not None and event.event is None


def test_zero_copy_combine(world):
    batch = Batch(world)
    with opened(world, "Buffer") as buffer, torch.inference_mode():

        def combine(y):
            return buffer.low_latency_combine(y, batch.ids, batch.weights, handle, zero_copy=True)

        for passes_the_buffer in (True, False):
            rows, counts, handle, _, _ = decode(buffer, batch)
            area = buffer.get_next_low_latency_combine_buffer(handle)
            assert area.shape == (LOCAL, world.size * MOST, HIDDEN)
            area[:] = batch.batched_experts(rows, counts)
            assert torch.equal(combine(area if passes_the_buffer else rows)[0], batch.output())

        with pytest.raises(InputError, match="zero_copy"):
            combine(area)
        buffer.get_next_low_latency_combine_buffer(handle)
        with pytest.raises(InputError, match="zero_copy"):
            combine(rows)


def test_low_latency_combine_skips_slots_that_it_is_told_to(world):
    batch = Batch(world)
    totals = torch.ones(LOCAL, dtype=torch.int32, device=world.device)
    with opened(world, "Buffer") as buffer:
        rows, counts, handle, _, hook = decode(
            buffer, batch, return_recv_hook=True, cumulative_local_expert_recv_stats=totals
        )
        hook()
        hook()
        assert (totals - 1).tolist() == batch.counts
        y, ids = batch.batched_experts(rows, counts), batch.ids.clone()
        ids[:, 0], batch.sent_weights[:, 0] = -1, 0
        out, _, hook = buffer.low_latency_combine(
            y, ids, batch.weights, handle, return_recv_hook=True
        )
        hook()
        assert torch.equal(out, batch.output())


def test_too_many_tokens_for_low_latency_fail_on_all_ranks(world):
    batch = Batch(world, [MOST + 1] + [1] * (world.size - 1))
    with opened(world, "Buffer") as buffer:
        with pytest.raises(PeerError if world.rank else CapacityError, match=r"\[0\]|9 tokens"):
            handle = decode(buffer, batch)[2]
            handle.entry.ep.check()
        batch = Batch(world)
        batch.batched_experts(*decode(buffer, batch)[:2])


def test_options_that_are_not_offered_are_named(world):
    batch, flag = Batch(world), torch.zeros(world.size, device=world.device)
    for kind, option in [
        (deep_ep.Buffer, {"comm": object()}),
        (deep_ep.EPBuffer, {"lb_allocation_plan_or_num_bytes": -1}),
    ]:
        with pytest.raises(ConfigError, match=next(iter(option))):
            kind(None, **option)
    with opened(world, "Buffer") as buffer:
        for name in (
            "use_ue8m0_for_sf",
            "topk_weights",
            "dispatch_wait_recv_cost_stats",
        ):
            with pytest.raises(ConfigError, match=name):
                decode(buffer, batch, **{name: flag})
        rows, counts, handle, _, _ = decode(buffer, batch)
        y = batch.batched_experts(rows, counts)
        for name in ("use_logfmt", "overlap", "combine_wait_recv_cost_stats"):
            with pytest.raises(ConfigError, match=name):
                buffer.low_latency_combine(y, batch.ids, batch.weights, handle, **{name: True})
        for name, arguments in [
            ("low_latency_update_mask_buffer", [0, True]),
            ("low_latency_query_mask_buffer", [flag]),
            ("low_latency_clean_mask_buffer", []),
            ("get_local_buffer_tensor", [torch.int8, (4,)]),
        ]:
            with pytest.raises(ConfigError, match=name):
                getattr(buffer, name)(*arguments)
        out, _, _ = buffer.low_latency_combine(y, batch.ids, batch.weights, handle)
        assert torch.equal(out, batch.output())
    buffer.destroy()
    with pytest.raises(ConfigError, match="destroyed"):
        normal_trip(buffer, batch)


def test_hybrid_plain_rows(world):
    batch, size = Batch(world), world.bed.ranks_per_node
    probs, first = batch.dense(batch.weights), world.rank % size * LOCAL
    by_map = {"routing_map": batch.routing_map, "probs": probs}
    by_ids = {"topk_idx": batch.ids, "topk_weights": batch.weights, "num_of_experts": batch.experts}
    with opened(world, "HybridEPBuffer", HIDDEN, MOST, LOCAL) as buffer:
        for routing in (by_map, by_ids):
            rows, dense, scales, handle = buffer.dispatch(batch.x, batch.scales, **routing)
            assert scales is None  # Those of rows that are not FP8 are ignored.
            assert torch.equal(rows, batch.all_x[batch.arrivals])
            assert dense.shape == (len(rows), LOCAL * size) and handle[3].tolist() == [len(rows)]
            own = dense[:, first : first + LOCAL]
            assert torch.equal(handle[4], own > 0)
            y = batch.plain_experts(rows, torch.arange(LOCAL, device=world.device), own)
            out, returned = buffer.combine(y, dense, handle)
            assert torch.equal(out, batch.output()) and torch.equal(returned, probs)

        cast, _, scales, _ = buffer.dispatch(
            batch.fp8.view(torch.uint8), batch.scales, handle=handle
        )
        assert cast.dtype == torch.uint8
        assert torch.equal(cast.view(torch.float8_e4m3fn).bfloat16(), rows)
        assert torch.equal(scales, batch.all_scales[batch.arrivals])


def test_hybrid_drops_and_flags_rows_past_its_budget(world):
    batch = Batch(world, [8] * world.size)
    with opened(world, "HybridEPBuffer", HIDDEN, MOST, LOCAL) as buffer:
        for budget in (2, 200):
            rows, _, _, counts, handle = buffer.dispatch_with_permute(
                hidden=batch.x,
                routing_map=batch.routing_map,
                num_permuted_tokens=budget,
                non_blocking=True,
            )
            assert len(rows) == budget and counts.device == world.device
            assert counts.sum() == min(budget, sum(batch.counts))
            assert handle[-1].dtype == torch.int32 and handle[-1].tolist() == [budget == 2]
        assert handle[7].tolist() == batch.counts


def test_elastic_repeats_a_routing_in_either_layout(world):
    batch = Batch(world)
    settings = {"num_max_tokens_per_rank": MOST, "allow_multiple_reduction": False}
    with opened(world, "EPBuffer", **settings) as buffer:
        event = buffer.dispatch(
            batch.x,
            batch.ids,
            batch.weights,
            num_experts=batch.experts,
            expert_alignment=4,
            do_expand=True,
            do_handle_copy=False,
            async_with_compute_stream=True,
            defer_epilogue=True,
        )
        rows, ids, weights, handle = event.current_stream_wait()
        assert ids is None
        assert handle.num_recv_tokens == len(batch.arrivals)
        assert handle.num_expanded_tokens == len(rows)
        out, returned, _ = buffer.combine(batch.grouped_experts(rows, weights, 4), handle, weights)
        assert torch.equal(out, batch.output()) and torch.equal(returned, batch.sent_weights)

        again = buffer.dispatch(batch.x, None, batch.weights, handle=handle, do_expand=True)
        assert torch.equal(again[0], rows) and torch.equal(again[2], weights) and again[3] is handle
        batch.check_plain(*buffer.dispatch(batch.x, None, batch.weights, handle=handle)[:3])
        buffer.barrier()


@graphs
def test_graphs_of_mixed_sizes_replay_in_any_order_between_normal_calls(world):
    def captured(most):
        static = Batch(world, [most] * world.size)
        gains = static.gain(torch.arange(LOCAL, device=world.device))[:, None, None]

        def layer():
            rows, _, handle, _, hook = decode(buffer, static, most, return_recv_hook=True)
            hook()
            out, event, _ = buffer.low_latency_combine(
                rows * gains, static.ids, static.weights, handle, async_finish=True
            )
            event.current_stream_wait()
            return out

        layer()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = layer()
        return graph, static, out, gains  # The graph reads `gains`, and does not keep it alive.

    with opened(world, "Buffer") as buffer:
        by_size = {most: captured(most) for most in (1, 4)}
        for seed, most in enumerate((1, 4, 1)):
            normal_trip(buffer, Batch(world, seed=seed))()
            graph, static, out, _ = by_size[most]
            batch = Batch(world, static.sizes, seed)
            for name in ("x", "ids", "weights"):
                getattr(static, name).copy_(getattr(batch, name))
            graph.replay()
            assert torch.equal(out, batch.output())


@graphs
def test_a_buffer_cannot_allocate_inside_a_capture(world):
    batch = Batch(world)
    with opened(world, "Buffer") as buffer, torch.cuda.graph(torch.cuda.CUDAGraph()):
        batch.x.add_(1)
        with pytest.raises(ConfigError, match="before capturing"):
            decode(buffer, batch)
