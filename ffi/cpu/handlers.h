// The CPU's XLA FFI handlers. call.h, array_calls.h and exchange_calls.h in common/ give their
// operands.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jtbe::cpu {

// Returns the handlers by the names of their operations.
const std::map<std::string_view, XLA_FFI_Handler*>& Handlers();

// Returns the instruction sets that this processor runs, best first. The first is used unless
// another is selected.
std::vector<std::string> InstructionSets();
void SelectInstructionSet(const std::string& name);

// Sets the function that receives each warning about bad input, on the thread that found it.
void SetWarningSink(void (*sink)(const std::string& message));

}  // namespace jtbe::cpu
