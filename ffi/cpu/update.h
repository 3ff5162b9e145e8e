#pragma once

#include "cpu/kernels.h"
#include "cpu/plan.h"

namespace jtbe::cpu {

// Sums each row's gradient and takes one optimizer step on it, in place, or measures it.
void Update(const Call& call, const Plan& plan, const Kernels& kernels, const Threads& threads);

}  // namespace jtbe::cpu
