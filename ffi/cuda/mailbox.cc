#include "cuda/mailbox.h"

#include <atomic>
#include <map>
#include <mutex>

#include "common/bounds_errors.h"
#include "cuda/status.h"

namespace jtbe::cuda {
namespace {

// The labels of every call so far, numbered as reports name them.
struct Registry {
  std::mutex mutex;
  std::map<std::string, int32_t, std::less<>> first_label;
  std::vector<std::string_view> labels;  // These point into the map's keys.
};

Registry& registry() {
  // It is never destroyed, since Python's polling thread may outlive main.
  static Registry* registry = new Registry;
  return *registry;
}

std::atomic<ErrorWord*> mailbox = nullptr;

std::string_view LabelText(ErrorWord word) {
  const std::lock_guard lock(registry().mutex);
  return registry().labels.at(LabelOf(word));
}

}  // namespace

ErrorWord* OpenMailbox() {
  if (ErrorWord* open = mailbox.load()) return open;
  const std::lock_guard lock(registry().mutex);
  if (ErrorWord* open = mailbox.load()) return open;
  // Initialize comes here first. A graph's capture, even another thread's, would forbid allocation
  // unless the mode is relaxed.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  Check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture");
  void* memory = nullptr;
  // With unified addressing, every device reaches portable memory at its host address.
  const cudaError_t status = cudaHostAlloc(&memory, kMailboxSlots * sizeof(ErrorWord),
                                           cudaHostAllocPortable | cudaHostAllocMapped);
  Check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture");
  Check(status, "mapping the mailbox");
  auto* slots = static_cast<ErrorWord*>(memory);
  for (int i = 0; i < kMailboxSlots; ++i) slots[i] = 0;
  mailbox = slots;
  return slots;
}

int32_t InternLabels(std::string_view labels) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  auto entry = all.first_label.find(labels);
  if (entry == all.first_label.end()) {
    entry = all.first_label.emplace(labels, static_cast<int32_t>(all.labels.size())).first;
    std::string_view rest = entry->first;
    for (int32_t i = CountLabels(rest); i > 0; --i) {
      all.labels.push_back(Label(rest, 0));
      rest.remove_prefix(all.labels.back().size() + 1);
    }
  }
  return entry->second;
}

std::string Describe(ErrorWord word) {
  if (KindOf(word) == kMalformed) {
    return "jtbe: malformed call: a segment leaves its buffers, so the call did nothing";
  }
  return jtbe::Describe(BoundsErrorKind{KindOf(word)}, LabelText(word), ValueOf(word));
}

std::vector<std::string> TakeWarnings() {
  std::vector<std::string> warnings;
  ErrorWord* slots = mailbox.load();
  for (int i = 0; slots && i < kMailboxSlots; ++i) {
    if (__atomic_load_n(slots + i, __ATOMIC_RELAXED) == 0) continue;
    const ErrorWord word = __atomic_exchange_n(slots + i, 0, __ATOMIC_RELAXED);
    if (word == 0) continue;
    if (KindOf(word) == kMalformed || ShouldWarn(BoundsErrorKind{KindOf(word)}, LabelText(word))) {
      warnings.push_back(Describe(word));
    }
  }
  return warnings;
}

}  // namespace jtbe::cuda
