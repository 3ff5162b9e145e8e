// The CPU's work for the calls of common/index_call.h.
#pragma once

#include "common/index_call.h"
#include "cpu/kernels.h"
#include "cpu/work_list.h"

namespace jtbe::cpu {

void FindRows(const IndexCall& call, const WorkList& work, const IndexKernels& kernels,
              const Threads& threads);
void ClaimRows(const IndexCall& call, const WorkList& work, const IndexKernels& kernels,
               const Threads& threads);
void ReadAbsent(const IndexCall& call, const WorkList& work, const IndexKernels& kernels,
                const Threads& threads);

}  // namespace jtbe::cpu
