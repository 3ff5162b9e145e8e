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
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) supported.push_back(&avx512::kKernels);
    supported.push_back(&avx2::kKernels);
  }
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
  const Plan plan(call);
  const Threads threads(pool, plan.cost());
  CheckInput(call, plan, threads);
  if (call.op == Op::kUpdate) return Update(call, plan, kernels, threads);

  *call.token = 0.0f;
  for (const Part& part : call.parts) {
    if (call.op == Op::kLookup) {
      AdviseHugePages(part.data, part.data_size * sizeof(float));
    } else {
      std::fill_n(part.weight_grads, int64_t{part.shards} * part.capacity, 0.0f);
    }
  }
  threads.For(plan.pieces().size(), [&](int64_t i) {
    const auto& [span, bags] = plan.pieces()[i];
    if (call.op == Op::kLookup) return kernels.lookup(*span, bags);
    kernels.weight_grad(*span, bags, call.hyper[span->table_index].max_gradient);
  });
}

ffi::Error HandleFill(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    const FillCall call({args, results});
    const Stack& target = call.target;
    const int64_t size = int64_t{target.rows} * target.dim;
    AdviseHugePages(target.weights, size * sizeof(float));
    // Several huge pages a task, so that threads seldom fault on the same one.
    const int64_t step = CeilDiv(1 << 21, target.dim);
    Threads(pool, size).For(CeilDiv<int64_t>(target.rows, step), [&](int64_t i) {
      const auto end = static_cast<int32_t>(Min<int64_t>((i + 1) * step, target.rows));
      selected_kernels.load()->fill(call.fills, call.num_fills, target,
                                    {static_cast<int32_t>(i * step), end});
    });
  });
}

template <Op kOp>
constexpr auto kHandle = HandleCall<kOp, ffi::ThreadPool, Run>;
auto Bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuLookup, kHandle<Op::kLookup>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuWeightGrad, kHandle<Op::kWeightGrad>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuUpdate, kHandle<Op::kUpdate>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(JtbeCpuFill, HandleFill, Bind().RemainingArgs().RemainingRets());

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
