// The functions that hash and pack ids on the host, for jtbe/_src/inputs/. They release the GIL,
// and use no threads, so they work in a process that was forked.
#pragma once

#include <nanobind/nanobind.h>

namespace jtbe::host {

void Bind(nanobind::module_& module);

}  // namespace jtbe::host
