// jtbe._cpu: hands Python the CPU handlers, the description of the kernels' ABI, and the functions
// that hash and pack ids on the host.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/abi.h"
#include "cpu/handlers.h"
#include "host/bindings.h"

namespace nb = nanobind;

namespace {

// The Python function that logs a warning. The GIL guards it. It is never destroyed, because a
// destructor would run after Python has ended.
nb::object& WarningCallback() {
  static nb::object* callback = new nb::object;
  return *callback;
}

// Runs on XLA's threads. JAX never waits for a computation while it holds the GIL.
void Warn(const std::string& message) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  const nb::object callback = WarningCallback();
  if (!callback.is_valid()) return;
  try {
    callback(message);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("jtbe's warning about bad input");
  }
}

void SetWarningCallback(nb::callable callback) {
  WarningCallback() = std::move(callback);
  jtbe::cpu::SetWarningSink(Warn);
}

void ClearWarningCallback() {
  jtbe::cpu::SetWarningSink(nullptr);
  WarningCallback().reset();
}

nb::capsule Capsule(XLA_FFI_Handler* handler) {
  return nb::capsule(reinterpret_cast<void*>(handler));
}

}  // namespace

NB_MODULE(_cpu, m) {
  using namespace jtbe::cpu;
  m.def("handlers", [] {
    nb::dict handlers;
    for (const auto& [name, handler] : Handlers()) {
      handlers[nb::str(name.data(), name.size())] = Capsule(handler);
    }
    return handlers;
  });
  m.def("describe_abi", jtbe::python_abi::Describe);
  jtbe::host::Bind(m);
  m.def("instruction_sets", InstructionSets);
  m.def("select_instruction_set", SelectInstructionSet);
  m.def("set_warning_callback", SetWarningCallback);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(ClearWarningCallback));
}
