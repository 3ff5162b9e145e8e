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
  // Python gives the fields of Counts in order.
  using Fields = std::array<int64_t, sizeof(Counts) / sizeof(int64_t)>;
  m.def("workspace_bytes",
        [](Fields counts) { return WorkspaceBytes(std::bit_cast<Counts>(counts)); });
  m.def("partial_bytes", [](Fields counts, int64_t entries, int32_t dim) {
    return PartialBytes(std::bit_cast<Counts>(counts), entries, dim);
  });
  m.def("long_bag_bytes", [](Fields counts, int64_t ids, int64_t longest, int32_t dim) {
    return LongBagBytes(std::bit_cast<Counts>(counts), ids, longest, dim);
  });
  m.def("tuning", [] {
    nb::dict values;
    for (const TuningField& field : TuningFields())
      values[field.name] = CurrentTuning().*field.value;
    return values;
  });
  m.def("tune", Tune);
  m.def("take_warnings", TakeWarnings);
}
