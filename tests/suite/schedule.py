"""Runs trips side by side, in a seeded order, with one rank held up now and then."""

import random


def interleave(rig, trips, seed, delay=0.002):
    """No result is looked at before the last call, so that ranks drift as far as they can."""
    draw = random.Random(seed)
    results = [[] for _ in trips]
    pending = {}
    while unfinished := [index for index, done in enumerate(results) if len(done) < 2]:
        index = draw.choice(unfinished)
        trip, done = trips[index], results[index]
        if draw.random() < 0.3:
            rig.delay(draw.randrange(rig.size), delay)
        if index in pending:
            done.append(pending.pop(index).wait())
            continue
        start = len(pending) < rig.in_flight and draw.random() < 0.8
        result = trip.combine(done[0], start=start) if done else trip.dispatch(start=start)
        if start:
            pending[index] = result
        else:
            done.append(result)
    for trip, (got, out) in zip(trips, results, strict=True):
        trip.check_dispatch(got)
        trip.check_combine(out)
    rig.ep.check()
