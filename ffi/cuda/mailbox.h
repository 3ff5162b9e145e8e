// Carries warnings from kernels to Python without making a stream wait. A kernel stores one word in
// mapped host memory, and Python polls.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/work.h"

namespace jtbe::cuda {

// The device's pointer to the mailbox. The first call in a process maps it.
FaultWord* OpenMailbox();

// Keeps a call's labels for good, since a CUDA graph may report long after its handler ran.
// Returns the number to add to a segment's label.
int32_t InternLabels(std::string_view labels);

std::string Describe(FaultWord word);

// Empties the mailbox. Needs no device.
std::vector<std::string> TakeWarnings();

}  // namespace jtbe::cuda
