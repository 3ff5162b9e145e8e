// Huge pages and reusable scratch memory.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <span>
#include <vector>

#include "common/scalar.h"

namespace jtbe::cpu {

inline constexpr int64_t kHugePage = 2 << 20;

// Asks for huge pages for a buffer, and returns the whole ones within it. Call it before the first
// write. Random reads of a table then miss the TLB less, and a fresh output takes one page fault in
// place of 512. It is only advice, so a failure changes nothing.
inline std::span<char> AdviseHugePages([[maybe_unused]] void* data,
                                       [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = CeilDiv<uintptr_t>(address, kHugePage) * kHugePage;
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
    return {reinterpret_cast<char*>(begin), end - begin};
  }
#endif
  return {};
}

// Takes a huge page's page fault now, and writes nothing. A failure changes nothing here either.
inline void FaultIn([[maybe_unused]] char* page) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which headers before Linux 5.14 lack.
  madvise(page, kHugePage, kPopulateWrite);
#endif
}

// An uninitialised array that keeps its memory between calls. Workspace from XLA would be mapped
// and faulted in anew on every step.
template <class T>
class Scratch {
 public:
  // Returns room for `count` items. Any earlier contents may be lost.
  T* Reserve(int64_t count) {
    if (count > capacity_) {
      constexpr int64_t kLine = 64;
      const int64_t capacity = count + count / 4;
      const int64_t bytes = CeilDiv<int64_t>(capacity * sizeof(T), kLine) * kLine;
      capacity_ = 0;
      data_.reset();
      data_.reset(static_cast<T*>(std::aligned_alloc(kLine, bytes)));
      if (!data_) throw std::bad_alloc();
      AdviseHugePages(data_.get(), bytes);
      capacity_ = capacity;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };
  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
};

// Borrows a T from a process-wide pool, which holds as many as were ever in use at once.
template <class T>
class Borrowed {
 public:
  Borrowed() {
    const std::lock_guard lock(pool().mutex);
    if (pool().idle.empty()) {
      // Room is reserved here so that the destructor cannot throw.
      pool().idle.reserve(++pool().size);
      item_ = std::make_unique<T>();
    } else {
      item_ = std::move(pool().idle.back());
      pool().idle.pop_back();
    }
  }
  ~Borrowed() {
    const std::lock_guard lock(pool().mutex);
    pool().idle.push_back(std::move(item_));
  }
  T& operator*() const { return *item_; }

 private:
  struct Pool {
    std::mutex mutex;
    std::vector<std::unique_ptr<T>> idle;
    size_t size = 0;
  };
  static Pool& pool() {
    static Pool* pool = new Pool;  // It is never destroyed, since a call may be running at exit.
    return *pool;
  }

  std::unique_ptr<T> item_;
};

}  // namespace jtbe::cpu
