// Host code only. It launches the same kernels for the same shapes, and never allocates device
// memory or waits, so that XLA can capture a call in a CUDA graph.
#include "cuda/handlers.h"

#include <cstring>

#include "common/call.h"
#include "cuda/initialize.h"
#include "cuda/mailbox.h"
#include "cuda/sort.h"
#include "cuda/status.h"
#include "cuda/work.h"

namespace jtbe::cuda {
namespace {

constexpr int64_t kAlignment = 256;
// Of the columns that WindowColumns counts.
constexpr int64_t kWindowColumnBytes = 2 * sizeof(float) + sizeof(Ticket);

int32_t ChunkLimitOf(const Counts& n, const Tuning& tuning) {
  return ChunkLimit(n.entries, static_cast<int32_t>(n.widest_dim), tuning);
}

int64_t StretchTicketsOf(const Counts& n, const Tuning& tuning) {
  return MostStretchTickets(n.entries, n.tables, ChunkLimitOf(n, tuning), tuning);
}

// Where each array lies in the workspace, in bytes.
struct Workspace {
  Workspace(const Counts& n, const Tuning& tuning) {
    status = Take<Status>(1, 8);
    stacks = Take<Stack>(n.stacks, 8);
    parts = Take<Part>(n.parts, 8);
    part_states = Take<PartState>(n.parts, 8);
    uploaded = end;
    findings = Take<int32_t>(kMaxPrepareBlocks);
    repaired = Take<int32_t>(n.offsets);
    spans = Take<Span>(n.segments);
    span_plans = Take<SpanPlan>(n.segments);
    table_plans = Take<TablePlan>(n.tables);
    for (int64_t& array : pairs) array = Take<uint32_t>(n.entries);
    sources = Take<Source>(n.entries);
    lengths = Take<int32_t>(n.entries);
    sort = Take<char>(n.entries > 0 ? SortScratchBytes(n.entries) : 0);
    stretch_tickets = Take<Ticket>(StretchTicketsOf(n, tuning));
    partials = Take<float>(0);
  }

  template <class T>
  int64_t Take(int64_t count, int64_t alignment = kAlignment) {
    const int64_t begin = CeilDiv(end, alignment) * alignment;
    end = begin + count * static_cast<int64_t>(sizeof(T));
    return begin;
  }

  int64_t end = 0;
  int64_t status, stacks, parts, part_states, uploaded, findings, repaired, spans, span_plans,
      table_plans;
  int64_t pairs[4], sources, lengths, sort, stretch_tickets, partials;
};

bool IsAligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

Counts CountsOf(const Call& call) {
  Counts n{call.in.num_segments, 0, call.in.num_stacks, call.in.num_parts, call.num_offsets, 0, 0};
  for (const Stack& stack : call.stacks) n.widest_dim = Max<int64_t>(n.widest_dim, stack.dim);
  if (SumsRows(call.op)) {
    n.tables = call.in.num_tables;
    for (const Part& part : call.parts) {
      if (part.data_size > 0) n.entries += int64_t{part.shards} * part.capacity;
    }
  }
  return n;
}

class Runner {
 public:
  Runner(cudaStream_t stream, const Call& call)
      : stream_(stream),
        call_(call),
        tuning_(CurrentTuning()),
        counts_(CountsOf(call)),
        layout_(counts_, tuning_) {
    Require(call.workspace_size >= layout_.end && IsAligned(call.workspace),
            "the workspace is too small or misaligned");
    int64_t rows = 0;
    for (const Stack& stack : call.TableStacks()) rows += stack.rows;
    for (const Stack& stack : call.stacks) {
      Require(IsAligned(stack.weights.data) && IsAligned(stack.weights.scales) &&
                  std::all_of(stack.slots, stack.slots + kMaxSlots, IsAligned),
              "a stack is misaligned");
    }
    Require(!SumsRows(call.op) || rows <= UINT32_MAX, "too many rows for one update");
    Require(call.op != Op::kNorm || call.num_squares == counts_.entries,
            "squares must be one an entry");

    work_.in = call.in;
    work_.in.stacks = At<Stack>(layout_.stacks);
    work_.in.parts = work_.parts = At<Part>(layout_.parts);
    work_.tuning = tuning_;
    work_.op = call.op;
    work_.bounds = call.bounds;
    work_.first_label = InternLabels(call.labels);
    work_.mailbox = OpenMailbox();
    work_.token = call.token;
    work_.faults = call.faults;
    work_.squares = call.squares;
    work_.hyper = call.hyper;
    work_.status = At<Status>(layout_.status);
    work_.part_states = At<PartState>(layout_.part_states);
    work_.findings = At<int32_t>(layout_.findings);
    work_.repaired = At<int32_t>(layout_.repaired);
    work_.spans = At<Span>(layout_.spans);
    work_.span_plans = At<SpanPlan>(layout_.span_plans);
    work_.table_plans = At<TablePlan>(layout_.table_plans);
    work_.capacity = static_cast<int32_t>(counts_.entries);
    work_.keys = At<uint32_t>(layout_.pairs[0]);
    work_.order = At<uint32_t>(layout_.pairs[1]);
    work_.sources = At<Source>(layout_.sources);
    work_.lengths = At<int32_t>(layout_.lengths);
    // The last table's padding takes the key after the last row.
    work_.max_key = static_cast<uint32_t>(Max<int64_t>(rows, 1));
    work_.chunk_limit = ChunkLimitOf(counts_, tuning_);
    PlacePartials();
  }

