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

// The initialize stage of every handler.
XLA_FFI_Handler* Initializer();

// The shapes that decide a call's workspace. `tables` and `entries` are zero but for an update or a
// norm, where `entries` counts the ids of the parts that have a cotangent. `widest_dim` is over all
// the call's stacks.
struct Counts {
  int64_t segments, tables, stacks, parts, offsets, entries, widest_dim;
};

// The next two are added to this.
int64_t WorkspaceBytes(const Counts& counts);
// The most that an update needs for a table of `dim` with so many of its entries.
int64_t PartialBytes(const Counts& counts, int64_t entries, int32_t dim);
// The most that a lookup or a weights' gradient needs for a pooled part with so many ids, whose
// bags have at most `longest` ids and `dim` columns.
int64_t LongBagBytes(const Counts& counts, int64_t ids, int64_t longest, int32_t dim);

}  // namespace jtbe::cuda
