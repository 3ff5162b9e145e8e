// The CUDA backend's XLA FFI handlers, and the sizes of their workspace.
#pragma once

#include <cstdint>
#include <span>

#include "common/descriptors.h"
#include "xla/ffi/api/c_api.h"

namespace jtbe::cuda {

struct NamedHandler {
  const char* name;
  XLA_FFI_Handler* handler;
};

// Returns the handlers. Those named "checked" serve bounds="error". They wait for the GPU, so no
// CUDA graph holds them.
std::span<const NamedHandler> Handlers();

// Returns the initialize stage, which every handler shares.
XLA_FFI_Handler* Initializer();

// Returns the workspace that a call needs, less its partial sums. Python adds room for those, with
// the next two functions.
int64_t WorkspaceBytes(const CallSizes& sizes);
// Returns the most that an update needs for a table of `dim` with so many of the call's entries.
int64_t PartialBytes(const CallSizes& sizes, int64_t entries, int32_t dim);
// Returns the most that a lookup or a weights' gradient needs for a pooled id batch with so many
// ids, whose bags have at most `longest` ids and `dim` columns.
int64_t LongBagBytes(const CallSizes& sizes, int64_t ids, int64_t longest, int32_t dim);

// Returns what a call on dynamic tables needs in place of partial sums. `claimed_ids` is the number
// of a claim's ids, and negative for the other calls.
int64_t IndexBytes(const CallSizes& sizes, int64_t claimed_ids);

// Returns the workspace for deduplicating or admitting so many keys.
int64_t SortingBytes(int64_t count);

}  // namespace jtbe::cuda
