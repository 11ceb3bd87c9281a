"""Pull a cotangent back through spherical coordinates of a point on the pole."""

import mlx.core as mx


def spherical(points):
    radius = mx.linalg.norm(points, axis=-1)  # NAN
    height = points[:, 2] / radius
    polar = mx.arccos(height)  # ORIGIN backward
    return radius, polar


points = mx.array([[1.0, 2.0, 2.0], [0.0, 0.0, 2.0]])
outputs, (pulled,) = mx.vjp(spherical, [points], [mx.ones(2), mx.ones(2)])
print([output.tolist() for output in outputs])
print(pulled.tolist())
