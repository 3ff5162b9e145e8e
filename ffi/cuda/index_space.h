// The workspace that the calls on dynamic tables have beyond that of workspace.h.
#pragma once

#include "common/index.h"
#include "cuda/sort_space.h"

namespace jtbe::cuda {

// Where each array of a claim starts, in bytes. All but the last have an entry for each id.
struct ClaimSpace : Arena {
  explicit ClaimSpace(int64_t ids) {
    for (int64_t& array : words) array = Take<uint32_t>(ids);
    for (int64_t& array : distinct) array = Take<uint32_t>(ids);
    for (int64_t* array : {&counts, &entries, &totals, &tables, &places})
      *array = Take<int32_t>(ids);
    sort = Take<char>(SortSpace(nullptr, ids).bytes());
  }

  int64_t words[3], distinct[3];  // The group, and the high and the low word.
  int64_t counts, entries, totals, tables, places, sort;
};

struct IndexSpace : Arena {
  // `claimed_ids` is the number of a claim's ids, and negative for the other calls.
  IndexSpace(const CallSizes& sizes, int64_t claimed_ids) {
    indexes = Take<Index>(sizes.stacks, 8);
    raw_batches = Take<RawBatch>(sizes.id_batches, 8);
    uploaded = end;
    claim = Take<char>(claimed_ids < 0 ? 0 : ClaimSpace(claimed_ids).end);
  }

  int64_t indexes, raw_batches;
  int64_t uploaded;  // The end of those two, which the host writes and a kernel uploads.
  int64_t claim;
};

}  // namespace jtbe::cuda
