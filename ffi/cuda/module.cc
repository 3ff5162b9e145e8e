// jtbe._cuda: hands the handlers to Python. Importing it calls nothing in CUDA, so needs no driver.
#include <cuda_runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/handlers.h"
#include "cuda/mailbox.h"

namespace nb = nanobind;

NB_MODULE(_cuda, m) {
  using namespace jtbe::cuda;
  m.attr("cuda_version") = CUDART_VERSION;
  m.def("handlers", [] {
    nb::dict handlers;
    for (const auto& [name, handler] : Handlers()) {
      handlers[name] = nb::capsule(reinterpret_cast<void*>(handler));
    }
    return handlers;
  });
  m.def("workspace_bytes", [](int64_t segments, int64_t tables, int64_t stacks, int64_t parts,
                              int64_t offsets, int64_t entries) {
    return WorkspaceBytes({segments, tables, stacks, parts, offsets, entries});
  });
  m.def("partial_bytes", PartialBytes);
  m.def("take_warnings", TakeWarnings);
}
