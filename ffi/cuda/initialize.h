// What must happen on a device before a program's first kernel.
//
// CUDA loads a kernel at its first launch, and both that and mapping host memory may wait for all
// of a process's GPUs. If one of them is already in a collective, it waits in turn for this one,
// for ever. So both happen in XLA's initialize stage, which every device ends before any executes.
#pragma once

#include <cuda_runtime.h>

namespace jtbe::cuda {

// Adds a kernel to those that Initialize loads. It calls nothing in CUDA. Returns true.
bool RegisterKernel(const void* kernel);

// Loads all the kernels and maps the mailbox, once for the current device.
void Initialize(cudaStream_t stream);

}  // namespace jtbe::cuda
