// Checks every access that the sources make. They are compiled with -fsanitize=thread but not
// linked to its library, so the hooks at the end of this file get the calls.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "emulator.h"

// The bounds of this library, which holds the kernels' constants.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace emulator {
namespace {

// Around each buffer, so that an overrun cannot land in the next one.
constexpr size_t kGap = 1 << 16;
constexpr size_t kSharedLimit = 48 << 10;
// What a GPU moves at a time.
constexpr size_t kSector = 32;

constexpr int kMaxThreads = 1024;

// Time is the number of fences that this launch has passed.
uint32_t now = 0;
// The times of each thread's fences, by block and thread.
std::map<std::pair<uint32_t, uint16_t>, std::vector<uint32_t>> fences;

// A thread of the running block.
struct ThreadRecord {
  uint32_t last_atomic;  // Its time.
  uint32_t seen;  // What others published up to this time comes before the thread's accesses.
  int64_t loads;
};
ThreadRecord records[kMaxThreads];

// The latest accesses of one kind to a word.
struct Trace {
  uint32_t time;
  uint32_t block;
  uint32_t epoch;
  uint16_t thread;
  bool many_blocks;
  bool many_threads;

  // A launch's end orders two blocks, a barrier two threads of one, and fences any two threads.
  bool Races() const {
    if (block < running.first_block) return false;
    if (many_blocks) return true;
    if (block == running.block && epoch != running.epoch) return false;
    if (many_threads) return true;
    return (block != running.block || thread != running.thread) && !IsPublished();
  }
  bool IsPublished() const {
    const std::vector<uint32_t>& times = fences[{block, thread}];
    const auto next = std::upper_bound(times.begin(), times.end(), time);
    return next != times.end() && *next <= records[running.thread].seen;
  }
  void Add() {
    const bool same_block = block == running.block;
    many_blocks = block >= running.first_block && (many_blocks || !same_block);
    many_threads =
        same_block && epoch == running.epoch && (many_threads || thread != running.thread);
    time = now, block = running.block, epoch = running.epoch, thread = running.thread;
  }
};

struct Word {
  Trace traces[3];  // By Access.
  bool written;
};

struct Free {
  void operator()(void* pointer) const { std::free(pointer); }
};

struct Buffer {
  Buffer(std::string name, size_t bytes, size_t unit, bool writable)
      : name(std::move(name)),
        bytes(bytes),
        unit(unit),
        writable(writable),
        memory(std::aligned_alloc(256, (bytes + 2 * kGap + 255) / 256 * 256)),
        data(static_cast<char*>(memory.get()) + kGap),
        words(static_cast<Word*>(std::calloc(bytes / unit + 1, sizeof(Word)))) {}

  void Forget() {
    std::memset(data, 0xFF, bytes);
    std::fill_n(words.get(), bytes / unit + 1, Word{});
  }
  bool Holds(const void* address, size_t size) const {
    return address >= data && static_cast<const char*>(address) + size <= data + bytes;
  }
  Word* At(const void* address) const {
    return words.get() + (static_cast<const char*>(address) - data) / unit;
  }

  std::string name;
  size_t bytes;
  size_t unit;  // Of a Word.
  bool writable;
  std::unique_ptr<void, Free> memory;
  char* data;
  std::unique_ptr<Word, Free> words;
  // The last block to read, and to write, each sector. Empty for shared memory.
  std::vector<std::array<uint32_t, 2>> movers;
};

std::map<const void*, std::unique_ptr<Buffer>> buffers;  // By address.
std::vector<std::pair<const void*, Buffer*>> shared;     // By site.
std::vector<Buffer*> shared_in_use;
Buffer* recent = nullptr;
__attribute__((tls_model("initial-exec"))) thread_local bool watching = false;

Buffer* Find(const void* address, size_t bytes) {
  if (recent && recent->Holds(address, bytes)) return recent;
  auto next = buffers.upper_bound(address);
  if (next == buffers.begin() || !(--next)->second->Holds(address, bytes)) return nullptr;
  return recent = next->second.get();
}

bool Within(const void* address, uintptr_t begin, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(address) - begin < bytes;
}

template <class F>
void ForWords(const void* address, size_t bytes, F f) {
  if (bytes == 0) return;
  const Buffer* buffer = Find(address, bytes);
  if (!buffer) return Fail("the runtime was sent outside every buffer");
  std::for_each_n(buffer->At(address), bytes / buffer->unit, [&](Word& word) { f(*buffer, word); });
}

}  // namespace

int64_t traffic = 0;
std::map<std::string, int64_t> most_loads;
std::unordered_set<const void*> sites;

void Watch(bool on) { watching = on; }

void* Allocate(const std::string& name, size_t bytes, const void* contents, bool writable,
               size_t unit) {
  auto buffer = std::make_unique<Buffer>(name, bytes, unit, writable);
  char* data = buffer->data;
  buffer->movers.resize(bytes / kSector + 1, {UINT32_MAX, UINT32_MAX});
  buffers[data] = std::move(buffer);
  if (contents) {
    std::memcpy(data, contents, bytes);
    SetWritten(data, bytes, true);
  } else {
    std::memset(data, 0xFF, bytes);
  }
  return data;
}

