// The update of stacks with narrow weights or slots. A file of its own, to compile in parallel.
#include "cuda/chunks.cuh"

namespace jtbe::cuda {

void LaunchNarrowStep(cudaStream_t stream, const Work& work, int64_t tiles) {
  LaunchPasses<Job::kNarrowStep>(stream, work, tiles);
}

}  // namespace jtbe::cuda
