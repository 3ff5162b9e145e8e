#include "cuda/initialize.h"

#include <mutex>
#include <set>
#include <vector>

#include "cuda/mailbox.h"
#include "cuda/sort.h"
#include "cuda/status.h"

namespace jtbe::cuda {
namespace {

// Returns the registered kernels. It is a function because kernels register while the library's
// globals are still being constructed.
std::vector<const void*>& Kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

// A call with many inputs passes more than 4 KB of parameters, which came with CUDA 12.1.
void RequireRecentDriver() {
  int version = 0;
  Check(cudaDriverGetVersion(&version), "reading the driver's version");
  if (version >= 12010) return;
  throw std::runtime_error("jtbe: this NVIDIA driver is for CUDA " +
                           std::to_string(version / 1000) + "." +
                           std::to_string(version % 1000 / 10) +
                           ", and the kernels need 12.1. Install driver 530 or later.");
}

}  // namespace

bool RegisterKernel(const void* kernel) {
  Kernels().push_back(kernel);
  return true;
}

void Initialize(cudaStream_t stream) {
  static std::mutex mutex;
  static std::set<int> initialized;
  int device = 0;
  Check(cudaGetDevice(&device), "finding the device");
  const std::lock_guard lock(mutex);
  if (initialized.contains(device)) return;
  RequireRecentDriver();
  OpenMailbox();
  for (const void* kernel : Kernels()) {
    // Asking for its attributes loads a kernel without running it.
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  }
  LoadSort(stream);
  initialized.insert(device);
}

}  // namespace jtbe::cuda
