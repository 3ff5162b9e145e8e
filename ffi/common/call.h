// Decodes and checks the calls that take ids, for every backend. It runs on the host, and reads
// shapes and attributes but never contents. jtbe/_src/kernels/ffi_backend.py builds the calls.
//
//   lookup       segments, tables, hyper, stacks, id batches        -> token, workspace, outputs
//   weight_grad  segments, tables, hyper, stacks, id batches        -> token, workspace, gradients
//   update       segments, tables, hyper, token, stacks, id batches -> errors, workspace, stacks
//   norm         segments, tables, hyper, id batches                -> squares, workspace
//   route        segments, tables, remap, id batches
//                  -> rows, workspace, shards, positions, weights, offsets, scales
//
// index_call.h adds the calls on dynamic tables. They have no hyper, and their first result is a
// token.
//
// A column_update is one pass of column_shard.h. It is an update with the known sums and range
// after its token, and the new ones after its workspace. Those, and the route's remap and optional
// results, are empty where they are not needed.
//
// A row_gradients call is a norm of one stack that fills a RowGradients instead. The count comes
// after hyper, and changes in place. The results are sums, workspace, rows, tables and the count.
//
// A stack is its weights, then the scales and remap that it has, then the slots that the call
// needs, and then in an update any stamps of its changes. Under a cache, the same arrays of its
// lines follow, and then its tags. An id batch is its ids, then the offsets, weights and cotangent
// that its flags announce. A call's outputs or cotangents are all float32, all bfloat16 or all
// float16. An update's errors are its counts of bad ids and offsets. The norm's result sums to the
// gradient's squared norm. If it has a number for each id, then each row's is at the entry that
// column_shard.h describes.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/bounds_errors.h"
#include "common/buffers.h"
#include "common/column_shard.h"
#include "common/optimizers.h"
#include "common/route.h"
#include "common/span.h"

namespace jtbe {

struct Attributes {
  ffi::Span<const int32_t> stacks;  // Rows of StackSpec, or for a route one RouteSpec.
  ffi::Span<const int32_t> flags;   // One set of IdBatchFlag bits per id batch.
  Bounds bounds;
  std::string_view labels;  // See bounds_errors.h.
};

// One call's buffers. The constructor throws if their types or shapes do not fit each other.
class Call {
 public:
  Call(Op asked, Buffers buffers, const Attributes& attributes) : Call(asked, attributes) {
    Read(buffers, attributes);
    buffers.Finish();
  }
  Call(const Call&) = delete;

  std::string Describe(const BoundsError& error) const {
    return jtbe::Describe(error.kind, Label(labels, error.label), error.value);
  }

  // Returns the stacks that hold tables. In `stacks`, those that hold caches' lines follow them.
  std::span<const Stack> TableStacks() const { return {stacks.data(), num_table_stacks_}; }

  const Op op;
  const bool is_column_shard;
  const bool lists_gradients;
  const Bounds bounds;
  const std::string_view labels;
  Operands in{};
  std::vector<Stack> stacks;
  std::vector<IdBatch> id_batches;
  int64_t num_ids = 0;
  int64_t num_offsets = 0;
  int64_t num_entries = 0;  // See CallSizes::entries.
  Route route{};
  ColumnPass columns{};
  const Hyper* hyper = nullptr;
  int32_t* error_counts = nullptr;  // An update's result, [tables, kBoundsErrorKinds].
  float* squares = nullptr;         // A norm's result.
  int64_t num_squares = 0;
  RowGradients gradients{};
  // A read's result, whose value means nothing. The update takes it, and so waits for the read.
  float* token = nullptr;
  std::span<char> workspace;

 protected:
  Call(Op asked, const Attributes& attributes)
      : op(asked == Op::kColumnUpdate   ? Op::kUpdate
           : asked == Op::kRowGradients ? Op::kNorm
                                        : asked),
        is_column_shard(asked == Op::kColumnUpdate),
        lists_gradients(asked == Op::kRowGradients),
        bounds(attributes.bounds),
        labels(attributes.labels) {}

