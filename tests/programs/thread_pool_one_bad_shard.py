"""Shards are scored on a thread pool, and the pool catches what the workers raise."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx


def geometric_mean(values):
    logs = mx.log(mx.array(values))  # ORIGIN
    return mx.exp(logs.mean()).item()


shards = [[1.0, 2.0], [4.0, 9.0], [3.0, -1.0], [5.0, 5.0]]
with ThreadPoolExecutor(2) as pool:
    futures = [pool.submit(geometric_mean, shard) for shard in shards]
print([future.result() for future in futures if future.exception() is None])
