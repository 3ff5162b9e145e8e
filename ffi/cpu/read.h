// The calls that only read tables.
#pragma once

#include "cpu/kernels.h"
#include "cpu/plan.h"

namespace jtbe::cpu {

void Lookup(const Call& call, const Plan& plan, const ReadKernels& kernels, const Threads& threads);
void WeightGrad(const Call& call, const Plan& plan, const ReadKernels& kernels,
                const Threads& threads);

}  // namespace jtbe::cpu
