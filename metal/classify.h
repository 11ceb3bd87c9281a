// Classifies floats by their bits alone, so neither the math mode nor flushed
// subnormals can change an answer. It follows the header of one dtype.

// The larger of an element's two parts, without the sign. It equals
// mlxnan_infinity() for an Inf, and is above that for a NaN.
inline uint mlxnan_magnitude(uint real_bits, uint imag_bits) {
  return max(real_bits & 0x7FFFFFFFu, imag_bits & 0x7FFFFFFFu);
}

// An integer that sorts as the float does. For a finite value, neither the key
// nor its inverse is zero, which leaves zero to mean "none seen".
inline uint mlxnan_key(uint bits) {
  return (bits & 0x80000000u) != 0u ? ~bits : (bits | 0x80000000u);
}

// One thread's share of one array. A healthy array causes no write at all.
template <typename Pointer, typename Flag>
inline void mlxnan_flag(Pointer values, uint count, uint start, uint stride, Flag flag) {
  uint largest = 0u;
  for (uint i = start; i < count; i += stride) {
    largest = max(largest, mlxnan_magnitude(mlxnan_real(values, i), mlxnan_imag(values, i)));
  }
  if (largest >= mlxnan_infinity()) {
    atomic_fetch_max_explicit(flag, 1u, memory_order_relaxed);
  }
}
