// As much of Metal as the kernels use, in C++14 with no includes. What is left out (SIMD calls,
// other memory orders, float max) is left out on purpose: a kernel that uses it does not build.

typedef unsigned int uint;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;

// Opaque, so that arithmetic on them is an error.
enum class float16_t : uint16_t {};
enum class bfloat16_t : uint16_t {};

struct complex64_t {
  float real, imag;
};

struct uint3 {
  uint x, y, z;
};

#ifdef CHECK_ADDRESS_SPACES
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
#define threadgroup static __attribute__((address_space(3)))
#else
#define device
#define constant
// A section of its own lets the launcher measure this memory and fill it with rubbish.
#define threadgroup static __attribute__((section("group_memory")))
#endif

template <typename To, typename From>
To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
  To result;
  __builtin_memcpy(&result, &value, sizeof(To));
  return result;
}

// Metal finds max(uint, int) ambiguous, so nothing is converted here either.
inline uint max(uint a, uint b) {
  return a > b ? a : b;
}
template <typename A, typename B>
void max(A, B) = delete;

template <typename T>
struct atomic {
  T held;
  void operator=(T) = delete;
};

enum memory_order { memory_order_relaxed };

inline void atomic_fetch_add_explicit(device atomic<uint>* target, uint value, memory_order) {
  target->held += value;
}

inline void atomic_fetch_max_explicit(device atomic<uint>* target, uint value, memory_order) {
  target->held = max(target->held, value);
}

enum class mem_flags { mem_threadgroup };

void threadgroup_barrier(mem_flags, int line = __builtin_LINE());
