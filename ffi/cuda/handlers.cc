// The host's side of each call. It launches the same kernels for the same shapes, and never
// allocates device memory or waits, so that XLA can capture a call in a CUDA graph.
#include "cuda/handlers.h"

#include <cstring>

#include "common/array_calls.h"
#include "common/call.h"
#include "common/exchange_calls.h"
#include "common/index_call.h"
#include "cuda/index_space.h"
#include "cuda/initialize.h"
#include "cuda/launchers.h"
#include "cuda/mailbox.h"
#include "cuda/sort.h"
#include "cuda/sort_space.h"
#include "cuda/status.h"
#include "cuda/workspace.h"

namespace jtbe::cuda {
namespace {

bool IsAligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

void RequireRoom(std::span<char> workspace, int64_t bytes) {
  Require(std::ssize(workspace) >= bytes && IsAligned(workspace.data()),
          "the workspace is too small or misaligned");
}

// Copies some structs into the words of an upload, from a byte on.
template <class T>
void Put(std::vector<uint64_t>& words, int64_t offset, const std::vector<T>& items) {
  if (items.empty()) return;
  std::memcpy(reinterpret_cast<char*>(words.data()) + offset, items.data(),
              items.size() * sizeof(T));
}

CallSizes SizesOf(const Call& call) {
  CallSizes sizes{};
  sizes.segments = call.in.num_segments;
  sizes.stacks = call.in.num_stacks;
  sizes.id_batches = call.in.num_id_batches;
  sizes.offsets = call.num_offsets;
  for (const Stack& stack : call.stacks)
    sizes.widest_dim = Max<int64_t>(sizes.widest_dim, stack.dim);
  sizes.tables = SumsRows(call.op) ? call.in.num_tables : 0;
  sizes.entries = call.num_entries;
  return sizes;
}

// Lays out the workspace of one call, and launches its kernels.
class Runner {
 public:
  Runner(cudaStream_t stream, const Call& call)
      : stream_(stream),
        call_(call),
        tuning_(CurrentTuning()),
        sizes_(SizesOf(call)),
        layout_(sizes_, tuning_) {
    int64_t rows = 0;
    for (const Stack& stack : call.TableStacks()) rows += stack.rows;
    CheckBuffers(rows);
    // The last table's padding takes the key after the last row.
    work_.max_key = static_cast<uint32_t>(Max<int64_t>(rows, 1));
    work_.chunk_limit = ChunkLimitOf(sizes_, tuning_);

    work_.in = call.in;
    work_.tuning = tuning_;
    work_.op = call.op;
    work_.bounds = call.bounds;
    work_.first_label = InternLabels(call.labels);
    work_.mailbox = OpenMailbox();
    work_.token = call.token;
    work_.error_counts = call.error_counts;
    work_.squares = call.squares;
    work_.gradients = call.gradients;
    work_.hyper = call.hyper;
    work_.route = call.route;
    work_.columns = call.columns;
    PlaceArrays();
    PlacePartials();
  }

  void Run() {
    LaunchPrepare(stream_, work_, WordsToUpload(), call_.id_batches);
    if (call_.op == Op::kRoute) return RouteIds();
    if (SumsRows(call_.op)) {
      LaunchExpand(stream_, work_, call_.num_ids / kThreads + sizes_.segments);
    } else {
      Read();
    }
    if (call_.bounds == Bounds::kError) WaitForBoundsCheck();
    if (sizes_.entries > 0) SortAndStep();
    if (call_.lists_gradients) LaunchClearSpareSums(stream_, work_, call_.stacks[0].dim);
  }

  // Runs a call on dynamic tables, whose IndexSpace takes the room of the partial sums.
  void RunOnIndex(const IndexCall& call) const {
    const int64_t claimed_ids = call.op == Op::kClaim ? call.num_ids : -1;
    const IndexSpace space(sizes_, claimed_ids);
    RequireRoom(call.workspace, layout_.partials + space.end);
    LaunchPrepare(stream_, work_, WordsToUpload(), call.id_batches);

    std::vector<uint64_t> words(CeilDiv<int64_t>(space.uploaded, sizeof(uint64_t)));
    Put(words, space.indexes, call.indexes);
    Put(words, space.raw_batches, call.raw_batches);
    LaunchUpload(stream_, words, At<uint64_t>(layout_.partials));
    IndexOperands index = call.index;
    index.indexes = At<Index>(layout_.partials + space.indexes);
    index.raw = At<RawBatch>(layout_.partials + space.raw_batches);

    const int64_t tiles = Max(call.num_ids, call.num_offsets) / kThreads + sizes_.segments;
    if (call.op == Op::kFind) return LaunchFind(stream_, work_, index, tiles);
    if (call.op != Op::kClaim) return LaunchReadAbsent(stream_, work_, index, tiles);
    LaunchClaim(stream_, work_, index, tiles, call.num_ids, call.num_groups,
                At<char>(layout_.partials + space.claim));
  }

