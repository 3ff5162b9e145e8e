// Carries warnings from kernels to Python without making a stream wait. A kernel stores one word in
// mapped host memory, and Python polls.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/work.h"

namespace jtbe::cuda {

// Returns the device's pointer to the mailbox. The first call in a process maps it.
ErrorWord* OpenMailbox();

// Keeps a call's labels for good, since a CUDA graph may report long after its handler ran.
// Returns the number to add to a segment's label.
int32_t InternLabels(std::string_view labels);

// Returns a report's message for the user.
std::string Describe(ErrorWord word);

// Empties the mailbox, and returns the messages that are due to be logged. It needs no device.
std::vector<std::string> TakeWarnings();

}  // namespace jtbe::cuda
