// Decodes and checks the buffers of an FFI call, for every backend. Host only: it reads shapes and
// attributes, never contents. jtbe/_native.py builds the calls.
//
//   lookup       segments, tables, hyper, stacks, parts         -> token, workspace, outputs
//   weight_grad  segments, tables, hyper, stacks, parts         -> token, workspace, gradients
//   update       segments, tables, hyper, token, stacks, parts  -> faults, workspace, stacks
//   norm         segments, tables, hyper, parts                 -> squares, workspace
//   fill         fills                                          -> array
//   move         target rows, source rows, (target, source)...  -> targets
//
// A stack is its weights, then the scales and remap that it has, then the slots that the call
// needs. Under a cache, the same of its lines follow, and then its tags. A part is its ids, then
// the offsets, weights and cotangent that its flags announce. A call's outputs or cotangents are
// all float32, all bfloat16 or all float16. The norm's result is any array whose sum is the
// gradient's squared norm.
#pragma once

#include <algorithm>
#include <exception>
#include <limits>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/descriptors.h"
#include "common/faults.h"
#include "common/optimizers.h"
#include "common/random.h"
#include "xla/ffi/api/ffi.h"

namespace jtbe {

namespace ffi = xla::ffi;

enum PartFlag : int32_t { kHasOffsets = 1, kHasWeights = 2, kHasCotangent = 4 };

// Leaves room to count past the last id without overflow.
inline constexpr int64_t kMaxIds = std::numeric_limits<int32_t>::max() - (1 << 16);
inline constexpr int64_t kMaxDim = 1 << 20;

inline void Require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("jtbe: malformed call: ") + what);
}

// Runs a handler's body. No exception may cross the FFI.
template <class F>
ffi::Error Guarded(F&& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jtbe: out of host memory");
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

// Hands out a call's operands and results in order.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs args, ffi::RemainingRets results) : args_(args), results_(results) {}

  ffi::AnyBuffer AnyArg() {
    Require(next_arg_ < args_.size(), "too few operands");
    return *args_.get<ffi::AnyBuffer>(next_arg_++);
  }
  ffi::AnyBuffer Arg(ffi::DataType type, const char* what) { return Typed(AnyArg(), type, what); }
  ffi::AnyBuffer AnyResult() {
    Require(next_result_ < results_.size(), "too few results");
    return **results_.get<ffi::AnyBuffer>(next_result_++);
  }
  ffi::AnyBuffer Result(ffi::DataType type, const char* what) {
    return Typed(AnyResult(), type, what);
  }
  // An operand whose rows are structs.
  template <class T>
  const T* Rows(ffi::DataType type, const char* what, int32_t& count) {
    const ffi::AnyBuffer buffer = Arg(type, what);
    const auto shape = buffer.dimensions();
    Require(shape.size() == 2 && shape[1] * 4 == sizeof(T) && shape[0] <= kMaxIds, what);
    count = static_cast<int32_t>(shape[0]);
    return static_cast<const T*>(buffer.untyped_data());
  }
  void Finish() const {
    Require(next_arg_ == args_.size() && next_result_ == results_.size(), "too many buffers");
  }

 private:
  static ffi::AnyBuffer Typed(ffi::AnyBuffer buffer, ffi::DataType type, const char* what) {
    Require(buffer.element_type() == type, what);
    return buffer;
  }

  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  size_t next_arg_ = 0;
  size_t next_result_ = 0;
};

template <class T>
T* Data(const ffi::AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}
inline int64_t Size(const ffi::AnyBuffer& buffer) {
  return static_cast<int64_t>(buffer.element_count());
}

// One row of the `stacks` attribute.
struct StackSpec {
  int32_t rows;
  int32_t dim;
  Format format;
  Optimizer optimizer;
  int32_t narrow_slots;
  int32_t remap_length;  // Zero for no remap.
  int32_t exponent_bits;
  int32_t exponent_bias;
  int32_t sets;  // Zero for no cache.
};

inline ffi::DataType TypeOf(Format format) {
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::BF16, ffi::F16, ffi::F8E4M3FN, ffi::S8};
  return IsPacked(format) ? ffi::U8 : kTypes[static_cast<int>(format)];
}

struct Attributes {
  ffi::Span<const int32_t> stacks;
  ffi::Span<const int32_t> flags;  // One a part.
  Bounds bounds;
  std::string_view labels;
};

