// The work of one call: its spans, checked, and cut into pieces for threads.
#pragma once

#include <vector>

#include "common/call.h"
#include "cpu/parallel.h"

namespace jtbe::cpu {

// Consecutive bags of one span.
struct Piece {
  const Span* span;
  Range bags;

  Range positions() const { return {span->Start(bags.begin), span->Start(bags.end)}; }
  // In floats moved. Fetching a row costs a cache line or two, however narrow it is.
  int64_t cost() const { return (int64_t{positions().size()} + bags.size()) * (span->dim + 32); }
};

class Plan {
 public:
  // Throws for a malformed descriptor. Repairs bad offsets in a copy.
  Plan(Call& call, xla::ffi::ThreadPool& pool);

  // Finds bad ids and offsets, before anything is written. Counts them if the call is an update.
  std::vector<Fault> FindFaults(const Threads& threads) const;

  const std::vector<Piece>& pieces() const { return pieces_; }
  int64_t cost() const { return cost_; }

 private:
  void Count(const Span& span, FaultKind kind, int32_t count) const;
  void Cut(const Span& span);

  Call& call_;
  std::vector<std::vector<int32_t>> repaired_;
  std::vector<Span> spans_;
  std::vector<Piece> pieces_;
  std::vector<Fault> offset_faults_;
  int64_t cost_ = 0;
};

}  // namespace jtbe::cpu
