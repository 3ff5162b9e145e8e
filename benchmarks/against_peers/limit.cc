// Moves the rows that a lookup and an update must move, with no arithmetic, no checks and no sort.
#include <cstdint>
#include <cstring>

namespace {

// The widest that the processor has. The compiler would keep any wider one in memory.
using Vector = uint32_t __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
constexpr int kLineBytes = 64, kLines = 4 * DIM / kLineBytes, kVectors = 4 * DIM / sizeof(Vector);
// Processors without AVX-512 do best with a shorter distance, as in the kernels.
constexpr int kLinesAhead = sizeof(Vector) == 64 ? AHEAD : AHEAD / 4;
constexpr int kBagsPerTask = 256, kBagsAhead = 32, kAhead = kLinesAhead / (kLines < 4 ? 4 : kLines);

struct Row {
  Vector vectors[kVectors];
};

// Prefetches a row into the second-level cache, as the kernels do.
void Prefetch(const Row& row) {
  const char* bytes = reinterpret_cast<const char*>(&row);
  for (int line = 0; line < kLines; ++line) __builtin_prefetch(bytes + line * kLineBytes, 0, 2);
}

}  // namespace

// `rows` go by table, then by example. The XOR only keeps the loads from being optimised away.
extern "C" void lookup(const Row* weights, const int32_t* rows, const int32_t* offsets,
                       int64_t tables, int64_t batch, Row* output) {
#pragma omp parallel for schedule(dynamic, kBagsPerTask)
  for (int64_t bag = 0; bag < tables * batch; ++bag) {
    Row mixed{};
    for (int32_t p = offsets[bag]; p < offsets[bag + 1]; ++p) {
      Prefetch(weights[rows[p + kAhead]]);
      for (int i = 0; i < kVectors; ++i) mixed.vectors[i] ^= weights[rows[p]].vectors[i];
    }
    const auto index = static_cast<uint32_t>(bag), size = static_cast<uint32_t>(batch);
    Row* out = output + index % size * tables + index / size;
    if (index % size + kBagsAhead < size) Prefetch(out[kBagsAhead * tables]);
    *out = mixed;
  }
}

// Reads the cotangent once, in order. Reads and writes each of the distinct, sorted rows.
extern "C" void update(Row* weights, uint32_t* slots, const int32_t* rows, int64_t count,
                       const Row* cotangent, int64_t bags) {
#pragma omp parallel
  {
    Vector mixed{};
#pragma omp for nowait
    for (int64_t bag = 0; bag < bags; ++bag) {
      for (const Vector& vector : cotangent[bag].vectors) mixed ^= vector;
    }
#pragma omp for schedule(dynamic, 4096)
    for (int64_t i = 0; i < count; ++i) {
      Prefetch(weights[rows[i + kAhead]]);
      __builtin_prefetch(slots + rows[i + kAhead], 0, 2);
      for (Vector& vector : weights[rows[i]].vectors) vector ^= mixed;
      slots[rows[i]] ^= mixed[0];
    }
  }
}
