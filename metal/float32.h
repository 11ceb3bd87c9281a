// Reads float32 as bits. A real value serves as both of its parts.
// Pointer types are templates because MLX chooses each input's address space.

inline uint mlxnan_infinity() {
  return 0x7F800000u;
}

template <typename Pointer>
inline uint mlxnan_real(Pointer values, uint i) {
  return as_type<uint>(values[i]);
}

template <typename Pointer>
inline uint mlxnan_imag(Pointer values, uint i) {
  return mlxnan_real(values, i);
}
