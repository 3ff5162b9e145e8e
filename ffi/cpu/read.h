// The calls that only read tables.
#pragma once

#include "cpu/kernels.h"
#include "cpu/work_list.h"

namespace jtbe::cpu {

// Writes every bag's pooled rows to its output.
void Lookup(const Call& call, const WorkList& work, const ReadKernels& kernels,
            const Threads& threads);
// Writes the gradient of each per-id weight.
void WeightGrad(const Call& call, const WorkList& work, const ReadKernels& kernels,
                const Threads& threads);

}  // namespace jtbe::cpu
