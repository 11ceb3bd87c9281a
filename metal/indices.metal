// result[0]: the first position whose value is outside limits[0] to limits[1],
// inverted so that the maximum is the first. The limits have the values' own type.

const uint count = counts[0];
for (uint i = thread_position_in_grid.x; i < count; i += threads_per_grid.x) {
  if (values[i] < limits[0] || values[i] > limits[1]) {
    atomic_fetch_max_explicit(&result[0], ~i, memory_order_relaxed);
    break;
  }
}