  // Reads all the buffers that are listed above.
  void Read(Buffers& buffers, const Attributes& attributes) {
    Require(bounds >= Bounds::kIgnore && bounds <= Bounds::kError, "unknown bounds mode");
    in.num_labels = CountLabels(labels);
    ReadDescriptors(buffers);
    if (op == Op::kRoute) {
      ReadRoute(buffers, attributes.stacks);
    } else if (lists_gradients) {
      ReadStacks(buffers, attributes.stacks);
      ReadRowGradients(buffers);
    } else {
      ReadFirstResults(buffers);
      if (is_column_shard) ReadColumnPass(buffers);
      ReadStacks(buffers, attributes.stacks);
    }
    for (int32_t flags : attributes.flags) ReadIdBatch(buffers, flags);
    Require(op != Op::kRoute || route.size == num_ids, "a queue must have room for every id");
    Require(!is_column_shard || columns.entries == num_entries, "each id must have an entry");
    in.stacks = stacks.data();
    in.id_batches = id_batches.data();
    in.num_stacks = static_cast<int32_t>(stacks.size());
    in.num_id_batches = static_cast<int32_t>(id_batches.size());
  }

 private:
  bool HasArrays() const { return ReadsRows(op) || WritesStacks(op); }

  void ReadDescriptors(Buffers& buffers) {
    in.segments = buffers.Rows<Segment>(ffi::S32, "segments must be int32 rows", in.num_segments);
    in.tables = buffers.Rows<Table>(ffi::S32, "tables must be int32 rows", in.num_tables);
    if (op != Op::kRoute && !TakesRawIds(op)) {
      int32_t hyper_rows = 0;
      hyper = buffers.Rows<Hyper>(ffi::U32, "hyper must be uint32 rows", hyper_rows);
      Require(hyper_rows == in.num_tables, "hyper must have one row per table");
    }
    if (WritesStacks(op)) buffers.Arg(ffi::F32, "the token must be float32");
  }

  // Reads the two results that come before any output or stack.
  void ReadFirstResults(Buffers& buffers) {
    if (op == Op::kUpdate) {
      const ffi::AnyBuffer result = buffers.Result(ffi::S32, "error counts must be int32");
      Require(Size(result) == int64_t{in.num_tables} * kBoundsErrorKinds,
              "error counts must have one row per table");
      error_counts = Data<int32_t>(result);
    } else if (op == Op::kNorm) {
      const ffi::AnyBuffer result = buffers.Result(ffi::F32, "squares must be float32");
      squares = Data<float>(result);
      num_squares = Size(result);
    } else {
      const ffi::AnyBuffer result = buffers.Result(ffi::F32, "the token must be float32");
      Require(Size(result) == 1, "the token must be one number");
      token = Data<float>(result);
    }
    workspace = buffers.Workspace();
  }

  void ReadRowGradients(Buffers& buffers) {
    const ffi::AnyBuffer sums = buffers.Result(ffi::F32, "sums must be float32");
    workspace = buffers.Workspace();
    const auto rows = buffers.Results<int32_t>(ffi::S32, "a list of rows must be int32");
    const auto tables = buffers.Results<int32_t>(ffi::S32, "a list of rows must be int32");
    const auto old_count = buffers.Args<int32_t>(ffi::S32, "a count of rows must be int32");
    const auto count = buffers.Results<int32_t>(ffi::S32, "a count of rows must be int32");
    Require(count.data() == old_count.data(), "a count of rows must alias its result");
    Require(stacks.size() == 1 && count.size() == 1 && tables.size() == rows.size() &&
                Size(sums) == std::ssize(rows) * stacks[0].dim,
            "there must be one stack, one count, and a sum for each row");
    gradients = {count.data(), rows.data(), tables.data(), Data<float>(sums),
                 static_cast<int32_t>(rows.size())};
  }

