// jtbe._cpu: hands the handlers to Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/handlers.h"

namespace nb = nanobind;

namespace {

// Runs on XLA's threads. JAX never waits for a computation while it holds the GIL.
void Warn(const std::string& message) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  try {
    nb::module_::import_("jtbe._src.inputs.bounds_check").attr("warn")(message);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("jtbe's warning about bad input");
  }
}

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace

NB_MODULE(_cpu, m) {
  using namespace jtbe::cpu;
  m.def("handlers", [] {
    nb::dict handlers;
    handlers["lookup"] = Capsule(JtbeCpuLookup);
    handlers["weight_grad"] = Capsule(JtbeCpuWeightGrad);
    handlers["update"] = Capsule(JtbeCpuUpdate);
    handlers["norm"] = Capsule(JtbeCpuNorm);
    handlers["fill"] = Capsule(JtbeCpuFill);
    handlers["move"] = Capsule(JtbeCpuMove);
    return handlers;
  });
  m.def("instruction_sets", InstructionSets);
  m.def("select_instruction_set", SelectInstructionSet);

  SetWarningSink(Warn);
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([] { SetWarningSink(nullptr); }));
}
