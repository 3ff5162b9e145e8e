// The CPU's XLA FFI handlers. common/call.h and common/array_calls.h give their operands.
#pragma once

#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jtbe::cpu {

XLA_FFI_DECLARE_HANDLER_SYMBOL(JtbeCpuLookup);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JtbeCpuWeightGrad);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JtbeCpuUpdate);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JtbeCpuNorm);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JtbeCpuFill);
XLA_FFI_DECLARE_HANDLER_SYMBOL(JtbeCpuMove);

// Returns the instruction sets that this processor runs, best first. The first is used unless
// another is selected.
std::vector<std::string> InstructionSets();
void SelectInstructionSet(const std::string& name);

// Sets the function that receives each warning about bad input, on the thread that found it.
void SetWarningSink(void (*sink)(const std::string& message));

}  // namespace jtbe::cpu
