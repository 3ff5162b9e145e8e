#include "cuda/tuning.h"

#include <mutex>
#include <stdexcept>
#include <string>

namespace jtbe::cuda {
namespace {

constexpr int32_t kLarge = 1 << 24;
constexpr TuningField kFields[] = {
    {"max_blocks", &Tuning::max_blocks, 1, kLarge},
    {"edge_blocks", &Tuning::edge_blocks, 1, kLarge},
    {"merged_offsets", &Tuning::merged_offsets, 0, kLarge},
    {"short_bag", &Tuning::short_bag, 1, 1024},
    {"slice_ids", &Tuning::slice_ids, 1, 1 << 15},
    {"fan_in", &Tuning::fan_in, 2, 1024},
    {"max_chunk", &Tuning::max_chunk, 1, 32},
    {"min_chunk", &Tuning::min_chunk, 1, 32},
    {"busy_threads", &Tuning::busy_threads, 0, kLarge},
    {"stretch", &Tuning::stretch, 2, 1024},
    {"lookahead", &Tuning::lookahead, 0, 32},
};

std::mutex mutex;
Tuning current;

}  // namespace

std::span<const TuningField> TuningFields() { return kFields; }

Tuning CurrentTuning() {
  const std::lock_guard lock(mutex);
  return current;
}

void Tune(std::string_view name, int64_t value) {
  std::string names;
  for (const TuningField& field : kFields) {
    names += std::string(names.empty() ? "" : ", ") + field.name;
    if (field.name != name) continue;
    if (value < field.least || value > field.most) {
      throw std::invalid_argument(std::string(name) + " must be from " +
                                  std::to_string(field.least) + " to " +
                                  std::to_string(field.most) + ", not " + std::to_string(value));
    }
    const std::lock_guard lock(mutex);
    current.*field.value = static_cast<int32_t>(value);
    return;
  }
  throw std::invalid_argument("unknown launch parameter '" + std::string(name) + "'. Choose from " +
                              names);
}

}  // namespace jtbe::cuda
