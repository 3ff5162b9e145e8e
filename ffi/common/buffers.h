// Typed access to the operands and results of an FFI call, and its errors. For the host only.
#pragma once

#include <exception>
#include <span>
#include <stdexcept>
#include <string>

#include "common/descriptors.h"
#include "xla/ffi/api/ffi.h"

namespace jtbe {

namespace ffi = xla::ffi;

// Throws unless the condition holds. Only a bug in jtbe's Python can make a call malformed.
inline void Require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("jtbe: malformed call: ") + what);
}

// Runs a handler's body and returns any exception as an error, since none may cross the FFI.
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

// Hands out a call's operands and results in order. `what` is the message for one of a wrong type.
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
  // Returns the next operand, a matrix of 32-bit words whose rows are structs, and sets `count`.
  template <class T>
  const T* Rows(ffi::DataType type, const char* what, int32_t& count) {
    const ffi::AnyBuffer buffer = Arg(type, what);
    const auto shape = buffer.dimensions();
    Require(shape.size() == 2 && shape[1] * 4 == sizeof(T) && shape[0] <= kMaxIds, what);
    count = static_cast<int32_t>(shape[0]);
    return static_cast<const T*>(buffer.untyped_data());
  }
  // These two return the next buffer as a flat array. If it is empty, its data is null.
  template <class T>
  std::span<const T> Args(ffi::DataType type, const char* what) {
    return Flat<const T>(Arg(type, what));
  }
  template <class T>
  std::span<T> Results(ffi::DataType type, const char* what) {
    return Flat<T>(Result(type, what));
  }
  // Returns the next result as scratch memory.
  std::span<char> Workspace() {
    const ffi::AnyBuffer buffer = Result(ffi::U8, "the workspace must be uint8");
    return {static_cast<char*>(buffer.untyped_data()), buffer.element_count()};
  }
  bool HasArgs() const { return next_arg_ < args_.size(); }
  bool HasResults() const { return next_result_ < results_.size(); }
  // Checks that every buffer has been handed out.
  void Finish() const {
    Require(next_arg_ == args_.size() && next_result_ == results_.size(), "too many buffers");
  }

 private:
  template <class T>
  static std::span<T> Flat(ffi::AnyBuffer buffer) {
    const size_t size = buffer.element_count();
    Require(size <= INT32_MAX, "an array is too long");
    return {size > 0 ? static_cast<T*>(buffer.untyped_data()) : nullptr, size};
  }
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

// Returns a buffer's count of elements.
inline int64_t Size(const ffi::AnyBuffer& buffer) {
  return static_cast<int64_t>(buffer.element_count());
}

// Returns the element type of an array of rows in this format.
inline ffi::DataType TypeOf(Format format) {
  switch (format) {
    case Format::kFloat32:
      return ffi::F32;
    case Format::kBfloat16:
      return ffi::BF16;
    case Format::kFloat16:
      return ffi::F16;
    case Format::kFloat8E4m3fn:
      return ffi::F8E4M3FN;
    case Format::kInt8:
      return ffi::S8;
    default:
      return ffi::U8;  // Packed rows are bytes.
  }
}

// Returns the format of an output, a cotangent or a message.
inline Format FloatFormat(const ffi::AnyBuffer& buffer) {
  Format format = Format::kFloat32;
  if (buffer.element_type() == ffi::BF16) format = Format::kBfloat16;
  if (buffer.element_type() == ffi::F16) format = Format::kFloat16;
  Require(buffer.element_type() == TypeOf(format),
          "an output or a cotangent must be float32, bfloat16 or float16");
  return format;
}

}  // namespace jtbe