class Call {
 public:
  Call(Op op, Buffers buffers, const Attributes& attributes)
      : op(op), bounds(attributes.bounds), labels(attributes.labels) {
    Require(bounds >= Bounds::kIgnore && bounds <= Bounds::kError, "unknown bounds mode");
    in.num_labels = CountLabels(labels);
    in.segments = buffers.Rows<Segment>(ffi::S32, "segments must be int32 rows", in.num_segments);
    in.tables = buffers.Rows<Table>(ffi::S32, "tables must be int32 rows", in.num_tables);
    int32_t count = 0;
    hyper = buffers.Rows<Hyper>(ffi::U32, "hyper must be uint32 rows", count);
    Require(count == in.num_tables, "hyper must have a row a table");
    if (op == Op::kUpdate) {
      buffers.Arg(ffi::F32, "the token must be float32");
      const ffi::AnyBuffer result = buffers.Result(ffi::S32, "faults must be int32");
      Require(Size(result) == int64_t{in.num_tables} * kFaultKinds,
              "faults must have a row a table");
      faults = Data<int32_t>(result);
    } else if (op == Op::kNorm) {
      const ffi::AnyBuffer result = buffers.Result(ffi::F32, "squares must be float32");
      squares = Data<float>(result);
      num_squares = Size(result);
    } else {
      const ffi::AnyBuffer result = buffers.Result(ffi::F32, "the token must be float32");
      Require(Size(result) == 1, "the token must be one number");
      token = Data<float>(result);
    }
    const ffi::AnyBuffer scratch = buffers.Result(ffi::U8, "the workspace must be uint8");
    workspace = Data<char>(scratch);
    workspace_size = Size(scratch);
    constexpr size_t kFields = sizeof(StackSpec) / sizeof(int32_t);
    Require(attributes.stacks.size() % kFields == 0, "stacks must be whole rows");
    stacks.resize(table_stacks_ = attributes.stacks.size() / kFields);
    for (size_t i = 0; i < table_stacks_; ++i) {
      StackSpec spec;
      memcpy(&spec, &attributes.stacks[i * kFields], sizeof spec);
      Stack stack = ReadStack(buffers, spec);
      if (spec.sets != 0 && op != Op::kNorm) ReadCache(buffers, spec, stack);
      stacks[i] = stack;
    }
    for (int32_t flags : attributes.flags) ReadPart(buffers, flags);
    buffers.Finish();
    in.stacks = stacks.data();
    in.parts = parts.data();
    in.num_stacks = static_cast<int32_t>(stacks.size());
    in.num_parts = static_cast<int32_t>(parts.size());
  }
  Call(const Call&) = delete;

  std::string Describe(const Fault& fault) const {
    return jtbe::Describe(fault.kind, Label(labels, fault.label), fault.value);
  }

  // The caches' lines come after these.
  std::span<const Stack> TableStacks() const { return {stacks.data(), table_stacks_}; }

  const Op op;
  const Bounds bounds;
  const std::string_view labels;
  Operands in{};
  std::vector<Stack> stacks;
  std::vector<Part> parts;
  int64_t num_ids = 0;
  int64_t num_offsets = 0;
  const Hyper* hyper = nullptr;
  int32_t* faults = nullptr;
  float* squares = nullptr;
  int64_t num_squares = 0;
  float* token = nullptr;  // Holds nothing: the update takes it, which makes it wait for the read.
  char* workspace = nullptr;
  int64_t workspace_size = 0;

 private:
  void* ReadState(Buffers& buffers, ffi::DataType type, int64_t bytes) {
    const ffi::AnyBuffer array = buffers.Arg(type, "an array of a stack has the wrong type");
    Require(static_cast<int64_t>(array.size_bytes()) == bytes, "an array does not fit its stack");
    if (op == Op::kUpdate) {
      const ffi::AnyBuffer result = buffers.Result(type, "an array of a stack has the wrong type");
      Require(result.untyped_data() == array.untyped_data() && Size(result) == Size(array),
              "an update's results must alias its stacks");
    }
    return array.untyped_data();
  }

  void ReadCache(Buffers& buffers, StackSpec spec, Stack& stack) {
    Require(spec.sets > 0 && int64_t{spec.sets} * kWays + spec.rows <= INT32_MAX &&
                !IsPacked(spec.format) && !stack.remap,
            "a cache does not fit its stack");
    spec.rows = spec.sets * kWays;
    stack.sets = spec.sets;
    stack.lines = static_cast<int32_t>(stacks.size());
    stacks.push_back(ReadStack(buffers, spec));
    stack.tags = static_cast<FourTags*>(ReadState(buffers, ffi::S32, int64_t{spec.rows} * 4));
    Require(reinterpret_cast<uintptr_t>(stack.tags) % alignof(FourTags) == 0,
            "a cache's tags are misaligned");
  }

