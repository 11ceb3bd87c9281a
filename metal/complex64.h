// Reads the parts of complex64 as bits.
// Pointer types are templates because MLX chooses each input's address space.

inline uint mlxnan_infinity() {
  return 0x7F800000u;
}

template <typename Pointer>
inline uint mlxnan_real(Pointer values, uint i) {
  return as_type<uint>(values[i].real);
}

template <typename Pointer>
inline uint mlxnan_imag(Pointer values, uint i) {
  return as_type<uint>(values[i].imag);
}
