// The messages about bad ids and offsets, and about ids that a dynamic table has refused. For the
// host only.
#pragma once

#include <algorithm>
#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "common/descriptors.h"

namespace jtbe {

struct BoundsError {
  BoundsErrorKind kind;
  int32_t label;  // The line of the `labels` attribute that names the feature.
  int32_t value;  // The bad id or offset.
};

// Counts the lines of the `labels` attribute. Each names a feature, then after a tab its table.
inline int32_t CountLabels(std::string_view labels) {
  return static_cast<int32_t>(std::count(labels.begin(), labels.end(), '\n'));
}

// Returns one line of the `labels` attribute.
inline std::string_view Label(std::string_view labels, int32_t index) {
  for (; index > 0; --index) labels.remove_prefix(labels.find('\n') + 1);
  return labels.substr(0, labels.find('\n'));
}

// Returns the message for the user. jtbe/_src/inputs/bounds_check.py words its own the same way.
inline std::string Describe(BoundsErrorKind kind, std::string_view label, int32_t value) {
  const size_t tab = label.find('\t');
  const std::string feature(label.substr(0, tab)), table(label.substr(tab + 1));
  if (kind == kRefusedIds) {
    return table +
           " had no room for some new ids, which were not trained. Give it more rows with "
           "Tables.resized, or let it evict sooner.";
  }
  if (kind == BoundsErrorKind::kBadIds) {
    return feature + ": id " + std::to_string(value) + " is outside " + table +
           ". If these are raw ids, use jtbe.hash_ids. Padding is -1.";
  }
  return feature + " of " + table + ": offset " + std::to_string(value) +
         " is out of order or out of range. Offsets must not fall, and must lie between 0 and "
         "len(values).";
}

// Returns whether to log an error now. Bad input tends to come with every batch, and must not flood
// the log.
inline bool ShouldWarn(BoundsErrorKind kind, std::string_view label) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kQuietTime = std::chrono::seconds(60);
  static std::mutex mutex;
  // When each label may next be logged. It is never destroyed, since a call may be running at exit.
  static auto* next = new std::unordered_map<std::string, Clock::time_point>[kBoundsErrorKinds + 1];
  const std::lock_guard lock(mutex);
  const auto now = Clock::now();
  auto [entry, is_new] = next[static_cast<int>(kind)].try_emplace(std::string(label), now);
  if (now < entry->second) return false;
  entry->second = now + kQuietTime;
  return true;
}

}  // namespace jtbe