  void Run() {
    LaunchPlan(stream_, work_, WordsToUpload(), call_.parts);
    if (SumsRows(call_.op)) {
      LaunchExpand(stream_, work_, call_.num_ids / kThreads + counts_.segments);
    } else {
      Read();
    }
    if (call_.bounds == Bounds::kError) WaitForFault();
    if (counts_.entries > 0) SortAndStep();
  }

 private:
  template <class T>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(call_.workspace + offset);
  }

  // Partial sums take the rest of the workspace. The planning kernel checks that it is enough.
  void PlacePartials() {
    const int64_t bytes = call_.workspace_size - layout_.partials;
    work_.partials = At<float>(layout_.partials);
    if (SumsRows(call_.op)) {
      work_.partial_floats = bytes / sizeof(float);
      work_.tickets = At<Ticket>(layout_.stretch_tickets);
      work_.num_tickets = StretchTicketsOf(counts_, tuning_);
      return;
    }
    const int64_t columns = bytes / kWindowColumnBytes;
    const bool all_wide = std::all_of(call_.stacks.begin(), call_.stacks.end(), [](const Stack& s) {
      return s.dim % PoolWidth(s.weights.format) == 0;
    });
    work_.partial_floats = 2 * columns;
    work_.tickets = reinterpret_cast<Ticket*>(work_.partials + work_.partial_floats);
    work_.ticket_shift = all_wide ? 2 : 0;
    work_.num_tickets = columns >> work_.ticket_shift;
  }

  std::vector<uint64_t> WordsToUpload() const {
    std::vector<PartState> states;
    int32_t offsets = 0;
    for (const Part& part : call_.parts) {
      states.push_back({part.offsets, offsets, 0});
      if (part.offsets) offsets += part.shards * (part.bags + 1);
    }
    std::vector<uint64_t> words(CeilDiv<int64_t>(layout_.uploaded, sizeof(uint64_t)));
    const auto put = [&](int64_t offset, const auto& items) {
      if (items.empty()) return;
      std::memcpy(reinterpret_cast<char*>(words.data()) + offset, items.data(),
                  items.size() * sizeof items[0]);
    };
    put(layout_.stacks, call_.stacks);
    put(layout_.parts, call_.parts);
    put(layout_.part_states, states);
    return words;
  }

  void Read() const {
    int64_t data = 0;
    for (const Part& part : call_.parts) data += part.data_size;
    // A thread takes four columns of a bag or of a window, where there is room for any windows.
    const int64_t window_tiles = work_.partial_floats / 2 / (4 * kThreads);
    const int64_t tiles = data / (4 * kThreads) + window_tiles + counts_.segments;
    if (call_.op == Op::kWeightGrad && work_.num_tickets > 0) LaunchLengths(stream_, work_, tiles);
    std::vector<Reader> launched;
    for (const Stack& stack : call_.TableStacks()) {
      const bool extras =
          stack.remap || stack.tags || stack.optimizer == Optimizer::kGlobalDecayAdagrad;
      const Reader reader(stack.weights.format, extras);
      if (std::count(launched.begin(), launched.end(), reader) > 0) continue;
      launched.push_back(reader);
      (call_.op == Op::kLookup ? LaunchLookup : LaunchWeightGrad)(stream_, work_, reader, tiles);
    }
  }

  void WaitForFault() const {
    FaultWord word = 0;
    Check(
        cudaMemcpyAsync(&word, &work_.status->fault, sizeof word, cudaMemcpyDeviceToHost, stream_),
        "reading the bounds check");
    Check(cudaStreamSynchronize(stream_), "waiting for the bounds check");
    if (word != 0) throw std::invalid_argument(Describe(word));
  }

  void SortAndStep() {
    const Pairs spare{At<uint32_t>(layout_.pairs[2]), At<uint32_t>(layout_.pairs[3])};
    const Pairs sorted = Sort(stream_, {work_.keys, work_.order}, spare, work_.capacity,
                              BitWidth(work_.max_key), At<char>(layout_.sort));
    work_.keys = sorted.keys;
    work_.order = sorted.values;
    int tile = ChunkTiling::kMaxEntries;
    for (const Stack& stack : call_.stacks)
      tile = Min(tile, ChunkTiling(stack.dim, work_.chunk_limit).entries());
    const int64_t tiles = counts_.entries / tile + Min(counts_.tables, counts_.segments);
    if (call_.op == Op::kNorm) return LaunchNorm(stream_, work_, tiles);
    const auto stacks = call_.TableStacks();
    const size_t narrow = std::count_if(stacks.begin(), stacks.end(), IsNarrow);
    if (narrow < stacks.size()) LaunchPlainStep(stream_, work_, tiles);
    if (narrow > 0) LaunchNarrowStep(stream_, work_, tiles);
  }

