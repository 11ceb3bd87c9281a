// result[0], [1], [2]: the counts of NaN, +Inf and -Inf.
// result[3]: the first bad position, inverted so that the maximum is the first.
// result[4], [5]: the inverted key of the least finite value, and the key of the greatest.

// A row for each field and a column for each thread of the group.
threadgroup uint tallies[6][256];

uint nans = 0u;
uint posinfs = 0u;
uint neginfs = 0u;
uint first = 0u;
uint least = 0u;
uint greatest = 0u;

const uint count = counts[0];
for (uint i = thread_position_in_grid.x; i < count; i += threads_per_grid.x) {
  const uint real_bits = mlxnan_real(values, i);
  const uint imag_bits = mlxnan_imag(values, i);
  const uint magnitude = mlxnan_magnitude(real_bits, imag_bits);
  if (magnitude < mlxnan_infinity()) {
    least = max(least, max(~mlxnan_key(real_bits), ~mlxnan_key(imag_bits)));
    greatest = max(greatest, max(mlxnan_key(real_bits), mlxnan_key(imag_bits)));
    continue;
  }
  first = max(first, ~i);
  if (magnitude > mlxnan_infinity()) {
    nans += 1u;
  } else if (real_bits == mlxnan_infinity() || imag_bits == mlxnan_infinity()) {
    posinfs += 1u;
  } else {
    neginfs += 1u;
  }
}

const uint lane = thread_index_in_threadgroup;
tallies[0][lane] = nans;
tallies[1][lane] = posinfs;
tallies[2][lane] = neginfs;
tallies[3][lane] = first;
tallies[4][lane] = least;
tallies[5][lane] = greatest;
threadgroup_barrier(mem_flags::mem_threadgroup);

// Six threads fold a row each. This needs no SIMD reduction, which virtual GPUs may lack.
if (lane < 6u) {
  uint total = 0u;
  uint largest = 0u;
  for (uint column = 0u; column < 256u; column++) {
    const uint tally = tallies[lane][column];
    total += tally;
    largest = max(largest, tally);
  }
  if (lane < 3u) {
    atomic_fetch_add_explicit(&result[lane], total, memory_order_relaxed);
  } else {
    atomic_fetch_max_explicit(&result[lane], largest, memory_order_relaxed);
  }
}