  void ReadRoute(Buffers& buffers, ffi::Span<const int32_t> words) {
    Require(words.size() * sizeof(int32_t) == sizeof(RouteSpec), "a route takes one RouteSpec");
    memcpy(&route.spec, &words[0], sizeof route.spec);
    const auto remap = buffers.Args<int32_t>(ffi::S32, "a remap must be int32");
    const int64_t local_shards = int64_t{route.spec.owners} * route.spec.row_shards;
    Require(route.spec.owners >= 1 && route.spec.row_shards >= 1 && local_shards <= kMaxDim &&
                Within(route.spec.block_bits, 1, 31) && remap.empty() == (route.spec.kept_rows < 0),
            "a route's placement is out of range");
    route.remap = remap.data();
    route.remap_length = static_cast<int32_t>(remap.size());

    const auto rows = buffers.Results<int32_t>(ffi::S32, "rows must be int32");
    route.rows = rows.data();
    route.size = static_cast<int32_t>(rows.size());
    workspace = buffers.Workspace();
    const auto optional = [&](auto array, size_t size) {
      Require(array.empty() || array.size() == size, "a route's results do not fit each other");
      return array.data();
    };
    for (int32_t** array : {&route.shards, &route.positions}) {
      *array = optional(buffers.Results<int32_t>(ffi::S32, "a queue must be int32"), rows.size());
    }
    route.weights =
        optional(buffers.Results<float>(ffi::F32, "weights must be float32"), rows.size());

    const ffi::AnyBuffer offsets = buffers.Result(ffi::S32, "offsets must be int32");
    const auto shape = offsets.dimensions();
    Require(shape.size() == 2 && (shape[0] == 1 || shape[0] == local_shards) && shape[1] >= 1 &&
                Size(offsets) <= kMaxIds,
            "offsets must be [partitions, slots + 1]");
    route.offsets = Data<int32_t>(offsets);
    route.partitions = static_cast<int32_t>(shape[0]);
    route.slots = static_cast<int32_t>(shape[1] - 1);
    route.scales = optional(buffers.Results<float>(ffi::F32, "scales must be float32"),
                            int64_t{route.SlotGroups()} * route.slots);
  }

  void ReadColumnPass(Buffers& buffers) {
    constexpr const char* kWhat = "a pass's totals must be float32 [count, entries]";
    const ffi::AnyBuffer arrays[] = {buffers.Arg(ffi::F32, kWhat), buffers.Result(ffi::F32, kWhat),
                                     buffers.Arg(ffi::F32, kWhat), buffers.Result(ffi::F32, kWhat)};
    for (const ffi::AnyBuffer& array : arrays) {
      const auto shape = array.dimensions();
      Require(shape.size() == 2 && shape[0] <= kMaxDim && shape[1] >= 1 && shape[1] <= kMaxIds &&
                  shape[1] == arrays[0].dimensions()[1],
              kWhat);
    }
    const auto count = [&](int i) { return static_cast<int32_t>(arrays[i].dimensions()[0]); };
    const auto data = [&](int i) { return count(i) > 0 ? Data<float>(arrays[i]) : nullptr; };
    Require((!data(2) || count(2) == kRangeFields) && (!data(3) || count(3) == kRangeFields),
            kWhat);
    columns = {.sums = data(0),
               .new_sums = data(1),
               .range = data(2),
               .new_range = data(3),
               .known = count(0),
               .measured = count(1),
               .entries = static_cast<int32_t>(arrays[0].dimensions()[1])};
  }

  void ReadStacks(Buffers& buffers, ffi::Span<const int32_t> specs) {
    constexpr size_t kFields = sizeof(StackSpec) / sizeof(int32_t);
    Require(specs.size() % kFields == 0, "stacks must be whole rows");
    num_table_stacks_ = specs.size() / kFields;
    stacks.resize(num_table_stacks_);
    for (size_t i = 0; i < num_table_stacks_; ++i) {
      StackSpec spec;
      memcpy(&spec, &specs[i * kFields], sizeof spec);
      Stack stack = ReadStack(buffers, spec);
      if (spec.sets != 0 && HasArrays()) ReadCache(buffers, spec, stack);
      stacks[i] = stack;
    }
  }

  Stack ReadStack(Buffers& buffers, const StackSpec& spec) {
    Require(spec.rows >= 0 && spec.dim >= 1 && spec.dim <= kMaxDim && spec.remap_length >= 0,
            "a stack's shape is out of range");
    Stack stack{};
    stack.rows = spec.rows;
    stack.ids = spec.rows;
    stack.dim = spec.dim;
    stack.rule = spec.rule;
    stack.bfloat16_slots = spec.bfloat16_slots != 0;
    if (!HasArrays()) return stack;

    stack.weights = ReadWeights(buffers, spec);
    Require(!is_column_shard || !columns.IsLast() || !stack.weights.scales || columns.range,
            "rows with a scale need their range");
    if (spec.remap_length > 0) {
      stack.ids = spec.remap_length;
      stack.remap = static_cast<int32_t*>(ReadArray(buffers, ffi::S32, int64_t{stack.ids} * 4));
    }
    ReadSlots(buffers, stack);
    if (spec.has_stamps && op == Op::kUpdate) {
      stack.changed_at =
          static_cast<uint32_t*>(ReadArray(buffers, ffi::U32, int64_t{spec.rows} * 4));
    }
    return stack;
  }

