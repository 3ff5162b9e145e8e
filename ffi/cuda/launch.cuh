// Launches kernels, and registers each so that it is loaded before a program runs.
#pragma once

#include "cuda/initialize.h"
#include "cuda/platform.cuh"

namespace jtbe::cuda {

// Its initializer runs when the library loads, for every kernel that some code launches.
template <auto kKernel>
const bool kIsRegistered = RegisterKernel(reinterpret_cast<const void*>(kKernel));

// Starts a kernel. Nothing else may, so that Initialize cannot miss one.
template <auto kKernel, class... Args>
void Launch(const char* name, dim3 grid, int threads, cudaStream_t stream, const Args&... args) {
  static_cast<void>(&kIsRegistered<kKernel>);  // Its address obliges the compiler to define it.
  LaunchKernel(name, kKernel, grid, threads, stream, args...);
}

}  // namespace jtbe::cuda