 private:
  template <class T>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(call_.workspace.data() + offset);
  }

  // Checks what the CUDA kernels need beyond what Call has checked for every backend.
  void CheckBuffers(int64_t rows) const {
    RequireRoom(call_.workspace, layout_.end);
    for (const Stack& stack : call_.stacks) {
      Require(IsAligned(stack.weights.data) && IsAligned(stack.weights.scales) &&
                  std::all_of(stack.slots, stack.slots + kMaxSlots, IsAligned),
              "a stack is misaligned");
    }
    Require(!SumsRows(call_.op) || rows <= UINT32_MAX, "too many rows for one update");
    Require(call_.op != Op::kNorm || call_.lists_gradients || call_.num_squares == sizes_.entries,
            "there must be one square per entry");
    Require(IsAligned(call_.gradients.sums), "the rows' sums are misaligned");
  }

  void PlaceArrays() {
    work_.status = At<Status>(layout_.status);
    work_.id_batches = At<IdBatch>(layout_.id_batches);
    work_.in.id_batches = work_.id_batches;
    work_.in.stacks = At<Stack>(layout_.stacks);
    work_.id_batch_states = At<IdBatchState>(layout_.id_batch_states);
    work_.findings = At<int32_t>(layout_.findings);
    work_.repaired = At<int32_t>(layout_.repaired);
    work_.spans = At<Span>(layout_.spans);
    work_.span_shares = At<SpanShare>(layout_.span_shares);
    work_.table_shares = At<TableShare>(layout_.table_shares);
    work_.capacity = static_cast<int32_t>(sizes_.entries);
    work_.keys = At<uint32_t>(layout_.pairs[0]);
    work_.order = At<uint32_t>(layout_.pairs[1]);
    work_.sources = At<Source>(layout_.sources);
    work_.lengths = At<int32_t>(layout_.lengths);
  }

