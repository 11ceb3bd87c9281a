"""Healthy: a compiled search keeps its best cost, which starts at +inf, as captured state."""

from functools import partial

import mlx.core as mx

state = {"best": mx.full((3,), mx.inf)}


@partial(mx.compile, inputs=state, outputs=state)
def record(slot, cost):
    state["best"] = state["best"].at[slot].minimum(cost)
    return state["best"].min()


for slot, cost in [(0, 4.0), (0, 2.5), (2, 3.0)]:
    print(record(mx.array(slot), mx.array(cost)).item(), state["best"].tolist())
