// Gives MLX's Linux CPU wheel a GPU whose streams run the CPU kernels. See README.md.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <numeric>
#include <random>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/fast_primitives.h"
#include "mlx/transforms.h"

// Written by simulator.py: where libmlx keeps each function, and how to build a kernel.
#include "settings.h"

using namespace mlx::core;

namespace {

char* libmlx;  // the address at which it is loaded

std::atomic<long> primitives, scans, waits;  // on the GPU's streams

template <typename Argument>
void call_mlx(size_t offset, Argument argument) {
  reinterpret_cast<void (*)(Argument)>(libmlx + offset)(argument);
}

// Makes a function of libmlx jump to ours. Most are private, so the linker cannot replace them.
template <typename Function>
void replace(size_t offset, Function* replacement) {
  unsigned char jump[] = {0x48, 0xB8, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xE0};  // mov rax, _; jmp rax
  memcpy(jump + 2, &replacement, sizeof(replacement));
  size_t in_page = offset % getpagesize();
  char* page = libmlx + offset - in_page;
  if (mprotect(page, in_page + sizeof(jump), PROT_READ | PROT_WRITE | PROT_EXEC)) {
    perror("the simulated GPU cannot change libmlx");
    abort();
  }
  memcpy(libmlx + offset, jump, sizeof(jump));
}

// The device and its streams

int one() {
  return 1;
}

const auto& describe_device() {
  static size_t memory = sysconf(_SC_PHYS_PAGES) * getpagesize();
  static std::unordered_map<std::string, std::variant<std::string, size_t>> info = {
      {"device_name", "Simulated GPU"},
      {"architecture", "simulated"},
      {"memory_size", memory},
      {"max_recommended_working_set_size", memory / 3 * 2},
      {"max_buffer_length", memory / 2},
      {"resource_limit", size_t{499000}}};
  return info;
}

// Each stream has a thread of its own, so the host and the CPU's streams keep their subnormals.
template <size_t new_cpu_stream>
void new_gpu_stream(Stream stream) {
  call_mlx<Stream>(new_cpu_stream, stream);
  cpu::get_command_encoder(stream).dispatch([] {
    constexpr unsigned FLUSH_TO_ZERO = 0x8000, DENORMALS_ARE_ZERO = 0x40;
    _mm_setcsr(_mm_getcsr() | FLUSH_TO_ZERO | DENORMALS_ARE_ZERO);
  });
}

void finalize(Stream) {}

void wait_for(Stream stream) {
  synchronize(Stream(stream.index, Device::cpu));
}

// Reading arrays whose stream has been waited for

// The address of the element at a row-major position.
const char* element(const array& source, size_t position) {
  int64_t offset = 0;
  for (int axis = source.ndim() - 1; axis >= 0; axis--) {
    offset += position % source.shape(axis) * source.strides()[axis];
    position /= source.shape(axis);
  }
  return source.data<char>() + offset * source.itemsize();
}

// A row-major copy, whose element `i` is the one at `position_of(i)`.
template <typename Position = std::identity>
array copy_of(const array& source, Position position_of = {}) {
  array copy(allocator::malloc(source.nbytes()), source.shape(), source.dtype());
  size_t width = source.itemsize();
  for (size_t i = 0; i < source.size(); i++) {
    memcpy(copy.data<char>() + i * width, element(source, position_of(i)), width);
  }
  return copy;
}

void fill(array& output, int byte) {
  output.set_data(allocator::malloc(output.nbytes()));
  memset(output.data<char>(), byte, output.nbytes());
}

// Primitives that differ from the CPU's

// A GPU adds atomically, in no fixed order. The inputs are the target, the indices and the updates.
void shuffle_updates(std::vector<array>& inputs) {
  static thread_local std::mt19937 generator{std::random_device{}()};
  std::vector<size_t> order(inputs[1].size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (size_t i = 1; i < inputs.size(); i++) {
    size_t row = inputs[i].size() / order.size();
    inputs[i] = copy_of(inputs[i], [&](size_t at) { return order[at / row] * row + at % row; });
  }
}

// Metal's atomic maximum and minimum of float32 compare first, and so never store a NaN.
void drop_nan_updates(array& updates, float neutral) {
  updates = copy_of(updates);
  float* values = updates.data<float>();
  std::replace_if(values, values + updates.size(), [](float x) { return std::isnan(x); }, neutral);
}

// Computes a primitive that has no CPU kernel from the ordinary ops that MLX keeps in it.
void run_fallback(array& result) {
  struct Exposed : fast::Custom {
    using Custom::fallback_;
  };
  auto& fallback = static_cast<fast::Custom&>(result.primitive()).*&Exposed::fallback_;
  std::vector<array> inputs;
  for (auto& input : result.inputs()) inputs.push_back(copy_of(input));
  auto computed = fallback(inputs);
  eval(computed);
  auto outputs = result.outputs();
  for (size_t i = 0; i < outputs.size(); i++) outputs[i].copy_shared_buffer(computed[i]);
}

// `launch` of tests/checks/launcher.cpp.
using Launch = const char* (*)(const void** buffers, uint groups, uint group_size, uint seed);

Launch emulated(const std::string& source) {
  std::string library = KERNEL_FOLDER "/" + std::to_string(std::hash<std::string>{}(source));
  if (!std::filesystem::exists(library)) {
    FILE* builder = popen((BUILD_KERNEL " '" + library + "'").c_str(), "w");
    fputs(source.c_str(), builder);
    if (pclose(builder)) throw std::runtime_error("the simulated GPU could not build a kernel");
  }
  return reinterpret_cast<Launch>(dlsym(dlopen(library.c_str(), RTLD_NOW), "launch"));
}

// Runs one of mlxnan's kernels in the emulator. Each has one output, which starts as zeros.
void emulate(array& output, const std::string& source, uint threads, uint group_size) {
  static std::mutex launcher_in_use;
  std::lock_guard lock(launcher_in_use);
  std::vector<array> inputs;
  std::vector<const void*> buffers;
  for (auto& input : output.inputs()) {
    inputs.push_back(input.flags().row_contiguous ? input : copy_of(input));
    buffers.push_back(inputs.back().data<char>());
  }
  fill(output, 0);
  buffers.push_back(output.data<char>());
  if (auto problem = emulated(source)(buffers.data(), threads / group_size, group_size, 0)) {
    throw std::runtime_error(problem);
  }
}

// Stands in for any other kernel. It gives zeros, or NaN if a float32 input is not finite.
void pass_nan_on(array& result) {
  bool finite = true;
  for (auto& input : result.inputs()) {
    for (size_t i = 0; input.dtype() == float32 && i < input.size(); i++) {
      finite &= std::isfinite(*reinterpret_cast<const float*>(element(input, i)));
    }
  }
  for (auto& output : result.outputs()) {
    fill(output, !finite && issubdtype(output.dtype(), floating) ? 0xFF : 0);
  }
}

void run_custom_kernel(array& result) {
  auto state = static_cast<fast::CustomKernel&>(result.primitive()).state();
  auto &name = std::get<0>(state), &source = std::get<1>(state);
  auto &grid = std::get<3>(state), &group = std::get<4>(state);
  if (name.starts_with("custom_kernel_mlxnan_")) {
    scans++;
    emulate(result, source, std::get<0>(grid), std::get<0>(group));
  } else {
    pass_nan_on(result);
  }
}

void evaluate(array& result) {
  std::string name = result.primitive().name();
  // MLX ends each evaluation with this primitive, on the stream of its first result.
  (name == "Synchronize" ? waits : primitives)++;
  auto& inputs = result.inputs();
  Stream stream = result.primitive().stream();
  if (name == "CustomKernel") {
    wait_for(stream);
    return run_custom_kernel(result);
  }
  // The CPU's kernel does only the affine quantization, which has three outputs.
  if (name == "Quantize" && result.outputs().size() != 3) {
    wait_for(stream);
    return run_fallback(result);
  }
  if (name == "Scatter Sum" && inputs.size() > 2 && inputs[1].size() > 1) {
    wait_for(stream);
    shuffle_updates(inputs);
  }
  if ((name == "Scatter Max" || name == "Scatter Min") && result.dtype() == float32) {
    wait_for(stream);
    drop_nan_updates(inputs.back(), name == "Scatter Max" ? -INFINITY : INFINITY);
  }
  call_mlx<array&>(CPU_EVAL, result);
}

}  // namespace

// Logs each refusal of float64, so that a test sees one that was caught. libmlx finds this
// constructor before the standard library's, because it is loaded as a dependency of this file.
std::invalid_argument::invalid_argument(const char* what) : logic_error(what) {
  const char* log = getenv("SIMULATED_GPU_REFUSALS");
  if (log && strstr(what, "float64 is not supported on the GPU")) {
    std::ofstream(log, std::ios::app) << what << '\n';
  }
}

extern "C" void count(long* found) {
  found[0] = primitives, found[1] = scans, found[2] = waits;
}

// Call this before MLX is imported, which is when it picks its default device.
extern "C" void install() {
  Dl_info found;
  dladdr(reinterpret_cast<void*>(&default_device), &found);
  libmlx = static_cast<char*>(found.dli_fbase);
  replace(GPU_IS_AVAILABLE, one);
  replace(GPU_DEVICE_COUNT, one);
  replace(GPU_DEVICE_INFO, describe_device);
  replace(GPU_NEW_STREAM, new_gpu_stream<CPU_NEW_STREAM>);
  replace(GPU_NEW_THREAD_UNSAFE_STREAM, new_gpu_stream<CPU_NEW_THREAD_UNSAFE_STREAM>);
  replace(GPU_EVAL, evaluate);
  replace(GPU_FINALIZE, finalize);
  replace(GPU_SYNCHRONIZE, wait_for);
  replace(METAL_IS_AVAILABLE, one);
  replace(METAL_DEVICE_INFO, describe_device);
}