  Stack ReadStack(Buffers& buffers, const StackSpec& spec) {
    const int64_t rows = spec.rows;
    Require(rows >= 0 && spec.dim >= 1 && spec.dim <= kMaxDim && spec.remap_length >= 0,
            "a stack's shape is out of range");
    Stack stack{};
    stack.rows = stack.ids = spec.rows;
    stack.dim = spec.dim;
    stack.optimizer = spec.optimizer;
    stack.narrow_slots = spec.narrow_slots != 0;
    if (op == Op::kNorm) return stack;

    Storage& weights = stack.weights;
    weights.format = spec.format;
    weights.row_bytes = RowBytes(spec.format, spec.dim);
    Require(weights.row_bytes > 0, "unknown format, or a dim that it cannot hold");
    weights.exponent_bits = spec.exponent_bits;
    weights.exponent_bias = spec.exponent_bias;
    Require(spec.format != Format::kPackedFloat8 ||
                PackedFloat8::Allows(spec.exponent_bits, spec.exponent_bias),
            "an FP8 format is out of range");
    weights.data =
        static_cast<char*>(ReadState(buffers, TypeOf(spec.format), rows * weights.row_bytes));
    if (const int bytes = ScaleBytes(spec.format)) {
      const ffi::DataType type = spec.format == Format::kFloat8 ? ffi::BF16 : ffi::F32;
      weights.scales = static_cast<char*>(ReadState(buffers, type, rows * bytes));
    }
    if (spec.remap_length > 0) {
      stack.ids = spec.remap_length;
      stack.remap = static_cast<int32_t*>(ReadState(buffers, ffi::S32, int64_t{stack.ids} * 4));
    }

    Slots slots{};
    if (!VisitRule(spec.optimizer, [&](auto rule) { slots = rule.slots(); })) {
      Require(spec.optimizer == Optimizer::kFrozen && op != Op::kUpdate, "unknown optimizer");
    } else {
      Require(!IsPacked(spec.format) && !stack.remap, "a packed or pruned stack must be frozen");
    }
    const bool decays = spec.optimizer == Optimizer::kGlobalDecayAdagrad;
    for (int i = 0; i < kMaxSlots && slots.kind[i] != Slot::kNone; ++i) {
      if (op != Op::kUpdate && !(decays && i == kPrevIter)) continue;
      const Slot kind = slots.kind[i];
      const bool narrow = kind == Slot::kPerElement && stack.narrow_slots;
      const ffi::DataType type = kind == Slot::kCount ? ffi::S32 : narrow ? ffi::BF16 : ffi::F32;
      stack.slots[i] = ReadState(buffers, type, rows * SlotStorage(stack, i, kind).row_bytes);
    }
    return stack;
  }

  void ReadPart(Buffers& buffers, int32_t flags) {
    const ffi::AnyBuffer ids = buffers.Arg(ffi::S32, "ids must be int32");
    Part part{};
    part.ids = Data<int32_t>(ids);
    int64_t shards = 1, capacity = Size(ids), bags = 0;
    if (flags & kHasOffsets) {
      const ffi::AnyBuffer offsets = buffers.Arg(ffi::S32, "offsets must be int32");
      const auto shape = offsets.dimensions(), id_shape = ids.dimensions();
      Require(shape.size() >= 1 && id_shape.size() == shape.size() && shape.back() >= 1 &&
                  std::equal(shape.begin(), shape.end() - 1, id_shape.begin()),
              "ids and offsets must share their leading axes");
      shards = Size(offsets) / shape.back();
      capacity = id_shape.back();
      bags = shape.back() - 1;
      part.offsets = Data<int32_t>(offsets);
      num_offsets += Size(offsets);
    }
    num_ids += Size(ids);
    Require(Max(Max(num_ids, num_offsets), Max(capacity, bags)) <= kMaxIds, "too many ids or bags");
    part.shards = static_cast<int32_t>(shards);
    part.capacity = static_cast<int32_t>(capacity);
    part.bags = static_cast<int32_t>(bags);
    if (flags & kHasWeights) {
      const ffi::AnyBuffer weights = buffers.Arg(ffi::F32, "weights must be float32");
      Require(Size(weights) == Size(ids), "there must be a weight an id");
      part.weights = Data<float>(weights);
    }
    const bool has_cotangent = flags & kHasCotangent;
    Require(SumsRows(op) || has_cotangent == (op == Op::kWeightGrad), "wrong part flags");
    if (op == Op::kLookup || has_cotangent) {
      const ffi::AnyBuffer data = has_cotangent ? buffers.AnyArg() : buffers.AnyResult();
      ReadDataFormat(data.element_type());
      part.data = Data<char>(data);
      part.data_size = Size(data);
    }
    if (op == Op::kWeightGrad) {
      const ffi::AnyBuffer grads = buffers.Result(ffi::F32, "a gradient must be float32");
      Require(Size(grads) == Size(ids), "there must be a gradient an id");
      part.weight_grads = Data<float>(grads);
    }
    parts.push_back(part);
  }

