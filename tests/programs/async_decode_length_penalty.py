"""Decoding runs one step ahead, and a penalty fails once the budget is overdrawn."""

import mlx.core as mx

mx.random.seed(0)
mix = mx.random.normal((6, 6))


def step(state, budget):
    urgency = mx.sqrt(budget)  # ORIGIN
    return mx.tanh(state @ mix) * urgency, budget - 1


def decode(state, budget):
    state, budget = step(state, budget)
    mx.async_eval(state, budget)
    while True:
        ahead, budget = step(state, budget)
        mx.async_eval(ahead, budget)
        yield state.sum().item()
        state = ahead


stream = decode(mx.ones(6), mx.array(3.5))
print([next(stream) for _ in range(7)])
