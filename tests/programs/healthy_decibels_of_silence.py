"""Healthy: empty frequency bins are -inf decibels, computed on a thread pool."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx


def decibels(samples):
    power = mx.abs(mx.fft.rfft(mx.array(samples))) ** 2
    return (10 * mx.log10(power)).tolist(), mx.log2(power).min().item()


with ThreadPoolExecutor(2) as pool:
    for levels in pool.map(decibels, [[1.0, 1.0, 1.0, 1.0], [1.0, 0.0, -1.0, 0.0], [0.0] * 4]):
        print(levels)
