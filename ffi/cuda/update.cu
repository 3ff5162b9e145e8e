// The update of stacks that are all float32 with no cache, and the norm.
#include "cuda/chunks.cuh"

namespace jtbe::cuda {

void LaunchPlainStep(cudaStream_t stream, const Work& work, int64_t tiles) {
  LaunchPasses<Job::kPlainStep>(stream, work, tiles);
}

void LaunchNorm(cudaStream_t stream, const Work& work, int64_t tiles) {
  LaunchPasses<Job::kNorm>(stream, work, tiles);
}

}  // namespace jtbe::cuda
