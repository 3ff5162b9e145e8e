// Decodes and checks the calls on dynamic tables. For the host only. Each is a call of call.h,
// whose ids are rows, with more buffers at its end.
//
//   find          ... policies, (high, low) of each stack, (high, low) of each id batch
//                   -> ... rows of each id batch
//   claim         ... policies, (high, low, last, uses) of each stack,
//                     (high, low, counts) of each id batch
//                   -> ... counters, those four of each stack, rows of each id batch
//   add_initial   ... policies, (high, low, output) of each id batch
//   initial_grad  ... policies, (high, low, gradient) of each id batch -> ... gradients
//
// A find takes the low words again in place of rows. A claim takes and returns the stacks as an
// update does, and has one label for each table. The others' stacks have no arrays. Indexes,
// outputs and gradients change in place. The uses and the counts are empty where there are none.
#pragma once

#include "common/call.h"
#include "common/index.h"

namespace jtbe {

class IndexCall : public Call {
 public:
  IndexCall(Op asked, Buffers buffers, const Attributes& attributes) : Call(asked, attributes) {
    Read(buffers, attributes);
    Require(bounds == Bounds::kIgnore && in.data_format == Format::kFloat32,
            "a call on an index checks no bounds, and takes float32");
    int32_t num_policies = 0;
    index.policies = buffers.Rows<Policy>(ffi::U32, "policies must be uint32 rows", num_policies);
    Require(num_policies == in.num_tables, "there must be one policy per table");
    if (op == Op::kClaim) {
      const auto counters = buffers.Results<int32_t>(ffi::S32, "counters must be int32");
      Require(std::ssize(counters) == int64_t{in.num_tables} * kIndexCounters &&
                  in.num_labels == in.num_tables,
              "each table must have its counters and its label");
      index.counters = counters.data();
    }
    if (GivesRows(op)) {
      for (const Stack& stack : TableStacks()) ReadIndex(buffers, stack);
    }
    for (const IdBatch& id_batch : id_batches) ReadRawBatch(buffers, id_batch);
    buffers.Finish();
    index.indexes = indexes.data();
    index.num_indexes = static_cast<int32_t>(indexes.size());
    index.raw = raw_batches.data();
  }

  IndexOperands index{};
  std::vector<Index> indexes;
  std::vector<RawBatch> raw_batches;
  int64_t num_groups = 0;  // Those of all the stacks.

 private:
  // Returns the next operand, which must be `size` words. If it `may_be_empty`, it may be null.
  template <class T>
  static T* Words(Buffers& buffers, ffi::DataType type, int64_t size, bool may_be_empty = false) {
    const auto array = buffers.Args<T>(type, "an array of an index call has the wrong type");
    Require(std::ssize(array) == size || (may_be_empty && array.empty()),
            "an array of an index call has the wrong size");
    return const_cast<T*>(array.data());
  }

  template <class T>
  static T* ResultWords(Buffers& buffers, ffi::DataType type, int64_t size) {
    const auto array = buffers.Results<T>(type, "a result of an index call has the wrong type");
    Require(std::ssize(array) == size, "a result of an index call has the wrong size");
    return array.data();
  }

  void ReadIndex(Buffers& buffers, const Stack& stack) {
    const auto array = [&](bool may_be_empty) {
      uint32_t* words = Words<uint32_t>(buffers, ffi::U32, stack.rows, may_be_empty);
      Require(op == Op::kFind ||
                  ResultWords<uint32_t>(buffers, ffi::U32, words ? stack.rows : 0) == words,
              "a claim's results must alias its indexes");
      return words;
    };
    Index arrays{};
    arrays.high = array(false);
    arrays.low = array(false);
    if (op == Op::kClaim) {
      arrays.last = array(false);
      arrays.uses = array(true);
    }
    Require(reinterpret_cast<uintptr_t>(arrays.low) % alignof(FourTags) == 0,
            "an index is misaligned");
    arrays.first_group = num_groups;
    num_groups += stack.rows / kRowsPerGroup;
    Require(num_groups < INT32_MAX, "too many groups");
    indexes.push_back(arrays);
  }

  void ReadRawBatch(Buffers& buffers, const IdBatch& id_batch) {
    const int64_t size = int64_t{id_batch.shards} * id_batch.capacity;
    RawBatch raw{};
    raw.high = Words<uint32_t>(buffers, ffi::U32, size);
    raw.low = Words<uint32_t>(buffers, ffi::U32, size);
    if (op == Op::kClaim) raw.counts = Words<int32_t>(buffers, ffi::S32, size, true);
    if (GivesRows(op)) raw.rows = ResultWords<int32_t>(buffers, ffi::S32, size);
    if (op == Op::kAddInitial) {
      const ffi::AnyBuffer output = buffers.Arg(ffi::F32, "an output must be float32");
      Require(Size(output) == 0 || Data<char>(output) == id_batch.data,
              "the results must alias the outputs");
    }
    if (op == Op::kInitialGrad) {
      raw.weight_grads = Words<float>(buffers, ffi::F32, size);
      Require(ResultWords<float>(buffers, ffi::F32, size) == raw.weight_grads,
              "the results must alias the gradients");
    }
    raw_batches.push_back(raw);
  }
};

}  // namespace jtbe
