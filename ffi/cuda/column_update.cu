// The passes of an update on a column shard. They have a file of their own so that they compile in
// parallel with the other updates.
#include "cuda/chunks.cuh"

namespace jtbe::cuda {

void LaunchColumnStep(cudaStream_t stream, const Work& work, int64_t tiles) {
  LaunchPasses<Job::kColumnStep>(stream, work, tiles);
}

}  // namespace jtbe::cuda
