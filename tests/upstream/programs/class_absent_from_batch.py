"""One class has no sample, so its prototype is 0 / 0."""

import mlx.core as mx

mx.random.seed(0)
features, labels = mx.random.normal((6, 4)), mx.array([0, 1, 3, 3, 1, 0])


@mx.compile
def prototypes(features, labels):
    members = labels[:, None] == mx.arange(4)  # UPSTREAM
    members = mx.where(members, 1.0, 0.0)
    return (members.T @ features) / members.sum(0)[:, None]


print(prototypes(features, labels).sum().item())
