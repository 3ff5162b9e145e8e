// Stands in for NVIDIA's header, with only what the sources use. Anything else, such as an
// allocation on the device or a float atomic, fails to compile.
#pragma once

#include <bit>
#include <concepts>
#include <cstring>

#include "emulator.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define threadIdx ::emulator::ThreadIndex()
#define blockIdx ::emulator::BlockIndex()
#define gridDim ::emulator::GridSize()

using dim3 = emulator::Dim3;
using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2 };

struct cudaFuncAttributes {};

cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags);

// The host compiler may split a copy into words, so the copy checks its own alignment.
struct alignas(8) uint2 {
  unsigned x, y;

  uint2(unsigned x, unsigned y) : x(x), y(y) {}
  uint2(const uint2& other) : uint2(0, 0) { *this = other; }
  void operator=(const uint2& other) {
    emulator::RequireAligned(this, 8);
    emulator::RequireAligned(&other, 8);
    x = other.x, y = other.y;
  }
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;

  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& other) : uint4(0, 0, 0, 0) { *this = other; }
  void operator=(const uint4& other) {
    emulator::RequireAligned(this, 16);
    emulator::RequireAligned(&other, 16);
    x = other.x, y = other.y, z = other.z, w = other.w;
  }
};

inline void __syncthreads() { emulator::Barrier(false); }
inline int __syncthreads_or(int vote) { return emulator::Barrier(vote != 0); }
inline void __threadfence() { emulator::Fence(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width) {
  const int lane = threadIdx.x % 32;
  source = lane - lane % width + source % width;
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return std::bit_cast<T>(
      static_cast<Bits>(emulator::Shuffle(mask, std::bit_cast<Bits>(value), source)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ flip, 32);
}
// A lane with none so far before it gets its own value.
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, 32);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  unsigned votes = vote != 0 ? 1u << threadIdx.x % 32 : 0;
  for (int flip = 1; flip < 32; flip *= 2) votes |= __shfl_xor_sync(mask, votes, flip);
  return votes;
}

template <class T>
T __ldg(const T* pointer) {
  return *pointer;
}

// Threads switch only where they wait, so these are indivisible as they stand.
#define EMULATOR_ATOMIC(name, new_value, ...)                                        \
  template <std::integral T>                                                         \
  __attribute__((no_sanitize("thread"), noinline)) T name(T* address, __VA_ARGS__) { \
    emulator::Touch(address, sizeof(T), emulator::Access::kAtomic);                  \
    const T old = *address;                                                          \
    *address = new_value;                                                            \
    return old;                                                                      \
  }
EMULATOR_ATOMIC(atomicAdd, old + value, T value)
EMULATOR_ATOMIC(atomicMin, value < old ? value : old, T value)
EMULATOR_ATOMIC(atomicExch, value, T value)
EMULATOR_ATOMIC(atomicCAS, old == expected ? value : old, T expected, T value)
