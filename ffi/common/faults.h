// Reports of bad ids and offsets. Host only.
#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "common/descriptors.h"

namespace jtbe {

struct Fault {
  FaultKind kind;
  int32_t label;
  int32_t value;
};

// The `labels` attribute has a line for each feature: the feature, a tab, then its table.
inline int32_t CountLabels(std::string_view labels) {
  int32_t count = 0;
  for (char c : labels) count += c == '\n';
  return count;
}

inline std::string_view Label(std::string_view labels, int32_t index) {
  for (; index > 0; --index) labels.remove_prefix(labels.find('\n') + 1);
  return labels.substr(0, labels.find('\n'));
}

inline std::string Describe(FaultKind kind, std::string_view label, int32_t value) {
  const size_t tab = label.find('\t');
  const std::string feature(label.substr(0, tab)), table(label.substr(tab + 1));
  if (kind == FaultKind::kId) {
    return feature + ": id " + std::to_string(value) + " is outside " + table +
           ". If these are raw ids, use jtbe.hash_ids. Padding is -1.";
  }
  return feature + " of " + table + ": offset " + std::to_string(value) +
         " is out of order or out of range. Offsets must not fall, and must lie between 0 and "
         "len(values).";
}

// Whether to log a fault. Bad input tends to come with every batch, and must not flood the log.
inline bool ShouldWarn(FaultKind kind, std::string_view label) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kQuietTime = std::chrono::seconds(60);
  static std::mutex mutex;
  static auto* next = new std::unordered_map<std::string, Clock::time_point>[kFaultKinds];
  const std::lock_guard lock(mutex);
  const auto now = Clock::now();
  auto [entry, is_new] = next[static_cast<int>(kind)].try_emplace(std::string(label), now);
  if (now < entry->second) return false;
  entry->second = now + kQuietTime;
  return true;
}

}  // namespace jtbe
