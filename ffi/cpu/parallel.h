// A parallel loop on XLA's thread pool.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>

#include "common/scalar.h"
#include "xla/ffi/api/ffi.h"

namespace jtbe::cpu {

// As many of the pool's threads as one job is worth.
class Threads {
 public:
  // `cost` is the job's size in floats moved. Waking a thread takes as long as moving some 50,000,
  // so a small job runs inline.
  Threads(xla::ffi::ThreadPool& pool, int64_t cost)
      : pool_(pool),
        cost_(cost),
        count_(cost < 2 * kCostPerThread
                   ? 1
                   : Clamp<int64_t>(pool.num_threads(), 1, cost / kCostPerThread)) {}

  // Returns one thread's share of the job's cost.
  int64_t share() const { return Max<int64_t>(cost_ / count_, 1); }
  // Returns whether the other threads would have to wait for a task of this cost.
  bool IsTooLarge(int64_t cost) const { return count_ > 1 && 2 * cost > share(); }
  // Returns the threads for a loop of this cost within a task. The pool's threads join it as they
  // become idle.
  Threads ForNestedLoop(int64_t cost) const { return {pool_, IsTooLarge(4 * cost) ? cost : 0}; }

  // Calls task(i) for each i in [0, tasks), starting them in order. The caller works too, and waits
  // only for tasks that are running, so a busy pool cannot deadlock it.
  template <class F>
  void For(int64_t tasks, const F& task) const {
    if (count_ == 1 || tasks <= 1) {
      for (int64_t i = 0; i < tasks; ++i) task(i);
      return;
    }
    // The state is shared, because a helper may start after the loop is over. It then finds no
    // task.
    const auto loop = std::make_shared<Loop>(tasks, Min(count_, tasks) - 1);
    Work(loop, &pool_, &task);
    // The last task is usually about to end, and sleeping would take longer.
    for (int spins = 0; spins < kSpins && loop->done != tasks; ++spins) {
    }
    std::unique_lock lock(loop->mutex);
    loop->finished.wait(lock, [&] { return loop->done == tasks; });
    if (loop->error) std::rethrow_exception(loop->error);
  }

 private:
  static constexpr int64_t kCostPerThread = 1 << 17;
  static constexpr int kSpins = 200'000;

  struct Loop {
    Loop(int64_t tasks, int64_t helpers) : tasks(tasks), helpers(helpers) {}
    const int64_t tasks;
    std::atomic<int64_t> helpers;  // The threads that are still to be woken.
    std::atomic<int64_t> next{0};
    alignas(64) std::atomic<int64_t> done{0};
    std::mutex mutex;
    std::condition_variable finished;
    std::exception_ptr error;
  };

  // Runs tasks until none is left to start. `pool` and `task` are valid only while some task is
  // unfinished.
  template <class F>
  static void Work(const std::shared_ptr<Loop>& loop, xla::ffi::ThreadPool* pool, const F* task) {
    // Each thread wakes a few more, since one thread would take long to wake them all.
    int wakes = 3;
    for (int64_t i = loop->next++; i < loop->tasks; i = loop->next++) {
      try {
        for (; wakes > 0; --wakes) {
          if (loop->helpers-- > 0) pool->Schedule([loop, pool, task] { Work(loop, pool, task); });
        }
        (*task)(i);
      } catch (...) {
        const std::lock_guard lock(loop->mutex);
        loop->error = std::current_exception();
      }
      if (++loop->done == loop->tasks) {
        const std::lock_guard lock(loop->mutex);
        loop->finished.notify_one();
      }
    }
  }

  xla::ffi::ThreadPool& pool_;
  const int64_t cost_;
  const int64_t count_;
};

// Zeroes a buffer, in tasks of `task_bytes` each.
inline void ZeroBytes(const Threads& threads, void* data, int64_t bytes, int64_t task_bytes) {
  threads.For(CeilDiv(bytes, task_bytes), [&](int64_t i) {
    memset(static_cast<char*>(data) + i * task_bytes, 0, Min(task_bytes, bytes - i * task_bytes));
  });
}

}  // namespace jtbe::cpu