  void ReadDataFormat(ffi::DataType type) {
    const Format format = type == ffi::BF16  ? Format::kBfloat16
                          : type == ffi::F16 ? Format::kFloat16
                                             : Format::kFloat32;
    Require(type == TypeOf(format),
            "an output or a cotangent must be float32, bfloat16 or float16");
    Require(!has_data_ || format == in.data_format, "outputs or cotangents must have one type");
    in.data_format = format;
    has_data_ = true;
  }

  size_t table_stacks_ = 0;
  bool has_data_ = false;
};

// With no fills, the result may be any array, and becomes zeros.
struct FillCall {
  explicit FillCall(Buffers buffers) {
    fills = buffers.Rows<Fill>(ffi::U32, "fills must be uint32 rows", num_fills);
    const ffi::AnyBuffer array = buffers.AnyResult();
    buffers.Finish();
    data = Data<char>(array);
    bytes = static_cast<int64_t>(array.size_bytes());
    if (num_fills == 0) return;
    const auto shape = array.dimensions();
    Require(array.element_type() == ffi::F32 && shape.size() == 2 && shape[0] <= INT32_MAX &&
                shape[1] >= 1 && shape[1] <= kMaxDim,
            "a fill's result must be float32 [rows, dim]");
    target = {Data<float>(array), static_cast<int32_t>(shape[0]), static_cast<int32_t>(shape[1])};
  }

  const Fill* fills;
  int32_t num_fills = 0;
  char* data;
  int64_t bytes;
  FillTarget target{};
};

// Rows of any type move in place, where XLA would widen a whole array of narrow floats, or fetch a
// whole array from host memory.
inline std::vector<Move> ReadMoves(ffi::RemainingArgs args, ffi::RemainingRets results) {
  Buffers buffers(args, results);
  const ffi::AnyBuffer to = buffers.Arg(ffi::S32, "rows must be int32");
  const ffi::AnyBuffer from = buffers.Arg(ffi::S32, "rows must be int32");
  Require(Size(to) == Size(from), "each target row needs a source row");
  const auto height = [](const ffi::AnyBuffer& array) {
    Require(array.dimensions().size() > 0 && Size(array) > 0, "an array has no rows");
    return array.dimensions()[0];
  };
  std::vector<Move> moves;
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer target = buffers.AnyResult();
    const ffi::AnyBuffer old = buffers.Arg(target.element_type(), "an array changes its type");
    const ffi::AnyBuffer source = buffers.Arg(target.element_type(), "rows have the wrong type");
    Require(old.untyped_data() == target.untyped_data(), "a move's results must alias its targets");
    const int64_t row_bytes = target.size_bytes() / height(target);
    Require(static_cast<int64_t>(source.size_bytes()) == height(source) * row_bytes,
            "rows do not fit their array");
    moves.push_back({Data<int32_t>(to), Data<int32_t>(from), Data<char>(target), Data<char>(source),
                     Size(to), height(target), height(source), row_bytes});
  }
  buffers.Finish();
  return moves;
}

// Completes the binding of any handler but fill and move, after its context.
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

// The function behind that binding: decodes the call, then runs `kRun(context, call)`.
template <Op kOp, class Context, void (*kRun)(Context, Call&)>
ffi::Error HandleCall(Context context, ffi::RemainingArgs args, ffi::RemainingRets results,
                      ffi::Span<const int32_t> stacks, ffi::Span<const int32_t> flags,
                      int32_t bounds, std::string_view labels) {
  return Guarded([&] {
    Call call(kOp, {args, results}, {stacks, flags, Bounds{bounds}, labels});
    kRun(context, call);
  });
}

}  // namespace jtbe
