// Runs a kernel on the CPU: one fiber for each thread, with groups and threads in shuffled order.
// A thread runs until its next barrier, so one that reads too early sees what is not yet written.

#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "shim.h"

// Converts to whichever pointer the kernel's signature asks for.
struct Buffer {
  void* address;
  template <typename T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

static Buffer* buffers;
static uint3 thread_position_in_grid, threads_per_grid;
static uint thread_index_in_threadgroup;

// MLX's text, followed by call_kernel(), which passes it the variables above.
#include "kernel.h"

extern char __start_group_memory[] __attribute__((weak));
extern char __stop_group_memory[] __attribute__((weak));

const uint MAX_GROUP_SIZE = 1024;
const long MAX_GROUP_MEMORY = 32 * 1024;
const int FINISHED = -1;

static ucontext_t scheduler, fibers[MAX_GROUP_SIZE];
static char stacks[MAX_GROUP_SIZE][32 * 1024];
static uint running;
static int stopped_at;  // the line of the barrier that the running thread reached, or FINISHED

void threadgroup_barrier(mem_flags, int line) {
  stopped_at = line;
  swapcontext(&fibers[running], &scheduler);
}

static void run_thread() {
  call_kernel();
  stopped_at = FINISHED;
}

static void shuffle(uint* order, uint count, uint* seed) {
  for (uint i = 0; i < count; i++) {
    uint other = rand_r(seed) % (i + 1);
    order[i] = i;
    order[i] = order[other];
    order[other] = i;
  }
}

static void create_fiber(uint lane) {
  getcontext(&fibers[lane]);
  fibers[lane].uc_stack.ss_sp = stacks[lane];
  fibers[lane].uc_stack.ss_size = sizeof(stacks[lane]);
  fibers[lane].uc_link = &scheduler;
  makecontext(&fibers[lane], run_thread, 0);
}

// False if the group's threads do not all reach the same barriers.
static bool run_group(uint first_thread, uint size, uint* seed) {
  uint order[MAX_GROUP_SIZE];
  memset(__start_group_memory, 0xA5, __stop_group_memory - __start_group_memory);
  for (uint lane = 0; lane < size; lane++) create_fiber(lane);
  do {
    shuffle(order, size, seed);
    for (uint turn = 0; turn < size; turn++) {
      int previous = stopped_at;
      running = thread_index_in_threadgroup = order[turn];
      thread_position_in_grid = {first_thread + running, 0, 0};
      swapcontext(&scheduler, &fibers[running]);
      if (turn > 0 && stopped_at != previous) return false;
    }
  } while (stopped_at != FINISHED);
  return true;
}

// Returns what went wrong, or null.
extern "C" __attribute__((visibility("default"))) const char* launch(
    Buffer* arguments, uint groups, uint group_size, uint seed) {
  if (group_size > MAX_GROUP_SIZE) return "too many threads in a group";
  if (__stop_group_memory - __start_group_memory > MAX_GROUP_MEMORY) {
    return "too much threadgroup memory";
  }
  buffers = arguments;
  threads_per_grid = {groups * group_size, 1, 1};
  uint order[groups];
  shuffle(order, groups, &seed);
  for (uint group : order) {
    if (!run_group(group * group_size, group_size, &seed)) return "divergent barrier";
  }
  return nullptr;
}
