#include "cpu/handlers.h"

#include <algorithm>
#include <atomic>

#include "common/call.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/plan.h"
#include "cpu/read.h"
#include "cpu/update.h"

namespace jtbe::cpu {
namespace {

std::vector<const Kernels*> SupportedKernels() {
  std::vector<const Kernels*> supported;
#ifdef JTBE_HAS_AVX
  __builtin_cpu_init();
  // Every processor with these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) supported.push_back(&avx512::kKernels);
    supported.push_back(&avx2::kKernels);
  }
#endif
#ifdef JTBE_HAS_NEON
  supported.push_back(&neon::kKernels);
#endif
  supported.push_back(&baseline::kKernels);
  return supported;
}

std::atomic<const Kernels*> selected_kernels = SupportedKernels().front();
std::atomic<void (*)(const std::string&)> warning_sink = nullptr;

void CheckInput(const Call& call, const Plan& plan, const Threads& threads) {
  if (call.bounds == Bounds::kIgnore && !call.faults) return;
  for (const Fault& fault : plan.FindFaults(threads)) {
    if (call.bounds == Bounds::kError) throw std::invalid_argument(call.Describe(fault));
    const auto sink = warning_sink.load();
    if (call.bounds == Bounds::kWarn && sink &&
        ShouldWarn(fault.kind, Label(call.labels, fault.label))) {
      sink(call.Describe(fault));
    }
  }
}

void Run(ffi::ThreadPool pool, Call& call) {
  const Kernels& kernels = *selected_kernels;
  const Plan plan(call, pool);
  const Threads threads(pool, plan.cost());
  CheckInput(call, plan, threads);
  if (SumsRows(call.op)) return Update(call, plan, kernels, threads);
  *call.token = 0.0f;
  if (call.op == Op::kLookup) return Lookup(call, plan, kernels.read, threads);
  WeightGrad(call, plan, kernels.read, threads);
}

ffi::Error HandleFill(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    const FillCall call({args, results});
    AdviseHugePages(call.data, call.bytes);
    // Several huge pages a task, so that threads seldom fault on the same one.
    constexpr int64_t kTaskBytes = 8 << 20;
    const Threads threads(pool, call.bytes / 4);
    if (call.num_fills == 0) return Zero(threads, call.data, call.bytes, kTaskBytes);
    const FillTarget& target = call.target;
    const int64_t step = CeilDiv<int64_t>(kTaskBytes / 4, target.dim);
    threads.For(CeilDiv<int64_t>(target.rows, step), [&](int64_t i) {
      const auto end = static_cast<int32_t>(Min<int64_t>((i + 1) * step, target.rows));
      selected_kernels.load()->read.fill(call.fills, call.num_fills, target,
                                         {static_cast<int32_t>(i * step), end});
    });
  });
}

ffi::Error HandleMove(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    constexpr int64_t kTaskRows = 1024;
    for (const Move& move : ReadMoves(args, results)) {
      // A row costs a cache line or two, however narrow it is.
      const Threads threads(pool, move.count * (move.row_bytes / 4 + 32));
      threads.For(CeilDiv(move.count, kTaskRows), [&](int64_t task) {
        for (int64_t i = task * kTaskRows; i < Min((task + 1) * kTaskRows, move.count); ++i) {
          const int64_t next = Min(i + 32, move.count - 1);
          if (move.IsWithin(next)) Fetch(move.To(next)), Fetch(move.From(next));
          if (move.IsWithin(i)) memcpy(move.To(i), move.From(i), move.row_bytes);
        }
      });
    }
  });
}

template <Op kOp>
constexpr auto kHandle = HandleCall<kOp, ffi::ThreadPool, Run>;
auto Bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuLookup, kHandle<Op::kLookup>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuWeightGrad, kHandle<Op::kWeightGrad>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuUpdate, kHandle<Op::kUpdate>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuNorm, kHandle<Op::kNorm>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuFill, HandleFill, Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuMove, HandleMove, Bind().RemainingArgs().RemainingRets());

std::vector<std::string> InstructionSets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : SupportedKernels()) names.push_back(kernels->name);
  return names;
}

void SelectInstructionSet(const std::string& name) {
  for (const Kernels* kernels : SupportedKernels()) {
    if (kernels->name == name) return selected_kernels.store(kernels);
  }
  throw std::invalid_argument("this processor does not run " + name);
}

void SetWarningSink(void (*sink)(const std::string&)) { warning_sink = sink; }

}  // namespace jtbe::cpu