  const cudaStream_t stream_;
  const Call& call_;
  const Tuning tuning_;
  const Counts counts_;
  const Workspace layout_;
  Work work_{};
};

void RunChecked(cudaStream_t stream, Call& call) { Runner(stream, call).Run(); }

void Run(cudaStream_t stream, Call& call) {
  Require(call.bounds != Bounds::kError, "bounds=\"error\" needs a checked handler");
  RunChecked(stream, call);
}

ffi::Error HandleFill(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    const FillCall call({args, results});
    Require(call.num_fills > 0, "no fills");
    LaunchFill(stream, call.fills, call.num_fills, call.target);
  });
}

ffi::Error HandleMove(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    for (const Move& move : ReadMoves(args, results)) LaunchMove(stream, move);
  });
}

// faults, taken, step, a counter for each kind of fault -> step, counters
ffi::Error HandleCount(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    Buffers buffers(args, results);
    Count count{};
    count.faults =
        *buffers.Rows<int32_t[kFaultKinds]>(ffi::S32, "faults must be int32 rows", count.tables);
    const ffi::AnyBuffer taken = buffers.Arg(ffi::S32, "taken must be int32");
    Require(Size(taken) == 1, "taken must be one number");
    count.taken = Data<int32_t>(taken);
    const auto counters = [&](int64_t size) {
      const ffi::AnyBuffer old = buffers.Arg(ffi::F32, "counters must be float32");
      const ffi::AnyBuffer result = buffers.Result(ffi::F32, "counters must be float32");
      Require(result.untyped_data() == old.untyped_data() && Size(result) == size * kCounterDigits,
              "counters must fit the tables, and alias their results");
      return Data<float>(result);
    };
    count.step = counters(1);
    for (float*& kind : count.counters) kind = counters(count.tables);
    buffers.Finish();
    LaunchCount(stream, count);
  });
}

ffi::Error HandleInitialize(cudaStream_t stream, ffi::RemainingArgs, ffi::RemainingRets,
                            ffi::Dictionary) {
  return Guarded([&] { Initialize(stream); });
}

template <Op kOp>
constexpr auto kHandle = HandleCall<kOp, cudaStream_t, Run>;
template <Op kOp>
constexpr auto kHandleChecked = HandleCall<kOp, cudaStream_t, RunChecked>;
auto Bind() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }
constexpr ffi::Traits kGraphSafe = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kLookup, kHandle<Op::kLookup>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kWeightGrad, kHandle<Op::kWeightGrad>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kUpdate, kHandle<Op::kUpdate>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kNorm, kHandle<Op::kNorm>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kFill, HandleFill, Bind().RemainingArgs().RemainingRets(), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kMove, HandleMove, Bind().RemainingArgs().RemainingRets(), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kCount, HandleCount, Bind().RemainingArgs().RemainingRets(), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kLookupChecked, kHandleChecked<Op::kLookup>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kUpdateChecked, kHandleChecked<Op::kUpdate>, BindCall(Bind()));
XLA_FFI_DEFINE_HANDLER(kInitialize, HandleInitialize,
                       ffi::Ffi::BindInitialize()
                           .Ctx<ffi::PlatformStream<cudaStream_t>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

}  // namespace

std::span<const NamedHandler> Handlers() {
  static const NamedHandler handlers[] = {
      {"lookup", kLookup},
      {"weight_grad", kWeightGrad},
      {"update", kUpdate},
      {"norm", kNorm},
      {"fill", kFill},
      {"move", kMove},
      {"count", kCount},
      {"lookup_checked", kLookupChecked},
      {"update_checked", kUpdateChecked},
  };
  return handlers;
}

XLA_FFI_Handler* Initializer() { return kInitialize; }

int64_t WorkspaceBytes(const Counts& counts) { return Workspace(counts, CurrentTuning()).end; }

int64_t PartialBytes(const Counts& counts, int64_t entries, int32_t dim) {
  return PartialFloats(entries, dim, ChunkLimitOf(counts, CurrentTuning())) * sizeof(float);
}

int64_t LongBagBytes(const Counts& counts, int64_t ids, int64_t longest, int32_t dim) {
  const int32_t slice_ids = CurrentTuning().slice_ids;
  if (longest <= slice_ids) return 0;
  // Only a span of over one window has any, and each rounds up both its windows and their columns.
  const int64_t windows = ids / slice_ids, spans = Min(counts.segments, windows);
  return (windows * dim + spans * (dim + 3)) * kWindowColumnBytes;
}

}  // namespace jtbe::cuda