  // Reads a stack's weights, and their scales if the format keeps those in an array of their own.
  Storage ReadWeights(Buffers& buffers, const StackSpec& spec) {
    const int64_t rows = spec.rows;
    Storage weights{};
    weights.format = spec.format;
    weights.row_bytes = RowBytes(spec.format, spec.dim);
    Require(weights.row_bytes > 0, "unknown format, or a dim that it cannot hold");
    weights.exponent_bits = spec.exponent_bits;
    weights.exponent_bias = spec.exponent_bias;
    Require(spec.format != Format::kPackedFp8 ||
                PackedFloat8::Allows(spec.exponent_bits, spec.exponent_bias),
            "an FP8 format is out of range");
    weights.data =
        static_cast<char*>(ReadArray(buffers, TypeOf(spec.format), rows * weights.row_bytes));
    const int scale_bytes = ScaleBytes(spec.format);
    if (scale_bytes > 0) {
      const ffi::DataType type = spec.format == Format::kFloat8E4m3fn ? ffi::BF16 : ffi::F32;
      weights.scales = static_cast<char*>(ReadArray(buffers, type, rows * scale_bytes));
    }
    return weights;
  }

  // Reads all the slots in an update. A read takes only the stamps of a stack that decays.
  void ReadSlots(Buffers& buffers, Stack& stack) {
    Slots slots{};
    const bool trains = VisitRule(stack.rule, [&]<class Rule>(Rule) {
      slots = Rule::slots();
      stack.decays = kDecays<Rule>;
    });
    if (trains) {
      Require(!IsPacked(stack.weights.format) && !stack.remap,
              "a packed or pruned stack must be frozen");
    } else {
      Require(stack.rule == RuleId::kFrozen && op != Op::kUpdate, "unknown optimizer");
    }
    for (int i = 0; i < kMaxSlots && slots.kind[i] != Slot::kNone; ++i) {
      if (!WritesStacks(op) && !(stack.decays && i == kPrevIter)) continue;
      const Storage storage = SlotStorage(stack, i, slots.kind[i]);
      const ffi::DataType type = slots.kind[i] == Slot::kCount ? ffi::S32 : TypeOf(storage.format);
      stack.slots[i] = ReadArray(buffers, type, int64_t{stack.rows} * storage.row_bytes);
    }
  }

  // Appends the lines of a stack's cache to `stacks`, and reads its tags.
  void ReadCache(Buffers& buffers, StackSpec spec, Stack& stack) {
    Require(spec.sets > 0 && int64_t{spec.sets} * kWays + spec.rows <= INT32_MAX &&
                !IsPacked(spec.format) && !stack.remap,
            "a cache does not fit its stack");
    spec.rows = spec.sets * kWays;
    stack.sets = spec.sets;
    stack.lines = static_cast<int32_t>(stacks.size());
    stacks.push_back(ReadStack(buffers, spec));
    stack.tags = static_cast<FourTags*>(ReadArray(buffers, ffi::S32, int64_t{spec.rows} * 4));
    Require(reinterpret_cast<uintptr_t>(stack.tags) % alignof(FourTags) == 0,
            "a cache's tags are misaligned");
  }

  // Reads one array of a stack. In an update it also takes the result that must alias that array.
  void* ReadArray(Buffers& buffers, ffi::DataType type, int64_t bytes) {
    const ffi::AnyBuffer array = buffers.Arg(type, "an array of a stack has the wrong type");
    Require(static_cast<int64_t>(array.size_bytes()) == bytes, "an array does not fit its stack");
    if (WritesStacks(op)) {
      const ffi::AnyBuffer result = buffers.Result(type, "an array of a stack has the wrong type");
      Require(result.untyped_data() == array.untyped_data() && Size(result) == Size(array),
              "an update's results must alias its stacks");
    }
    return array.untyped_data();
  }

  static bool Has(int32_t flags, IdBatchFlag flag) {
    return (flags & 1 << static_cast<int>(flag)) != 0;
  }

