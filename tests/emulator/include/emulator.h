// The emulator's own interface. README.md says what it checks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <unordered_set>

namespace emulator {

struct Dim3 {
  unsigned x, y, z;
  Dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// simt.cc: threads. These three are for kernels.
Dim3 ThreadIndex();
Dim3 BlockIndex();
Dim3 GridSize();
// Returns whether any thread of the block voted.
bool Barrier(bool vote);
// Returns the `bits` of lane `source`, once every lane of `mask` has come.
uint64_t Shuffle(unsigned mask, uint64_t bits, int source);
// `params` is the host memory that holds the kernel's arguments.
void RunKernel(const char* name, Dim3 grid, int threads, const void* params, size_t param_bytes,
               const std::function<void()>& body);
void Seed(uint64_t seed);

// Who is running. Blocks are numbered through all launches, and `epoch` counts a block's barriers.
struct Running {
  bool in_kernel;
  uint32_t first_block;  // Of this launch.
  uint32_t block;
  uint32_t epoch;
  uint16_t thread;
  const char* kernel;
  uintptr_t stack, stack_bytes, params, param_bytes;
};
extern Running running;

// Records the call's first error. In a kernel, it ends the launch and does not return.
void Fail(const std::string& message);
extern std::string error;
// Launches and waits, in order.
extern std::string log;

// memory.cc: checked memory.
enum class Access { kRead, kWrite, kAtomic };
// Makes a buffer of this call, apart from all others. Without `contents` it is unwritten. Accesses
// are told apart by words of `unit` bytes.
void* Allocate(const std::string& name, size_t bytes, const void* contents, bool writable,
               size_t unit = 4);
void FreeAll();
// One array for each place in the source, unwritten at the start of each block.
void* Shared(const void* site, const char* name, size_t bytes);
void StartLaunch();
void StartBlock();
void EndBlock();
// A thread's accesses before a fence come before those of any thread that fences later, if that
// thread has made an atomic access in between.
void Fence();
void Touch(const void* address, size_t bytes, Access access, const void* site = nullptr);
void RequireAligned(const void* address, size_t bytes);
// For what the runtime does to a buffer. Each fails if the range is not within one.
void RequireWritten(const void* address, size_t bytes);
void SetWritten(void* address, size_t bytes, bool written);
// Bytes of global memory that kernels have moved, if a block's cache keeps all that it touches.
extern int64_t traffic;
// The most loads of global memory, other than prefetches, that any one thread of a kernel has made.
// They bound how long the kernel takes, however large the GPU.
extern std::map<std::string, int64_t> most_loads;
// The places in the sources from which kernels have reached global memory.
extern std::unordered_set<const void*> sites;
// Whether this host thread's accesses are checked.
void Watch(bool on);

// runtime.cc. Fails for a kernel that the initialize stage has not loaded.
void RequireLoaded(const char* name, const void* kernel);

// Whether the tests have switched on this planted bug.
bool Planted(int bug);

}  // namespace emulator
