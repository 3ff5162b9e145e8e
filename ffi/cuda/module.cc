// jtbe._cuda: hands the handlers to Python. Importing it calls nothing in CUDA, so needs no driver.
#include <cuda_runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "cuda/handlers.h"
#include "cuda/mailbox.h"
#include "cuda/tuning.h"

namespace nb = nanobind;

NB_MODULE(_cuda, m) {
  using namespace jtbe::cuda;
  using jtbe::CallSizes;
  m.attr("cuda_version") = CUDART_VERSION;
  m.def("handlers", [] {
    nb::dict handlers;
    for (const auto& [name, handler] : Handlers()) {
      nb::dict stages;
      stages["initialize"] = nb::capsule(reinterpret_cast<void*>(Initializer()));
      stages["execute"] = nb::capsule(reinterpret_cast<void*>(handler));
      handlers[name] = stages;
    }
    return handlers;
  });
  // Python packs a CallSizes by name, and passes its words.
  using Fields = std::array<int64_t, sizeof(CallSizes) / sizeof(int64_t)>;
  m.def("workspace_bytes",
        [](Fields sizes) { return WorkspaceBytes(std::bit_cast<CallSizes>(sizes)); });
  m.def("partial_bytes", [](Fields sizes, int64_t entries, int32_t dim) {
    return PartialBytes(std::bit_cast<CallSizes>(sizes), entries, dim);
  });
  m.def("long_bag_bytes", [](Fields sizes, int64_t ids, int64_t longest, int32_t dim) {
    return LongBagBytes(std::bit_cast<CallSizes>(sizes), ids, longest, dim);
  });
  m.def("index_bytes", [](Fields sizes, int64_t claimed_ids) {
    return IndexBytes(std::bit_cast<CallSizes>(sizes), claimed_ids);
  });
  m.def("sorting_bytes", SortingBytes);
  m.def("tuning", [] {
    nb::dict values;
    for (const TuningField& field : TuningFields()) {
      values[field.name] = CurrentTuning().*field.value;
    }
    return values;
  });
  m.def("tune", Tune);
  m.def("take_warnings", TakeWarnings);
}