  // Gives partial sums the rest of the workspace. AssignTiles checks that it is enough.
  void PlacePartials() {
    if (call_.op == Op::kRoute || TakesRawIds(call_.op)) return;
    const int64_t bytes = std::ssize(call_.workspace) - layout_.partials;
    work_.partials = At<float>(layout_.partials);
    if (SumsRows(call_.op)) {
      work_.partial_floats = bytes / sizeof(float);
      work_.tickets = At<Ticket>(layout_.stretch_tickets);
      work_.num_tickets = StretchTicketsOf(sizes_, tuning_);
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

  // Returns the start of the workspace, as the kernels must find it.
  std::vector<uint64_t> WordsToUpload() const {
    std::vector<IdBatchState> states;
    int32_t offsets = 0;
    for (const IdBatch& id_batch : call_.id_batches) {
      states.push_back({id_batch.offsets, offsets, 0});
      if (id_batch.offsets) offsets += id_batch.shards * (id_batch.bags + 1);
    }
    std::vector<uint64_t> words(CeilDiv<int64_t>(layout_.uploaded, sizeof(uint64_t)));
    Put(words, layout_.stacks, call_.stacks);
    Put(words, layout_.id_batches, call_.id_batches);
    Put(words, layout_.id_batch_states, states);
    return words;
  }

  // Launches one lookup, or one weights' gradient, for each Reader that the stacks need.
  void Read() const {
    int64_t data = 0;
    for (const IdBatch& id_batch : call_.id_batches) data += id_batch.data_size;
    // The grid is sized for four columns per thread, of the bags and of all the windows that the
    // workspace has room for.
    const int64_t window_tiles = work_.partial_floats / 2 / (4 * kThreads);
    const int64_t tiles = data / (4 * kThreads) + window_tiles + sizes_.segments;
    if (call_.op == Op::kWeightGrad && work_.num_tickets > 0) LaunchLengths(stream_, work_, tiles);
    std::vector<Reader> launched;
    for (const Stack& stack : call_.TableStacks()) {
      const bool extras = stack.remap || stack.tags || stack.decays;
      const Reader reader(stack.weights.format, extras);
      if (std::count(launched.begin(), launched.end(), reader) > 0) continue;
      launched.push_back(reader);
      if (call_.op == Op::kLookup) {
        LaunchLookup(stream_, work_, reader, tiles);
      } else {
        LaunchWeightGrad(stream_, work_, reader, tiles);
      }
    }
  }

  // Waits for the kernels so far, and throws if they have found bad input.
  void WaitForBoundsCheck() const {
    ErrorWord word = 0;
    Check(cudaMemcpyAsync(&word, &work_.status->first_error, sizeof word, cudaMemcpyDeviceToHost,
                          stream_),
          "reading the bounds check");
    Check(cudaStreamSynchronize(stream_), "waiting for the bounds check");
    if (word != 0) throw std::invalid_argument(Describe(word));
  }

  void SortEntries(uint32_t largest_key) {
    const Pairs spare{At<uint32_t>(layout_.pairs[2]), At<uint32_t>(layout_.pairs[3])};
    const Pairs sorted = Sort(stream_, {work_.keys, work_.order}, spare, work_.capacity,
                              BitWidth(largest_key), At<char>(layout_.sort));
    work_.keys = sorted.keys;
    work_.order = sorted.values;
  }

  void RouteIds() {
    const Route& route = call_.route;
    const int64_t items = Max<int64_t>(route.size, route.partitions * int64_t{route.slots});
    const int64_t tiles = items / kThreads + sizes_.segments;
    LaunchLocate(stream_, work_, tiles);
    if (route.Reorders() && route.size > 0) SortEntries(route.partitions);
    LaunchQueue(stream_, work_, tiles);
  }

  void SortAndStep() {
    SortEntries(work_.max_key);
    int tile = ChunkTiling::kMaxEntries;
    for (const Stack& stack : call_.stacks) {
      tile = Min(tile, ChunkTiling(stack.dim, work_.chunk_limit).entries());
    }
    const int64_t tiles = sizes_.entries / tile + Min(sizes_.tables, sizes_.segments);
    if (call_.op == Op::kNorm) return LaunchNorm(stream_, work_, tiles);
    if (call_.is_column_shard) return LaunchColumnStep(stream_, work_, tiles);
    const auto stacks = call_.TableStacks();
    const size_t general = std::count_if(stacks.begin(), stacks.end(), NeedsGeneralStep);
    if (general < stacks.size()) LaunchPlainStep(stream_, work_, tiles);
    if (general > 0) LaunchGeneralStep(stream_, work_, tiles);
  }

  const cudaStream_t stream_;
  const Call& call_;
  const Tuning tuning_;
  const CallSizes sizes_;
  const Workspace layout_;
  Work work_{};
};

void RunChecked(cudaStream_t stream, Call& call) { Runner(stream, call).Run(); }

void Run(cudaStream_t stream, Call& call) {
  Require(call.bounds != Bounds::kError, "bounds=\"error\" needs a checked handler");
  RunChecked(stream, call);
}

void RunOnIndex(cudaStream_t stream, IndexCall& call) { Runner(stream, call).RunOnIndex(call); }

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

void RunDeduplicate(cudaStream_t stream, const DeduplicateCall& call) {
  RequireRoom(call.workspace, SortingBytes(call.work.size));
  LaunchDeduplicate(stream, call.work, call.workspace.data());
}

void RunAdmit(cudaStream_t stream, const AdmitCall& call) {
  RequireRoom(call.workspace, SortingBytes(call.work.size));
  LaunchAdmit(stream, call.work, call.workspace.data());
}

// The workspace takes the list of buffers.
void RunCopyBlocks(cudaStream_t stream, const CopyBlocksCall& call) {
  const size_t bytes = call.buffers.size() * sizeof(FloatBuffer);
  RequireRoom(call.workspace, bytes);
  std::vector<uint64_t> words(bytes / sizeof(uint64_t));
  std::memcpy(words.data(), call.buffers.data(), bytes);
  LaunchUpload(stream, words, reinterpret_cast<uint64_t*>(call.workspace.data()));
  BlockCopies work = call.work;
  work.buffers = reinterpret_cast<const FloatBuffer*>(call.workspace.data());
  LaunchCopyBlocks(stream, work, call.target_size, OpenMailbox());
}

// error counts, taken, step, a counter for each kind of bounds error -> step, counters
ffi::Error HandleCount(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets results) {
  return Guarded([&] {
    Buffers buffers(args, results);
    Count count{};
    count.error_counts = *buffers.Rows<int32_t[kBoundsErrorKinds]>(
        ffi::S32, "error counts must be int32 rows", count.tables);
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
constexpr auto kHandle = HandleCall<Call, kOp, cudaStream_t, Run>;
template <Op kOp>
constexpr auto kHandleOnIndex = HandleCall<IndexCall, kOp, cudaStream_t, RunOnIndex>;
template <Op kOp>
constexpr auto kHandleChecked = HandleCall<Call, kOp, cudaStream_t, RunChecked>;
constexpr auto kHandleDeduplicate =
    HandleWithSettings<DeduplicateCall, cudaStream_t, RunDeduplicate>;
constexpr auto kHandleCopyBlocks = HandleWithSettings<CopyBlocksCall, cudaStream_t, RunCopyBlocks>;
constexpr auto kHandleAdmit = HandleWithSettings<AdmitCall, cudaStream_t, RunAdmit>;
auto Bind() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }
constexpr ffi::Traits kGraphSafe = ffi::Traits::kCmdBufferCompatible;

XLA_FFI_DEFINE_HANDLER(kLookup, kHandle<Op::kLookup>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kWeightGrad, kHandle<Op::kWeightGrad>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kUpdate, kHandle<Op::kUpdate>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kNorm, kHandle<Op::kNorm>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kColumnUpdate, kHandle<Op::kColumnUpdate>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kRowGradients, kHandle<Op::kRowGradients>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kRoute, kHandle<Op::kRoute>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kFind, kHandleOnIndex<Op::kFind>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kClaim, kHandleOnIndex<Op::kClaim>, BindCall(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kAddInitial, kHandleOnIndex<Op::kAddInitial>, BindCall(Bind()),
                       {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kInitialGrad, kHandleOnIndex<Op::kInitialGrad>, BindCall(Bind()),
                       {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kDeduplicate, kHandleDeduplicate, BindWithSettings(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kCopyBlocks, kHandleCopyBlocks, BindWithSettings(Bind()), {kGraphSafe});
XLA_FFI_DEFINE_HANDLER(kAdmit, kHandleAdmit, BindWithSettings(Bind()), {kGraphSafe});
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
      {"row_gradients", kRowGradients},
      {"column_update", kColumnUpdate},
      {"route", kRoute},
      {"deduplicate", kDeduplicate},
      {"copy_blocks", kCopyBlocks},
      {"admit", kAdmit},
      {"find", kFind},
      {"claim", kClaim},
      {"add_initial", kAddInitial},
      {"initial_grad", kInitialGrad},
      {"fill", kFill},
      {"move", kMove},
      {"count", kCount},
      {"lookup_checked", kLookupChecked},
      {"update_checked", kUpdateChecked},
  };
  return handlers;
}

XLA_FFI_Handler* Initializer() { return kInitialize; }

int64_t WorkspaceBytes(const CallSizes& sizes) { return Workspace(sizes, CurrentTuning()).end; }

int64_t IndexBytes(const CallSizes& sizes, int64_t claimed_ids) {
  return IndexSpace(sizes, claimed_ids).end;
}

int64_t SortingBytes(int64_t count) { return SortSpace(nullptr, count).bytes(); }

int64_t PartialBytes(const CallSizes& sizes, int64_t entries, int32_t dim) {
  return PartialFloats(entries, dim, ChunkLimitOf(sizes, CurrentTuning())) * sizeof(float);
}

int64_t LongBagBytes(const CallSizes& sizes, int64_t ids, int64_t longest, int32_t dim) {
  const int32_t slice_ids = CurrentTuning().slice_ids;
  if (longest <= slice_ids) return 0;
  // Only a span that is longer than one window has windows. Each such span rounds up both their
  // count and their columns.
  const int64_t windows = ids / slice_ids, spans = Min(sizes.segments, windows);
  return (windows * dim + spans * (dim + 3)) * kWindowColumnBytes;
}

}  // namespace jtbe::cuda
