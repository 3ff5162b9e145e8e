// Decodes and checks the buffers of an FFI call, for every backend. Host only: it reads shapes and
// attributes, never contents. jtbe/_kernels.py builds the calls.
//
//   lookup       segments, tables, stacks, parts                -> token, workspace, outputs
//   weight_grad  segments, tables, hyper, stacks, parts         -> token, workspace, gradients
//   update       segments, tables, hyper, token, stacks, parts  -> faults, workspace, stacks
//   fill         fills                                          -> array
//
// A stack is its weights, then its slots in an update. A part is its ids, then the offsets, weights
// and cotangent that its flags announce.
#pragma once

#include <algorithm>
#include <exception>
#include <limits>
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

  ffi::AnyBuffer Arg(ffi::DataType type, const char* what) {
    Require(next_arg_ < args_.size(), "too few operands");
    return Typed(*args_.get<ffi::AnyBuffer>(next_arg_++), type, what);
  }
  ffi::AnyBuffer Result(ffi::DataType type, const char* what) {
    Require(next_result_ < results_.size(), "too few results");
    return Typed(**results_.get<ffi::AnyBuffer>(next_result_++), type, what);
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

// A [rows, dim] array of float32 as a stack without slots.
inline Stack AsStack(const ffi::AnyBuffer& weights) {
  const auto shape = weights.dimensions();
  Require(shape.size() == 2 && shape[0] <= std::numeric_limits<int32_t>::max() && shape[1] >= 1 &&
              shape[1] <= kMaxDim,
          "a stack must be [rows, dim]");
  return {Data<float>(weights),
          {},
          static_cast<int32_t>(shape[0]),
          static_cast<int32_t>(shape[1]),
          Optimizer::kFrozen};
}

struct Attributes {
  ffi::Span<const int32_t> optimizers;  // One a stack.
  ffi::Span<const int32_t> flags;       // One a part.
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
    if (op != Op::kLookup) {
      int32_t count = 0;
      hyper = buffers.Rows<Hyper>(ffi::F32, "hyper must be float32 rows", count);
      Require(count == in.num_tables, "hyper must have a row a table");
    }
    if (op == Op::kUpdate) {
      buffers.Arg(ffi::F32, "the token must be float32");
      const ffi::AnyBuffer result = buffers.Result(ffi::S32, "faults must be int32");
      Require(Size(result) == int64_t{in.num_tables} * kFaultKinds,
              "faults must have a row a table");
      faults = Data<int32_t>(result);
    } else {
      const ffi::AnyBuffer result = buffers.Result(ffi::F32, "the token must be float32");
      Require(Size(result) == 1, "the token must be one number");
      token = Data<float>(result);
    }
    const ffi::AnyBuffer scratch = buffers.Result(ffi::U8, "the workspace must be uint8");
    workspace = Data<char>(scratch);
    workspace_size = Size(scratch);
    for (int32_t optimizer : attributes.optimizers) ReadStack(buffers, Optimizer{optimizer});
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
  float* token = nullptr;  // Holds nothing: the update takes it, which makes it wait for the read.
  char* workspace = nullptr;
  int64_t workspace_size = 0;

 private:
  ffi::AnyBuffer ReadState(Buffers& buffers) {
    const ffi::AnyBuffer array = buffers.Arg(ffi::F32, "a stack must be float32");
    if (op == Op::kUpdate) {
      const ffi::AnyBuffer result = buffers.Result(ffi::F32, "a stack must be float32");
      Require(result.untyped_data() == array.untyped_data() && Size(result) == Size(array),
              "an update's results must alias its stacks");
    }
    return array;
  }

  void ReadStack(Buffers& buffers, Optimizer optimizer) {
    Stack stack = AsStack(ReadState(buffers));
    if (op == Op::kUpdate) {
      Slots slots{};
      Require(VisitRule(optimizer, [&](auto rule) { slots = rule.slots(); }), "unknown optimizer");
      stack.optimizer = optimizer;
      for (int i = 0; i < kMaxSlots && slots.kind[i] != Slot::kNone; ++i) {
        const ffi::AnyBuffer slot = ReadState(buffers);
        const int64_t width = slots.kind[i] == Slot::kPerRow ? 1 : stack.dim;
        Require(Size(slot) == stack.rows * width, "a slot does not fit its stack");
        stack.slots[i] = Data<float>(slot);
      }
    }
    stacks.push_back(stack);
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
    Require(op == Op::kUpdate || has_cotangent == (op == Op::kWeightGrad), "wrong part flags");
    if (op == Op::kLookup || has_cotangent) {
      const ffi::AnyBuffer data = has_cotangent
                                      ? buffers.Arg(ffi::F32, "a cotangent must be float32")
                                      : buffers.Result(ffi::F32, "an output must be float32");
      part.data = Data<float>(data);
      part.data_size = Size(data);
    }
    if (op == Op::kWeightGrad) {
      const ffi::AnyBuffer grads = buffers.Result(ffi::F32, "a gradient must be float32");
      Require(Size(grads) == Size(ids), "there must be a gradient an id");
      part.weight_grads = Data<float>(grads);
    }
    parts.push_back(part);
  }
};

struct FillCall {
  explicit FillCall(Buffers buffers) {
    fills = buffers.Rows<Fill>(ffi::U32, "fills must be uint32 rows", num_fills);
    Require(num_fills > 0, "no fills");
    const ffi::AnyBuffer array = buffers.Result(ffi::F32, "a stack must be float32");
    buffers.Finish();
    if (array.dimensions().size() == 1) {
      Require(Size(array) <= std::numeric_limits<int32_t>::max(), "too many rows");
      target = {Data<float>(array), {}, static_cast<int32_t>(Size(array)), 1, Optimizer::kFrozen};
    } else {
      target = AsStack(array);
    }
  }

  const Fill* fills;
  int32_t num_fills = 0;
  Stack target;
};

// Completes the binding of a lookup, weight_grad or update handler, after its context.
template <class Binding>
auto BindCall(Binding&& binding) {
  return std::forward<Binding>(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<ffi::Span<const int32_t>>("optimizers")
      .template Attr<ffi::Span<const int32_t>>("flags")
      .template Attr<int32_t>("bounds")
      .template Attr<std::string_view>("labels");
}

// The function behind that binding: decodes the call, then runs `kRun(context, call)`.
template <Op kOp, class Context, void (*kRun)(Context, Call&)>
ffi::Error HandleCall(Context context, ffi::RemainingArgs args, ffi::RemainingRets results,
                      ffi::Span<const int32_t> optimizers, ffi::Span<const int32_t> flags,
                      int32_t bounds, std::string_view labels) {
  return Guarded([&] {
    Call call(kOp, {args, results}, {optimizers, flags, Bounds{bounds}, labels});
    kRun(context, call);
  });
}

}  // namespace jtbe
