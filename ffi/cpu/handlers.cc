#include "cpu/handlers.h"

#include <algorithm>
#include <atomic>

#include "common/call.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/plan.h"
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

// Copies each position's row from wherever it lives. A CPU has one memory, so its caches are there
// to test programs, and get no kernels of their own.
void GatherCachedRows(Span& span) {
  thread_local Scratch<char> data_scratch, scale_scratch;
  thread_local Scratch<int32_t> id_scratch, step_scratch;
  const int32_t count = span.live.size();
  const int64_t row_bytes = span.table.row_bytes, scale_bytes = ScaleBytes(span.table.format);
  Storage rows = span.table;
  rows.data = data_scratch.Reserve(count * row_bytes);
  rows.scales = scale_scratch.Reserve(count * scale_bytes);
  int32_t* ids = id_scratch.Reserve(count);
  int32_t* prev_iter = span.prev_iter ? step_scratch.Reserve(count) : nullptr;
  for (int32_t i = 0; i < count; ++i) {
    const int32_t id = span.ids[span.live.begin + i];
    ids[i] = span.Holds(id) ? i : id == kPadding ? kPadding : kPruned;
    if (ids[i] < 0) continue;
    const int32_t place = span.PlaceOf(id);
    memcpy(rows.Row(i), span.At(place).data, row_bytes);
    if (scale_bytes > 0) memcpy(rows.From(i).scales, span.At(place).scales, scale_bytes);
    if (prev_iter) prev_iter[i] = *span.PrevIter(place);
  }
  span.ids = ids - span.live.begin;
  span.table = rows;
  span.prev_iter = prev_iter;
  span.rows = count;
}

// A piece's span as the kernels take it: with a remap or a cache folded into the ids, and a decay
// into the weights. Valid until this thread's next.
Span Prepared(const Call& call, const Piece& piece) {
  thread_local Scratch<int32_t> id_scratch;
  thread_local Scratch<float> weight_scratch;
  Span span = *piece.span;
  if (call.op == Op::kWeightGrad) span.weights = nullptr;
  if (!span.remap && !span.prev_iter && !span.tags) return span;
  const Range positions = span.live = piece.positions();
  if (span.tags) GatherCachedRows(span);
  if (span.remap) {
    int32_t* ids = id_scratch.Reserve(positions.size()) - positions.begin;
    for (int32_t p = positions.begin; p < positions.end; ++p) ids[p] = span.Remapped(span.ids[p]);
    span.ids = ids;
    span.rows = span.stored_rows;
  }
  if (!span.prev_iter) return span;
  const Hyper hyper = call.hyper[span.table_index];
  float* weights = weight_scratch.Reserve(positions.size()) - positions.begin;
  // Two loops, so that the first has many loads in flight.
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    weights[p] = BitCast<float>(span.Holds(span.ids[p]) ? span.prev_iter[span.ids[p]] : 0);
  }
  for (int32_t p = positions.begin; p < positions.end; ++p) {
    const float missed = MissedDecay(hyper, BitCast<int32_t>(weights[p]));
    weights[p] = span.weights ? missed * span.weights[p] : missed;
  }
  span.weights = weights;
  return span;
}

void Zero(const Threads& threads, void* data, int64_t bytes, int64_t task_bytes) {
  threads.For(CeilDiv(bytes, task_bytes), [&](int64_t i) {
    memset(static_cast<char*>(data) + i * task_bytes, 0, Min(task_bytes, bytes - i * task_bytes));
  });
}

void Run(ffi::ThreadPool pool, Call& call) {
  const Kernels& kernels = *selected_kernels;
  const Plan plan(call, pool);
  const Threads threads(pool, plan.cost());
  CheckInput(call, plan, threads);
  if (SumsRows(call.op)) return Update(call, plan, kernels, threads);

  *call.token = 0.0f;
  // In a wide output every piece writes to every page, so all threads would wait on the same fault.
  std::vector<char*> pages;
  for (const Part& part : call.parts) {
    if (call.op == Op::kLookup) {
      const std::span<char> huge = AdviseHugePages(part.data, part.data_size * sizeof(float));
      for (size_t i = 0; i < huge.size(); i += kHugePage) pages.push_back(&huge[i]);
    } else {
      Zero(threads, part.weight_grads, int64_t{part.shards} * part.capacity * sizeof(float),
           1 << 18);
    }
  }
  threads.For(pages.size() + plan.pieces().size(), [&](size_t i) {
    if (i < pages.size()) return FaultIn(pages[i]);
    const Piece& piece = plan.pieces()[i - pages.size()];
    const Span span = Prepared(call, piece);
    if (call.op == Op::kLookup) return kernels.read.lookup(span, piece.bags);
    kernels.read.weight_grad(span, piece.bags, call.hyper[span.table_index].max_gradient);
  });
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
