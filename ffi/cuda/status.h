#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace jtbe::cuda {

// Throws if a CUDA call has failed. `what` names the call in the message.
inline void Check(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("jtbe: CUDA failed in ") + what + ": " +
                             cudaGetErrorString(status));
  }
}

}  // namespace jtbe::cuda