void FreeAll() {
  buffers.clear(), shared.clear(), shared_in_use.clear();
  recent = nullptr;
  running = {};
}

void StartLaunch() {
  fences.clear();
  now = 0;
}

void StartBlock() { shared_in_use.clear(); }

void EndBlock() {
  int64_t& most = most_loads[running.kernel];
  for (ThreadRecord& record : records) most = std::max(most, std::exchange(record, {}).loads);
}

void Fence() {
  fences[{running.block, running.thread}].push_back(++now);
  records[running.thread].seen = records[running.thread].last_atomic;
}

void* Shared(const void* site, const char* name, size_t bytes) {
  auto entry = std::find_if(shared.begin(), shared.end(), [&](auto& e) { return e.first == site; });
  if (entry == shared.end()) {
    void* data = Allocate(std::string("shared ") + name, bytes, nullptr, true);
    buffers[data]->movers.clear();
    entry = shared.insert(entry, {site, buffers[data].get()});
  }
  Buffer* buffer = entry->second;
  if (std::find(shared_in_use.begin(), shared_in_use.end(), buffer) == shared_in_use.end()) {
    buffer->Forget();
    shared_in_use.push_back(buffer);
    size_t total = 0;
    for (const Buffer* used : shared_in_use) total += used->bytes;
    if (total > kSharedLimit) Fail("shared memory over the limit");
  }
  return buffer->data;
}

void RequireAligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
    Fail("a misaligned access of " + std::to_string(bytes) + " bytes");
  }
}

void Touch(const void* address, size_t bytes, Access access, const void* site) {
  if (!watching) return;
  if (!running.in_kernel) {
    if (const Buffer* buffer = Find(address, bytes)) Fail("the host touched " + buffer->name);
    return;
  }
  if (Within(address, running.stack, running.stack_bytes)) return;
  Buffer* buffer = Find(address, std::max<size_t>(bytes, 1));
  if (!buffer) {
    const auto library = reinterpret_cast<uintptr_t>(__ehdr_start);
    const bool constant = Within(address, running.params, running.param_bytes) ||
                          Within(address, library, reinterpret_cast<uintptr_t>(_end) - library);
    if (!constant || access != Access::kRead) Fail("an access outside every buffer");
    return;
  }
  if (access != Access::kRead && !buffer->writable) Fail("a write to " + buffer->name);
  if (access == Access::kAtomic) records[running.thread].last_atomic = now;
  if (site && !buffer->movers.empty()) {
    records[running.thread].loads += access == Access::kRead;
    sites.insert(site);
  }
  const size_t first = static_cast<const char*>(address) - buffer->data;
  for (size_t at = first; at < first + bytes && !buffer->movers.empty();
       at += kSector - at % kSector) {
    uint32_t& mover = buffer->movers[at / kSector][access != Access::kRead];
    if (std::exchange(mover, running.block) != running.block) traffic += kSector;
  }
  Word* word = buffer->At(address);
  for (size_t done = 0; done < bytes; done += buffer->unit, ++word) {
    if (access != Access::kWrite && !word->written) Fail("a read of unwritten " + buffer->name);
    if (!buffer->writable) continue;
    for (int kind = 0; kind < 3; ++kind) {
      const bool conflicts = access == Access::kWrite || Access{kind} != access;
      if (conflicts && word->traces[kind].Races()) Fail("a race on " + buffer->name);
    }
    // A write that races with nothing comes after all earlier accesses, so it can stand for them.
    if (access == Access::kWrite) *word = {};
    word->traces[static_cast<int>(access)].Add();
    word->written = true;
  }
}

void RequireWritten(const void* address, size_t bytes) {
  ForWords(address, bytes, [](const Buffer& buffer, const Word& word) {
    if (!word.written && error.empty()) Fail("part of " + buffer.name + " was left unwritten");
  });
}

void SetWritten(void* address, size_t bytes, bool written) {
  ForWords(address, bytes, [&](const Buffer&, Word& word) { word.written = written; });
}

}  // namespace emulator

#define HOOK(name, size, access)                                                           \
  extern "C" void __tsan_##name##size(void* address) {                                     \
    if (emulator::watching && emulator::running.in_kernel) {                               \
      emulator::RequireAligned(address, size < 16 ? size : 8);                             \
    }                                                                                      \
    emulator::Touch(address, size, emulator::Access::access, __builtin_return_address(0)); \
  }
#define HOOKS(name, access)                                                                \
  HOOK(name, 1, access)                                                                    \
  HOOK(name, 2, access)                                                                    \
  HOOK(name, 4, access)                                                                    \
  HOOK(name, 8, access)                                                                    \
  HOOK(name, 16, access)                                                                   \
  extern "C" void __tsan_##name##_range(void* address, size_t size) {                      \
    emulator::Touch(address, size, emulator::Access::access, __builtin_return_address(0)); \
  }
HOOKS(read, kRead)
HOOKS(write, kWrite)

extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void*, void*) {}
// For the guards of static variables.
extern "C" char __tsan_atomic8_load(const char* address, int) {
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
}
