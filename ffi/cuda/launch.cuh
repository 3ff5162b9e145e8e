#pragma once

#include "cuda/initialize.h"
#include "cuda/platform.cuh"

namespace jtbe::cuda {

// Set when the library loads, for every kernel that some code launches.
template <auto kKernel>
const bool kIsRegistered = RegisterKernel(reinterpret_cast<const void*>(kKernel));

// The only way to start a kernel, so that Initialize cannot miss one.
template <auto kKernel, class... Args>
void Launch(const char* name, dim3 grid, int threads, cudaStream_t stream, const Args&... args) {
  static_cast<void>(&kIsRegistered<kKernel>);  // Its address obliges the compiler to define it.
  LaunchKernel(name, kKernel, grid, threads, stream, args...);
}

}  // namespace jtbe::cuda
