// Runs a kernel with a fiber for each CUDA thread. Blocks and threads go in a seeded random order,
// and a thread runs until it must wait, so nothing can rely on lockstep.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "emulator.h"

#ifdef __x86_64__
// swapcontext makes a system call, and would take most of the time.
extern "C" void EmulatorSwitch(void** save, void* resume);
asm(R"(
.text
.hidden EmulatorSwitch
.globl EmulatorSwitch
EmulatorSwitch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");
#endif

namespace emulator {

Running running;
std::string error;
std::string log;

namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

#ifdef __x86_64__
struct Context {
  void* stack_pointer;

  void Start(char* stack, size_t bytes, void (*entry)()) {
    // Six registers, the entry, and the return address that a call would have pushed.
    void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
    frame[6] = reinterpret_cast<void*>(entry);
    frame[7] = nullptr;
    stack_pointer = frame;
  }
  void SwitchTo(Context& other) { EmulatorSwitch(&stack_pointer, other.stack_pointer); }
};
#else
struct Context {
  ucontext_t context;

  void Start(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context);
    context.uc_stack = {stack, 0, bytes};
    makecontext(&context, entry, 0);
  }
  void SwitchTo(Context& other) { swapcontext(&context, &other.context); }
};
#endif

enum class State { kReady, kAtBarrier, kAtShuffle, kDone };

struct Thread {
  Context context;
  State state;
  unsigned mask;
  uint64_t bits;
  int source;
  uint64_t received;
};

Thread threads[kMaxThreads];
Context scheduler;
std::vector<int> ready;
std::mt19937_64 generator;
const std::function<void()>* kernel;
Dim3 grid_size, block_index;
int block_size;
bool voted, last_vote;  // At the coming barrier, and at the last one.

char* Stack(int thread) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return stacks + thread * kStackBytes;
}

void Suspend(State state) {
  Thread& self = threads[running.thread];
  self.state = state;
  self.context.SwitchTo(scheduler);
}

void Entry() {
  (*kernel)();
  Suspend(State::kDone);
}

int Count(State state) {
  return std::count_if(threads, threads + block_size, [&](auto& t) { return t.state == state; });
}

void Wake(int thread) {
  threads[thread].state = State::kReady;
  ready.push_back(thread);
}

void RunBlock() {
  ++running.block;
  running.epoch = 0;
  voted = false;
  StartBlock();
  ready.clear();
  for (int i = 0; i < block_size; ++i) {
    // Staggered, so that the tops of the stacks do not share a few cache sets.
    threads[i].context.Start(Stack(i), kStackBytes - i % 64 * 320, Entry);
    Wake(i);
  }
  while (error.empty()) {
    while (!ready.empty() && error.empty()) {
      std::swap(ready[generator() % ready.size()], ready.back());
      running.thread = ready.back();
      ready.pop_back();
      running.stack = reinterpret_cast<uintptr_t>(Stack(running.thread));
      running.in_kernel = true;
      scheduler.SwitchTo(threads[running.thread].context);
      running.in_kernel = false;
    }
    if (!error.empty() || Count(State::kDone) == block_size) return;
    const std::string where = std::string(" in ") + running.kernel;
    if (Count(State::kAtShuffle) > 0)
      return Fail("a shuffle's mask names a lane that never comes" + where);
    if (Count(State::kDone) > 0) return Fail("a thread returned before a barrier" + where);
    ++running.epoch;
    last_vote = std::exchange(voted, false);
    for (int i = 0; i < block_size; ++i) Wake(i);
  }
}

}  // namespace

Dim3 ThreadIndex() { return {running.thread, 0, 0}; }
Dim3 BlockIndex() { return block_index; }
Dim3 GridSize() { return grid_size; }
bool Barrier(bool vote) {
  voted |= vote;
  Suspend(State::kAtBarrier);
  return last_vote;
}
void Seed(uint64_t seed) { generator.seed(seed); }

uint64_t Shuffle(unsigned mask, uint64_t bits, int source) {
  const int first = running.thread / kWarp * kWarp;
  if (!(mask >> running.thread % kWarp & 1)) Fail("a shuffle's mask leaves out its own lane");
  if (!(mask >> source & 1)) Fail("a shuffle reads a lane outside its mask");
  Thread& self = threads[running.thread];
  self.mask = mask, self.bits = bits, self.source = source;
  self.state = State::kAtShuffle;
  for (int lane = 0; lane < kWarp; ++lane) {
    const Thread& other = threads[first + lane];
    if (mask >> lane & 1 &&
        (first + lane >= block_size || other.state != State::kAtShuffle || other.mask != mask)) {
      Suspend(State::kAtShuffle);
      return self.received;
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    if (!(mask >> lane & 1)) continue;
    threads[first + lane].received = threads[first + threads[first + lane].source].bits;
    if (first + lane != running.thread) Wake(first + lane);
  }
  self.state = State::kReady;
  return self.received;
}

void Fail(const std::string& message) {
  const bool in_kernel = std::exchange(running.in_kernel, false);
  if (error.empty()) {
    error = "emulator: " + message;
    if (in_kernel) {
      error += std::string(" in ") + running.kernel + ", block " + std::to_string(block_index.x) +
               ", thread " + std::to_string(running.thread);
    }
  }
  if (in_kernel) Suspend(State::kDone);
}

void RunKernel(const char* name, Dim3 grid, int block_threads, const void* params,
               size_t param_bytes, const std::function<void()>& body) {
  log += std::string(name) + " " + std::to_string(grid.x) + "x" + std::to_string(grid.y) + "\n";
  if (block_threads < 1 || block_threads > kMaxThreads) return Fail("a block over the limit");
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return Fail("an empty grid");
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z != 1) return Fail("a grid over the limit");
  kernel = &body, running.kernel = name, grid_size = grid, block_size = block_threads;
  running.first_block = running.block + 1;
  StartLaunch();
  running.stack_bytes = kStackBytes;
  running.params = reinterpret_cast<uintptr_t>(params);
  running.param_bytes = param_bytes;
  std::vector<size_t> order(size_t{grid.x} * grid.y);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  for (size_t i = 0; i < order.size() && error.empty(); ++i) {
    block_index = Dim3(order[i] % grid.x, order[i] / grid.x, 0);
    RunBlock();
    EndBlock();
  }
}

}  // namespace emulator
