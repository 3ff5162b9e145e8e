// Deduplicates keys, as common/deduplicate.h describes.
#include <algorithm>
#include <bit>

#include "cpu/exchange.h"
#include "cpu/memory.h"
#include "cpu/sort.h"

namespace jtbe::cpu {
namespace {

// Gives places to sorted keys that share their first word, after the `distinct` keys before them.
// `values` has their other words. Returns the new count of distinct keys.
int32_t KeepSorted(const Deduplication work, uint32_t first_word, std::span<const Key> keys,
                   const uint64_t* values, int32_t distinct) {
  uint64_t previous = ~values[SourceOf(keys[0])];
  // A repeat writes its key again, since a branch would often be mispredicted.
  for (const Key key : keys) {
    uint64_t value = values[SourceOf(key)];
    distinct += value != previous ? 1 : 0;
    previous = value;
    if (distinct > work.room) break;
    work.entries[SourceOf(key)] = distinct - 1;
    work.distinct[0][distinct - 1] = first_word;
    for (int word = work.num_words - 1; word > 0; --word, value >>= 32) {
      work.distinct[word][distinct - 1] = static_cast<uint32_t>(value);
    }
  }
  return distinct;
}

// Sorts the keys by their first word, and then by the others, which fit one 64-bit value.
void BySorting(const Deduplication work) {
  static_assert(kMaxKeyWords <= 3);
  thread_local Scratch<Key> first_scratch, second_scratch;
  thread_local Scratch<uint64_t> value_scratch;
  Key *keys = first_scratch.Reserve(work.size), *spare = second_scratch.Reserve(work.size);
  uint64_t* values = value_scratch.Reserve(work.size);
  std::fill_n(values, work.size, 0);
  for (int word = 1; word < work.num_words; ++word) {
    for (int32_t i = 0; i < work.size; ++i) values[i] = values[i] << 32 | work.words[word][i];
  }
  std::fill_n(work.entries, work.size, -1);
  int32_t count = 0;
  for (int32_t i = 0; i < work.size; ++i) {
    if (work.IsKey(i)) keys[count++] = MakeKey(work.words[0][i], i);
  }
  if (SortByRow(keys, spare, count, int64_t{work.largest[0]} + 1) != keys) std::swap(keys, spare);

  // The keys with one first word are finished together, while their values are still cached.
  for (int32_t begin = 0, end = 0, distinct = 0; begin < count; begin = end) {
    const int32_t first_word = RowOf(keys[begin]);
    while (end < count && RowOf(keys[end]) == first_word) ++end;
    if (work.num_words > 1) {
      SortByValue(keys + begin, spare, end - begin, [&](int32_t i) { return values[i]; });
    }
    distinct = KeepSorted(work, first_word, {keys + begin, keys + end}, values, distinct);
  }
}

// A bitmap of so many possible keys, with the count of the keys before them.
struct Marks {
  static constexpr int kKeys = 32;

  uint32_t bits;
  int32_t before;
};

// Writes the number of each of some keys among all the possible ones, or -1, as its entry.
void Number(const Deduplication& work, Range keys) {
  int32_t* const numbers = work.entries;
  std::fill(numbers + keys.begin, numbers + keys.end, 0);
  for (int word = 0; word < work.num_words; ++word) {
    const uint32_t *values = work.words[word], largest = work.largest[word];
    for (int32_t i = keys.begin; i < keys.end; ++i) {
      const bool is_key = (numbers[i] >= 0) & (values[i] <= largest);
      numbers[i] = is_key ? static_cast<int32_t>(numbers[i] * (largest + 1) + values[i]) : -1;
    }
  }
}

// Writes the distinct keys that are marked, and counts those before each group of marks.
void ListMarked(const Deduplication& work, std::span<Marks> marks) {
  int32_t count = 0;
  uint32_t* numbers = work.distinct[0];
  for (size_t group = 0; group < marks.size(); ++group) {
    marks[group].before = count;
    for (uint32_t bits = marks[group].bits; bits != 0; bits &= bits - 1, ++count) {
      if (count < work.room) numbers[count] = group * Marks::kKeys + std::countr_zero(bits);
    }
  }
  for (int word = work.num_words - 1; word > 0; --word) {
    for (int32_t place = 0; place < Min(count, work.room); ++place) {
      work.distinct[word][place] = numbers[place] % (work.largest[word] + 1);
      numbers[place] /= work.largest[word] + 1;
    }
  }
}

// Marks each key in a bitmap of all `possible` ones. Its place is the count of marks before it.
void ByMarking(const Deduplication& work, int64_t possible, const Threads& threads) {
  constexpr int32_t kTaskKeys = 1 << 14;
  const auto in_parallel = [&](auto task) {
    threads.For(CeilDiv(work.size, kTaskKeys), [&](int64_t i) {
      const auto first = static_cast<int32_t>(i * kTaskKeys);
      task(Range{first, first + Min(kTaskKeys, work.size - first)});
    });
  };
  const Borrowed<Scratch<Marks>> scratch;
  const int64_t groups = CeilDiv<int64_t>(possible, Marks::kKeys);
  const std::span marks((*scratch).Reserve(groups), groups);
  const std::span entries(work.entries, work.size);
  std::fill(marks.begin(), marks.end(), Marks{});
  in_parallel([&](Range keys) { Number(work, keys); });
  for (const int32_t number : entries) {
    if (number >= 0) marks[number / Marks::kKeys].bits |= 1u << number % Marks::kKeys;
  }
  ListMarked(work, marks);
  in_parallel([&, room = work.room](Range keys) {
    for (int32_t& entry : entries.subspan(keys.begin, keys.size())) {
      if (entry < 0) continue;
      const Marks group = marks[entry / Marks::kKeys];
      const int32_t place =
          group.before + CountBits(group.bits & ((1u << entry % Marks::kKeys) - 1));
      entry = place < room ? place : -1;
    }
  });
}

// Adds up each distinct key's counts. They are unsigned here, so that they may wrap.
void AddCounts(const Deduplication work) {
  auto* totals = reinterpret_cast<uint32_t*>(work.totals);
  for (int32_t i = 0; i < work.size; ++i) {
    if (work.entries[i] >= 0) totals[work.entries[i]] += work.counts ? work.counts[i] : 1;
  }
}

}  // namespace

void Deduplicate(ffi::ThreadPool pool, const DeduplicateCall& call) {
  const Deduplication& work = call.work;
  std::fill_n(work.totals, work.room, 0);
  for (int word = 0; word < work.num_words; ++word) {
    std::fill_n(work.distinct[word], work.room, work.largest[word] + 1);
  }
  double possible = 1.0;
  for (int word = 0; word < work.num_words; ++word) possible *= work.largest[word] + 1.0;
  // A bitmap is faster, for as long as it is not much larger than the keys.
  if (possible <= Min<double>(2.0 * Marks::kKeys * work.size, INT32_MAX)) {
    ByMarking(work, static_cast<int64_t>(possible), Threads(pool, int64_t{work.size} * 8));
  } else {
    BySorting(work);
  }
  AddCounts(work);
}

}  // namespace jtbe::cpu
