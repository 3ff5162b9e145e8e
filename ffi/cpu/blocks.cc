// Divides the blocks of common/blocks.h among threads.
#include <vector>

#include "cpu/exchange.h"
#include "cpu/memory.h"

namespace jtbe::cpu {

void CopyBlocks(ffi::ThreadPool pool, const CopyBlocksCall& call, const ReadKernels& kernels) {
  constexpr int32_t kTaskFloats = 1 << 17;
  struct Task {
    const BlockCopy* block;
    Range rows;
  };
  const BlockCopies& work = call.work;
  std::vector<Task> tasks;
  int64_t written = 0;
  for (const BlockCopy& block : std::span(work.blocks, work.num_blocks)) {
    Require(block.columns > 0 && work.IsValid(block), "a block leaves its buffers");
    written += int64_t{block.rows} * block.columns;
    Require(written <= call.target_size, "blocks overlap");
    const int32_t task_rows = CeilDiv(kTaskFloats, block.columns);
    for (int32_t first = 0; first < block.rows; first = tasks.back().rows.end) {
      tasks.push_back({&block, {first, first + Min(task_rows, block.rows - first)}});
    }
  }
  Require(written == call.target_size, "blocks must cover their targets");
  for (const FloatBuffer& buffer : call.buffers) {
    if (buffer.is_target) AdviseHugePages(buffer.data, buffer.size * ElementBytes(buffer.format));
  }
  Threads(pool, written).For(tasks.size(), [&](int64_t i) {
    thread_local Scratch<float> sums;
    const BlockCopy& block = *tasks[i].block;
    kernels.copy_block(work, block, tasks[i].rows, sums.Reserve(block.columns));
  });
}

}  // namespace jtbe::cpu
