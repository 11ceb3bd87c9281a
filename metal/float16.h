// Reads float16 as bits, with the sign moved to the top. A real value serves as both of its parts.
// Pointer types are templates because MLX chooses each input's address space.

inline uint mlxnan_infinity() {
  return 0x7C000000u;
}

template <typename Pointer>
inline uint mlxnan_real(Pointer values, uint i) {
  return static_cast<uint>(as_type<uint16_t>(values[i])) << 16;
}

template <typename Pointer>
inline uint mlxnan_imag(Pointer values, uint i) {
  return mlxnan_real(values, i);
}
