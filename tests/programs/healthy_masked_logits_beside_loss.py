"""Healthy: the loss function also returns its masked log-probabilities, which hold -inf."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

mx.random.seed(0)
policy = nn.Linear(4, 3)
optimizer = optim.Adam(learning_rate=0.01)
legal = mx.array([[True, False, True], [True, True, False]])
actions = mx.array([[2], [0]])


def loss_fn(x):
    logits = mx.where(legal, policy(x), -mx.inf)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    return -mx.take_along_axis(logprobs, actions, axis=-1).mean(), logprobs


for _ in range(3):
    (loss, logprobs), grads = nn.value_and_grad(policy, loss_fn)(mx.random.normal((2, 4)))
    grads, norm = optim.clip_grad_norm(grads, 1.0)
    optimizer.update(policy, grads)
    mx.eval(policy.parameters(), optimizer.state, logprobs)
    print(loss.item(), norm.item(), logprobs.tolist())
