// Stands in for ffi/cuda/platform.cuh.
#pragma once

#include <tuple>
#include <type_traits>

#include "common/formats.h"
#include "cuda/status.h"

#define JTBE_SHARED(type, name, count) \
  static const char name##_site = 0;   \
  auto* name = static_cast<type*>(emulator::Shared(&name##_site, #name, sizeof(type) * (count)))

namespace jtbe::cuda {

template <class... Params, class... Args>
void LaunchKernel(const char* name, void (*kernel)(Params...), dim3 grid, int threads, cudaStream_t,
                  const Args&... args) {
  struct {
    void (*kernel)(Params...);
    std::tuple<Params...> values;
  } params{kernel, {args...}};
  static_assert(sizeof params.values <= 32764, "CUDA's limit on a kernel's parameters");
  static_assert((std::is_trivially_copyable_v<Params> && ...));
  emulator::RequireLoaded(name, reinterpret_cast<const void*>(kernel));
  emulator::RunKernel(name, grid, threads, &params, sizeof params,
                      [params = &params]() __attribute__((no_sanitize("thread"))) {
                        std::apply(params->kernel, params->values);
                      });
  Check(cudaGetLastError(), name);
}

template <class T>
T* Global(T* pointer) {
  return pointer;
}

inline float HalfToFloat(uint32_t code) { return Float16::ToFloat<float>(code); }

inline uint32_t FloatToHalf(float x) { return Float16::FromFloat(x); }

// A wrong address would be harmless on a GPU, but slow.
inline void Prefetch(const void* pointer) { emulator::Touch(pointer, 0, emulator::Access::kRead); }

void PostToHost(unsigned long long* slot, unsigned long long word);

}  // namespace jtbe::cuda
