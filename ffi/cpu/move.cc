// Copies chosen rows between arrays, for the moves of common/move.h.
#include <cstring>

#include "cpu/exchange.h"

namespace jtbe::cpu {
namespace {

constexpr int32_t kMostTaskRows = 1024;
constexpr int32_t kCacheLine = 64;
// Each array moves this many rows in its turn. With one, choosing the array's loop would cost more
// than copying a narrow row.
constexpr int32_t kTurnRows = 8;

// Starts to load these rows of an array.
JTBE_INLINE void FetchRows(const char* array, int64_t row_bytes, const int32_t* rows, Range which) {
  const int64_t fetched_bytes = Min<int64_t>(row_bytes, kMostBytesAhead);
  for (int32_t i = which.begin; i < which.end; ++i) {
    const char* row = array + rows[i] * row_bytes;
    for (int64_t byte = 0; byte < fetched_bytes; byte += kCacheLine) Fetch(row + byte);
  }
}

// Copies rows of kBytes each, which takes no call of memcpy. Zero stands for any size.
template <int kBytes>
JTBE_INLINE void CopyRows(const Move move, const int32_t* to, const int32_t* from, Range which) {
  const int64_t row_bytes = kBytes ? kBytes : move.row_bytes;
  for (int32_t i = which.begin; i < which.end; ++i) {
    memcpy(move.target + to[i] * row_bytes, move.source + from[i] * row_bytes, row_bytes);
  }
}

JTBE_INLINE void CopyAnyRows(const Move& move, const int32_t* to, const int32_t* from,
                             Range which) {
  if (move.row_bytes == 4) return CopyRows<4>(move, to, from, which);
  if (move.row_bytes == 64) return CopyRows<64>(move, to, from, which);
  if (move.row_bytes == 128) return CopyRows<128>(move, to, from, which);
  CopyRows<0>(move, to, from, which);
}

// Does entries [first, end) of every move, and fetches rows so many turns before their own.
void RunTask(std::span<const Move> moves, int64_t first, int64_t end, int32_t turns_ahead) {
  // Often most entries move nothing, so the others are listed first. They are the same for every
  // array, since the arrays of one side have the same number of rows.
  int32_t to[kMostTaskRows], from[kMostTaskRows], count = 0;
  const Move any = moves.front();
  for (int64_t i = first; i < end; ++i) {
    to[count] = any.target_rows[i];
    from[count] = any.source_rows[i];
    count += any.IsWithin(i) ? 1 : 0;
  }
  const auto rows_of = [count](int32_t turn) {
    return Range{Max(turn, 0) * kTurnRows, Min((turn + 1) * kTurnRows, count)};
  };
  // The arrays take turns, so that memory stays busy from the task's start to its end.
  for (int32_t turn = -turns_ahead; turn * kTurnRows < count; ++turn) {
    for (const Move& move : moves) {
      FetchRows(move.target, move.row_bytes, to, rows_of(turn + turns_ahead));
      FetchRows(move.source, move.row_bytes, from, rows_of(turn + turns_ahead));
      CopyAnyRows(move, to, from, rows_of(turn));
    }
  }
}

}  // namespace

void MoveRows(ffi::ThreadPool pool, std::span<const Move> moves) {
  if (moves.empty()) return;
  const int64_t count = moves.front().count;
  int64_t entry_cost = 0, fetched_bytes = 0;
  for (const Move& move : moves) {
    entry_cost += RowCost(move.row_bytes / 4);
    fetched_bytes += Clamp<int64_t>(move.row_bytes, kCacheLine, kMostBytesAhead);
  }
  // About this much is on its way at a time, which covers the latency of memory.
  constexpr int64_t kBytesAhead = 16 << 10;
  const auto turns_ahead =
      static_cast<int32_t>(Clamp<int64_t>(kBytesAhead / (kTurnRows * fetched_bytes), 1, 8));
  // A task takes its entries of every array, so that the threads meet only once. It takes fewer
  // of wide rows, so that threads can share a call that is small enough to stay in the cache.
  constexpr int64_t kTaskCost = 1 << 16;
  const int64_t task_rows = Clamp<int64_t>(kTaskCost / entry_cost, 32, kMostTaskRows);
  Threads(pool, count * entry_cost).For(CeilDiv(count, task_rows), [&](int64_t task) {
    RunTask(moves, task * task_rows, Min((task + 1) * task_rows, count), turns_ahead);
  });
}

}  // namespace jtbe::cpu
