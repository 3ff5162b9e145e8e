// All that the kernels need of CUDA beyond plain functions. The tests' emulator replaces this file
// and sort.cu, and runs the rest as it is.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "cuda/status.h"

#define JTBE_SHARED(type, name, count) __shared__ type name[count]

namespace jtbe::cuda {

template <class... Params, class... Args>
void LaunchKernel(const char* name, void (*kernel)(Params...), dim3 grid, int threads,
                  cudaStream_t stream, const Args&... args) {
  kernel<<<grid, threads, 0, stream>>>(args...);
  Check(cudaGetLastError(), name);
}

// Tells the compiler that a pointer is to global memory, which it cannot know of one that was
// loaded.
template <class T>
__device__ __forceinline__ T* Global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

__device__ __forceinline__ float HalfToFloat(uint32_t code) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(code)));
}

// Rounds to the nearest float16, and beyond the largest to infinity.
__device__ __forceinline__ uint32_t FloatToHalf(float x) {
  return __half_as_ushort(__float2half_rn(x));
}

// Starts a load into L2, which costs no register.
__device__ __forceinline__ void Prefetch(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// Writes a word to mapped host memory, in one indivisible store.
__device__ __forceinline__ void PostToHost(unsigned long long* slot, unsigned long long word) {
  *static_cast<volatile unsigned long long*>(slot) = word;
}

}  // namespace jtbe::cuda
