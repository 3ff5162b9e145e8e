// One call of a CPU handler, as bytes. __init__.py writes them.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "cpu/handlers.h"
#include "xla/ffi/api/ffi.h"

namespace piped {

struct Garbled {};

// An allocation of its own and of the exact size, so that a sanitizer sees any overrun.
class Bytes {
 public:
  explicit Bytes(std::string_view from) : size_(from.size()) {
    void* data = nullptr;
    if (posix_memalign(&data, 16, size_) != 0) abort();
    data_.reset(static_cast<char*>(data));
    std::copy(from.begin(), from.end(), data_.get());
  }
  char* data() const { return data_.get(); }
  size_t size() const { return size_; }
  std::string_view view() const { return {data(), size_}; }

 private:
  struct Free {
    void operator()(char* data) const { free(data); }
  };
  std::unique_ptr<char, Free> data_;
  size_t size_;
};

class Request {
 public:
  struct Buffer {
    XLA_FFI_Buffer buffer;
    std::string_view given;
    std::string_view now() const { return {static_cast<char*>(buffer.data), given.size()}; }
  };

  // Throws Garbled for what XLA could not send, such as a buffer that is smaller than its shape.
  explicit Request(std::string_view bytes) : rest_(bytes) {
    op_ = ReadField();
    const auto found = jtbe::cpu::Handlers().find(op_);
    Need(found != jtbe::cpu::Handlers().end());
    handler_ = found->second;
    for (auto* buffers : {&operands, &results}) {
      for (int64_t count = ReadWord(); count > 0; --count) buffers->push_back(ReadBuffer());
    }
    num_attrs_ = ReadWord();
    for (std::string_view& field : attributes) field = ReadField();
    Need(num_attrs_ == 0 || num_attrs_ == 1 || (num_attrs_ == 4 && attributes[0].size() == 4));
  }

  // Returns the handler's error, or nothing.
  std::string Run(int64_t threads) {
    threads_ = threads;
    const auto pointers = [](std::deque<Buffer>& buffers) {
      std::vector<void*> all;
      for (Buffer& b : buffers) all.push_back(&b.buffer);
      return all;
    };
    std::vector<void*> args = pointers(operands), rets = pointers(results);
    std::vector arg_types(args.size(), XLA_FFI_ArgType_BUFFER);
    std::vector ret_types(rets.size(), XLA_FFI_RetType_BUFFER);

    // In order of name, as XLA passes them.
    const Bytes bounds(attributes[0]), flags(attributes[1]), labels(attributes[2]),
        stacks(attributes[3]);
    XLA_FFI_Scalar bounds_attr{XLA_FFI_DataType_S32, bounds.data()};
    XLA_FFI_Array flags_attr{XLA_FFI_DataType_S32, flags.size() / 4, flags.data()};
    XLA_FFI_ByteSpan labels_attr{labels.data(), labels.size()};
    XLA_FFI_Array stacks_attr{XLA_FFI_DataType_S32, stacks.size() / 4, stacks.data()};
    XLA_FFI_ByteSpan texts[] = {{"bounds", 6}, {"flags", 5}, {"labels", 6}, {"stacks", 6}};
    XLA_FFI_ByteSpan* names[] = {texts, texts + 1, texts + 2, texts + 3};
    XLA_FFI_AttrType types[] = {XLA_FFI_AttrType_SCALAR, XLA_FFI_AttrType_ARRAY,
                                XLA_FFI_AttrType_STRING, XLA_FFI_AttrType_ARRAY};
    void* attrs[] = {&bounds_attr, &flags_attr, &labels_attr, &stacks_attr};
    // A call's only attribute is its settings, which travel in the place of the stacks.
    if (num_attrs_ == 1) {
      texts[0] = {"settings", 8};
      types[0] = XLA_FFI_AttrType_ARRAY;
      attrs[0] = &stacks_attr;
    }

    const XLA_FFI_Api api = Api();
    XLA_FFI_CallFrame frame{};
    frame.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
    frame.api = &api;
    frame.ctx = reinterpret_cast<XLA_FFI_ExecutionContext*>(this);
    frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
    frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, std::ssize(args), arg_types.data(),
                  args.data()};
    frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, std::ssize(rets), ret_types.data(),
                  rets.data()};
    frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, num_attrs_, types, names, attrs};
    running_ = this;
    handler_(&frame);
    for (std::thread& helper : helpers_) helper.join();
    return error_;
  }

  std::deque<Buffer> operands, results;
  std::string_view attributes[4];

 private:
  static void Need(bool condition) {
    if (!condition) throw Garbled{};
  }

  static XLA_FFI_Api Api() {
    XLA_FFI_Api api{};
    api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) {
      running_->error_ = args->message;
      return reinterpret_cast<XLA_FFI_Error*>(running_);
    };
    api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) {
      *args->num_threads = reinterpret_cast<Request*>(args->ctx)->threads_;
      return static_cast<XLA_FFI_Error*>(nullptr);
    };
    api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) {
      Request& request = *reinterpret_cast<Request*>(args->ctx);
      const std::lock_guard lock(request.mutex_);  // Helpers wake helpers.
      request.helpers_.emplace_back(args->task, args->data);
      return static_cast<XLA_FFI_Error*>(nullptr);
    };
    return api;
  }

  std::string_view Read(uint64_t size) {
    Need(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  int64_t ReadWord() {
    int64_t word;
    memcpy(&word, Read(sizeof word).data(), sizeof word);
    return word;
  }
  std::string_view ReadField() { return Read(ReadWord()); }

  Buffer ReadBuffer() {
    const int64_t type = ReadWord(), alias = ReadWord();
    Need((type >= XLA_FFI_DataType_S8 && type <= XLA_FFI_DataType_F64) ||
         type == XLA_FFI_DataType_BF16 || type == XLA_FFI_DataType_F8E4M3FN);
    const Bytes& shape = storage_.emplace_back(ReadField());
    const std::span dims(reinterpret_cast<int64_t*>(shape.data()), shape.size() / 8);
    const std::string_view given = ReadField();
    uint64_t size = xla::ffi::ByteWidth(xla::ffi::DataType(type));
    Need(dims.size() <= 3);
    for (int64_t dim : dims) Need(dim >= 0 && dim < 1 << 20), size *= dim;
    Need(size == given.size());
    Need(alias < 0 || (alias < std::ssize(operands) && operands[alias].given.size() == size));
    // jtbe aliases nothing else.
    const bool changes_state = op_ == "admit" || op_ == "column_update";
    const bool has_token =
        op_ == "update" || op_ == "claim" || op_ == "add_initial" || op_ == "initial_grad";
    Need(alias < 0 || op_ == "move" ||
         ((has_token || op_ == "row_gradients") && results.size() >= 2) ||
         (changes_state && results.size() >= 4));
    void* data = alias < 0 ? storage_.emplace_back(given).data() : operands[alias].buffer.data;
    return {{XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType(type), data, std::ssize(dims),
             dims.data()},
            given};
  }

  static inline thread_local Request* running_;
  std::string_view rest_, op_;
  std::deque<Bytes> storage_;
  XLA_FFI_Handler* handler_;
  int64_t num_attrs_;
  int64_t threads_ = 1;
  std::mutex mutex_;
  std::vector<std::thread> helpers_;
  std::string error_;
};

}  // namespace piped
