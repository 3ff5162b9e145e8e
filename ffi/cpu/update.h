// The calls that sum each row's gradient.
#pragma once

#include "cpu/kernels.h"
#include "cpu/work_list.h"

namespace jtbe::cpu {

// Sums each row's gradient. An update then takes one optimizer step on the row, in place, and a
// norm adds up the gradient's squares.
void Update(const Call& call, const WorkList& work, const Kernels& kernels, const Threads& threads);

}  // namespace jtbe::cpu
