// Decodes and checks the calls that serve exchanges and caches, but take no id batches. For the
// host only. Each has one attribute, `settings`.
//
//   deduplicate  words..., counts -> entries, workspace, totals, distinct words...
//                The settings are the largest value of each word. The counts may be empty.
//   copy_blocks  blocks, windows, sources... -> first target, workspace, other targets...
//                A window's buffer counts through the sources and then the targets.
//   admit        rows, counts, first rows, clock, ahead, state... ->
//                  lines, workspace, evicted, counters, state...
//                The state is the tags and the stamps, and under LFU the uses of rows and of lines.
//                The one setting is the stack's rows.
#pragma once

#include <span>
#include <vector>

#include "common/admission.h"
#include "common/blocks.h"
#include "common/buffers.h"
#include "common/deduplicate.h"

namespace jtbe {

using Settings = ffi::Span<const int32_t>;

struct DeduplicateCall {
  DeduplicateCall(Buffers buffers, Settings largest) {
    Require(largest.size() >= 1 && largest.size() <= kMaxKeyWords && largest[0] >= 0,
            "a key's words are out of range");
    const auto entries = buffers.Results<int32_t>(ffi::S32, "entries must be int32");
    workspace = buffers.Workspace();
    const auto totals = buffers.Results<int32_t>(ffi::S32, "totals must be int32");
    work.num_words = static_cast<int32_t>(largest.size());
    work.size = static_cast<int32_t>(entries.size());
    work.room = static_cast<int32_t>(totals.size());
    work.entries = entries.data();
    work.totals = totals.data();
    for (int i = 0; i < work.num_words; ++i) {
      const auto word = buffers.Args<uint32_t>(ffi::S32, "keys must be int32");
      const auto distinct = buffers.Results<uint32_t>(ffi::S32, "keys must be int32");
      Require(word.size() == entries.size() && distinct.size() == totals.size(),
              "a key's words must be equally many");
      work.words[i] = word.data();
      work.largest[i] = largest[i];
      work.distinct[i] = distinct.data();
    }
    const auto counts = buffers.Args<int32_t>(ffi::S32, "counts must be int32");
    Require(counts.empty() || counts.size() == entries.size(), "there must be one count per key");
    work.counts = counts.data();
    buffers.Finish();
  }

  Deduplication work{};
  std::span<char> workspace;
};

struct CopyBlocksCall {
  CopyBlocksCall(Buffers all, Settings) {
    work.blocks = all.Rows<BlockCopy>(ffi::U32, "blocks must be uint32 rows", work.num_blocks);
    work.windows = all.Rows<Window>(ffi::U32, "windows must be uint32 rows", work.num_windows);
    while (all.HasArgs()) Add(all.AnyArg(), /*is_target=*/false);
    Add(all.AnyResult(), /*is_target=*/true);
    workspace = all.Workspace();
    while (all.HasResults()) Add(all.AnyResult(), /*is_target=*/true);
    work.buffers = buffers.data();
    work.num_buffers = static_cast<int32_t>(buffers.size());
  }
  CopyBlocksCall(const CopyBlocksCall&) = delete;

  BlockCopies work{};
  std::vector<FloatBuffer> buffers;
  int64_t target_size = 0;  // The elements of all the targets.
  std::span<char> workspace;

 private:
  void Add(const ffi::AnyBuffer& buffer, bool is_target) {
    buffers.push_back({Data<char>(buffer), Size(buffer), FloatFormat(buffer), is_target});
    if (is_target) target_size += Size(buffer);
  }
};

struct AdmitCall {
  AdmitCall(Buffers buffers, Settings settings) {
    constexpr const char* kTypes = "a cache's rows and state must be int32";
    const auto operand = [&] { return buffers.Args<int32_t>(ffi::S32, kTypes); };
    const auto result = [&] { return buffers.Results<int32_t>(ffi::S32, kTypes); };
    const auto state = [&] {
      const auto old = operand();
      const auto changed = result();
      Require(old.data() == changed.data() && old.size() == changed.size(),
              "a cache's results must alias its state");
      return changed;
    };
    const auto rows = operand(), counts = operand(), first_rows = operand();
    const auto clock = operand(), ahead = operand();
    const auto lines = result();
    workspace = buffers.Workspace();
    const auto evicted = result(), counters = result();
    const auto tags = state(), stamps = state();
    Require(settings.size() == 1 && settings[0] >= 0 && clock.size() == 1 && ahead.size() == 1 &&
                counts.size() == rows.size() && lines.size() == rows.size() &&
                evicted.size() == rows.size() && !first_rows.empty() &&
                counters.size() == first_rows.size() * kCacheCounters,
            "an admission's arrays do not fit each other");
    Require(!tags.empty() && tags.size() % kWays == 0 && stamps.size() == tags.size() &&
                reinterpret_cast<uintptr_t>(tags.data()) % alignof(FourTags) == 0,
            "a cache's tags do not fit");
    work.rows = rows.data();
    work.counts = counts.data();
    work.first_rows = first_rows.data();
    work.clock = clock.data();
    work.ahead = ahead.data();
    work.size = static_cast<int32_t>(rows.size());
    work.tables = static_cast<int32_t>(first_rows.size());
    work.stack_rows = settings[0];
    work.sets = static_cast<int32_t>(tags.size() / kWays);
    work.tags = reinterpret_cast<uint32_t*>(tags.data());
    work.stamps = stamps.data();
    work.lines = lines.data();
    work.evicted = evicted.data();
    work.counters = counters.data();
    if (buffers.HasArgs()) {
      const auto uses = state(), line_uses = state();
      Require(std::ssize(uses) == work.stack_rows && line_uses.size() == tags.size(),
              "a cache's uses do not fit");
      work.uses = uses.data();
      work.line_uses = line_uses.data();
    }
    buffers.Finish();
  }

  Admission work{};
  std::span<char> workspace;
};

// Adds the buffers and the attribute of these calls to a binding that already has its context.
template <class Binding>
auto BindWithSettings(Binding&& binding) {
  return std::forward<Binding>(binding).RemainingArgs().RemainingRets().template Attr<Settings>(
      "settings");
}

// The function behind that binding. It decodes the call, then runs kRun(context, call).
template <class Decoded, class Context, void (*kRun)(Context, const Decoded&)>
ffi::Error HandleWithSettings(Context context, ffi::RemainingArgs args, ffi::RemainingRets results,
                              Settings settings) {
  return Guarded([&] { kRun(context, Decoded({args, results}, settings)); });
}

}  // namespace jtbe
