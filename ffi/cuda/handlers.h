#pragma once

#include <cstdint>
#include <span>

#include "xla/ffi/api/c_api.h"

namespace jtbe::cuda {

struct NamedHandler {
  const char* name;
  XLA_FFI_Handler* handler;
};

// Those named "checked" serve bounds="error". They wait for the GPU, so no CUDA graph holds them.
std::span<const NamedHandler> Handlers();

// The shapes that decide a call's workspace. `tables` and `entries` are zero but for an update or a
// norm, where `entries` counts the ids of the parts that have a cotangent.
struct Counts {
  int64_t segments, tables, stacks, parts, offsets, entries;
};

// An update needs PartialBytes more for each table that it trains, at most.
int64_t WorkspaceBytes(const Counts& counts);
int64_t PartialBytes(int64_t entries, int32_t dim);

}  // namespace jtbe::cuda
