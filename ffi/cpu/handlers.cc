#include "cpu/handlers.h"

#include <algorithm>
#include <atomic>

#include "common/array_calls.h"
#include "common/call.h"
#include "cpu/exchange.h"
#include "cpu/index.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/read.h"
#include "cpu/update.h"
#include "cpu/work_list.h"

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

void Warn(const Call& call, const BoundsError& error) {
  const auto sink = warning_sink.load();
  if (sink && ShouldWarn(error.kind, Label(call.labels, error.label))) sink(call.Describe(error));
}

// Counts bad ids and offsets, and throws or warns as the call's bounds mode asks.
void CheckInput(const Call& call, const WorkList& work, const Threads& threads) {
  if (call.bounds == Bounds::kIgnore && !call.error_counts) return;
  for (const BoundsError& error : work.FindBoundsErrors(threads)) {
    if (call.bounds == Bounds::kError) throw std::invalid_argument(call.Describe(error));
    if (call.bounds == Bounds::kWarn) Warn(call, error);
  }
}

void Run(ffi::ThreadPool pool, Call& call) {
  const Kernels& kernels = *selected_kernels;
  const WorkList work(call, pool);
  const Threads threads(pool, work.cost());
  CheckInput(call, work, threads);
  if (call.op == Op::kRoute) return RouteIds(call, work, threads);
  if (SumsRows(call.op)) {
    Update(call, work, kernels, threads);
    return;
  }
  *call.token = 0.0f;
  if (call.op == Op::kLookup) {
    Lookup(call, work, kernels.read, threads);
  } else {
    WeightGrad(call, work, kernels.read, threads);
  }
}

void RunOnIndex(ffi::ThreadPool pool, IndexCall& call) {
  const IndexKernels& kernels = selected_kernels.load()->index;
  const WorkList work(call, pool);
  *call.token = 0.0f;
  if (call.op == Op::kFind) return FindRows(call, work, kernels, Threads(pool, work.cost()));
  if (call.op != Op::kClaim) return ReadAbsent(call, work, kernels, Threads(pool, work.cost()));
  ClaimRows(call, work, kernels, Threads(pool, work.cost()));
  for (int32_t table = 0; table < call.in.num_tables; ++table) {
    const int32_t* counters = call.index.counters + int64_t{table} * kIndexCounters;
    if (counters[static_cast<int>(IndexCounter::kRefused)] > 0) Warn(call, {kRefusedIds, table, 0});
  }
}

// Sets so many bytes of a fill's result to its values, from `first` on.
void SetToValues(const FillCall& call, int64_t first, int64_t bytes) {
  if (std::ssize(call.values) == call.bytes) {
    memcpy(call.data + first, call.values.data() + first, bytes);
    return;
  }
  // A block of whole elements is copied again and again, which is fast for any size of element.
  constexpr int64_t kBlockBytes = 4096;
  char block[kBlockBytes];
  for (int64_t i = 0; i < kBlockBytes; ++i) block[i] = call.values[i & (call.values.size() - 1)];
  for (int64_t at = 0; at < bytes; at += kBlockBytes) {
    memcpy(call.data + first + at, block, Min(kBlockBytes, bytes - at));
  }
}

ffi::Error HandleFill(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    const FillCall call({args, results});
    AdviseHugePages(call.data, call.bytes);
    // A task takes several huge pages, so that threads seldom wait for the same page fault.
    constexpr int64_t kTaskBytes = 8 << 20;
    const Threads threads(pool, call.bytes / 4);
    if (call.num_fills == 0) {
      return threads.For(CeilDiv(call.bytes, kTaskBytes), [&](int64_t i) {
        SetToValues(call, i * kTaskBytes, Min(kTaskBytes, call.bytes - i * kTaskBytes));
      });
    }
    const FillTarget& target = call.target;
    const int64_t task_rows = CeilDiv<int64_t>(kTaskBytes / 4, target.dim);
    threads.For(CeilDiv<int64_t>(target.rows, task_rows), [&](int64_t i) {
      const auto end = static_cast<int32_t>(Min<int64_t>((i + 1) * task_rows, target.rows));
      selected_kernels.load()->read.fill(call.fills, call.num_fills, target,
                                         {static_cast<int32_t>(i * task_rows), end});
    });
  });
}

ffi::Error HandleMove(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] { MoveRows(pool, ReadMoves(args, results)); });
}

void RunCopyBlocks(ffi::ThreadPool pool, const CopyBlocksCall& call) {
  CopyBlocks(pool, call, selected_kernels.load()->read);
}

template <class Decoded, auto kRun>
constexpr auto kHandleWithSettings = HandleWithSettings<Decoded, ffi::ThreadPool, kRun>;
constexpr auto kHandleDeduplicate = kHandleWithSettings<DeduplicateCall, Deduplicate>;
constexpr auto kHandleCopyBlocks = kHandleWithSettings<CopyBlocksCall, RunCopyBlocks>;
constexpr auto kHandleAdmit = kHandleWithSettings<AdmitCall, Admit>;
template <Op kOp>
constexpr auto kHandle = HandleCall<Call, kOp, ffi::ThreadPool, Run>;
template <Op kOp>
constexpr auto kHandleOnIndex = HandleCall<IndexCall, kOp, ffi::ThreadPool, RunOnIndex>;
auto Bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

XLA_FFI_DEFINE_HANDLER(kLookup, kHandle<Op::kLookup>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kWeightGrad, kHandle<Op::kWeightGrad>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kUpdate, kHandle<Op::kUpdate>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kColumnUpdate, kHandle<Op::kColumnUpdate>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kNorm, kHandle<Op::kNorm>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kRowGradients, kHandle<Op::kRowGradients>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kRoute, kHandle<Op::kRoute>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kFind, kHandleOnIndex<Op::kFind>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kClaim, kHandleOnIndex<Op::kClaim>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kAddInitial, kHandleOnIndex<Op::kAddInitial>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kInitialGrad, kHandleOnIndex<Op::kInitialGrad>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kFill, HandleFill, Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kMove, HandleMove, Bind().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER(kDeduplicate, kHandleDeduplicate, BindWithSettings(Bind()));
XLA_FFI_DEFINE_HANDLER(kCopyBlocks, kHandleCopyBlocks, BindWithSettings(Bind()));
XLA_FFI_DEFINE_HANDLER(kAdmit, kHandleAdmit, BindWithSettings(Bind()));

}  // namespace

const std::map<std::string_view, XLA_FFI_Handler*>& Handlers() {
  static const std::map<std::string_view, XLA_FFI_Handler*> handlers = {
      {"lookup", kLookup},
      {"weight_grad", kWeightGrad},
      {"update", kUpdate},
      {"column_update", kColumnUpdate},
      {"norm", kNorm},
      {"row_gradients", kRowGradients},
      {"route", kRoute},
      {"fill", kFill},
      {"move", kMove},
      {"deduplicate", kDeduplicate},
      {"copy_blocks", kCopyBlocks},
      {"admit", kAdmit},
      {"find", kFind},
      {"claim", kClaim},
      {"add_initial", kAddInitial},
      {"initial_grad", kInitialGrad},
  };
  return handlers;
}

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
