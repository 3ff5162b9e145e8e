// The update of stacks with low-precision weights or slots, or with a cache. It has a file of its
// own so that it compiles in parallel with update.cu.
#include "cuda/chunks.cuh"

namespace jtbe::cuda {

void LaunchGeneralStep(cudaStream_t stream, const Work& work, int64_t tiles) {
  LaunchPasses<Job::kGeneralStep>(stream, work, tiles);
}

}  // namespace jtbe::cuda