  void ReadIdBatch(Buffers& buffers, int32_t flags) {
    const ffi::AnyBuffer ids =
        buffers.Arg(op == Op::kFind ? ffi::U32 : ffi::S32, "ids must be int32");
    IdBatch id_batch = ReadBags(buffers, ids, Has(flags, IdBatchFlag::kOffsets));
    if (Has(flags, IdBatchFlag::kWeights)) {
      const ffi::AnyBuffer weights = buffers.Arg(ffi::F32, "weights must be float32");
      Require(Size(weights) == Size(ids), "there must be one weight per id");
      id_batch.weights = Data<float>(weights);
    }
    const bool has_cotangent = Has(flags, IdBatchFlag::kCotangent);
    const bool needs_cotangent = op == Op::kWeightGrad || op == Op::kInitialGrad;
    Require(SumsRows(op) || has_cotangent == needs_cotangent, "wrong flags");
    if (op == Op::kLookup || op == Op::kAddInitial || has_cotangent) {
      const ffi::AnyBuffer data = has_cotangent ? buffers.AnyArg() : buffers.AnyResult();
      SetDataFormat(FloatFormat(data));
      id_batch.data = Data<char>(data);
      id_batch.data_size = Size(data);
    }
    id_batch.first_position = static_cast<int32_t>(num_ids - Size(ids));
    if (op == Op::kRoute || (SumsRows(op) && id_batch.data_size > 0)) num_entries += Size(ids);
    if (op == Op::kWeightGrad) {
      const ffi::AnyBuffer grads = buffers.Result(ffi::F32, "a gradient must be float32");
      Require(Size(grads) == Size(ids), "there must be one gradient per id");
      id_batch.weight_grads = Data<float>(grads);
    }
    id_batches.push_back(id_batch);
  }

  // Returns an id batch with only its ids, any offsets, and its shape.
  IdBatch ReadBags(Buffers& buffers, const ffi::AnyBuffer& ids, bool has_offsets) {
    IdBatch id_batch{};
    id_batch.ids = Data<int32_t>(ids);
    int64_t shards = 1, capacity = Size(ids), bags = 0;
    if (has_offsets) {
      const ffi::AnyBuffer offsets = buffers.Arg(ffi::S32, "offsets must be int32");
      const auto shape = offsets.dimensions(), id_shape = ids.dimensions();
      Require(shape.size() >= 1 && id_shape.size() == shape.size() && shape.back() >= 1 &&
                  std::equal(shape.begin(), shape.end() - 1, id_shape.begin()),
              "ids and offsets must share their leading axes");
      shards = Size(offsets) / shape.back();
      capacity = id_shape.back();
      bags = shape.back() - 1;
      id_batch.offsets = Data<int32_t>(offsets);
      num_offsets += Size(offsets);
    }
    num_ids += Size(ids);
    Require(std::max({num_ids, num_offsets, capacity, bags}) <= kMaxIds, "too many ids or bags");
    id_batch.shards = static_cast<int32_t>(shards);
    id_batch.capacity = static_cast<int32_t>(capacity);
    id_batch.bags = static_cast<int32_t>(bags);
    return id_batch;
  }

  // Records the type of an output or a cotangent, which must be that of all the others.
  void SetDataFormat(Format format) {
    Require(!has_data_ || format == in.data_format, "outputs or cotangents must have one type");
    in.data_format = format;
    has_data_ = true;
  }

  size_t num_table_stacks_ = 0;
  bool has_data_ = false;
};

// Adds the buffers and attributes of these calls to a binding that already has its context.
template <class Binding>
auto BindCall(Binding&& binding) {
  return std::forward<Binding>(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<ffi::Span<const int32_t>>("stacks")
      .template Attr<ffi::Span<const int32_t>>("flags")
      .template Attr<int32_t>("bounds")
      .template Attr<std::string_view>("labels");
}

// The function behind BindCall's binding. It decodes the call, then runs kRun(context, call).
template <class Decoded, Op kOp, class Context, void (*kRun)(Context, Decoded&)>
ffi::Error HandleCall(Context context, ffi::RemainingArgs args, ffi::RemainingRets results,
                      ffi::Span<const int32_t> stacks, ffi::Span<const int32_t> flags,
                      int32_t bounds, std::string_view labels) {
  return Guarded([&] {
    Decoded call(kOp, {args, results}, {stacks, flags, Bounds{bounds}, labels});
    kRun(context, call);
  });
}

}  // namespace jtbe
