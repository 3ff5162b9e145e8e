// The CPU's work for exchanges between devices, and for caches. Each has a source file of its own.
#pragma once

#include <span>

#include "common/exchange_calls.h"
#include "common/move.h"
#include "cpu/kernels.h"
#include "cpu/work_list.h"

namespace jtbe::cpu {

void RouteIds(const Call& call, const WorkList& work, const Threads& threads);
void Deduplicate(ffi::ThreadPool pool, const DeduplicateCall& call);
void CopyBlocks(ffi::ThreadPool pool, const CopyBlocksCall& call, const ReadKernels& kernels);
void MoveRows(ffi::ThreadPool pool, std::span<const Move> moves);
void Admit(ffi::ThreadPool pool, const AdmitCall& call);

}  // namespace jtbe::cpu
