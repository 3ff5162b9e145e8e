// Stands in for the CUDA runtime and CUB, and offers the real handlers as CPU handlers.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "cuda/handlers.h"
#include "cuda/mailbox.h"
#include "cuda/platform.cuh"
#include "cuda/sort.h"
#include "cuda/tuning.h"
#include "xla/ffi/api/ffi.h"

namespace {

std::mutex mutex;  // One call at a time.
int planted = -1;
int driver_version = 12090;
int device = 0;
bool initializing = false;
// By device. The sort's kernels go by a null pointer.
std::set<std::pair<int, const void*>> loaded;
char* mapped_begin = nullptr;
char* mapped_end = nullptr;

size_t Bytes(const XLA_FFI_Buffer& buffer) {
  return std::accumulate(buffer.dims, buffer.dims + buffer.rank,
                         xla::ffi::ByteWidth(xla::ffi::DataType(buffer.dtype)), std::multiplies());
}

// A call frame whose buffers are copies in checked memory.
class DeviceFrame {
 public:
  explicit DeviceFrame(const XLA_FFI_CallFrame& host) : host_(host), frame_(host), api_(*host.api) {
    api_.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
      args->stream = nullptr;
      return nullptr;
    };
    frame_.api = &api_;
    const int64_t args = host.args.size, rets = host.rets.size;
    for (int64_t i = 0; i < args; ++i) buffers_.push_back(Arg(i));
    for (int64_t i = 0; i < rets; ++i) buffers_.push_back(Result(i));
    std::map<void*, int64_t> result_at;
    for (int64_t i = 0; i < rets; ++i) {
      if (Bytes(Result(i)) > 0) result_at[Result(i).data] = i;
    }
    aliased_.resize(rets);
    for (int64_t i = 0; i < args; ++i) {
      const auto alias = Bytes(Arg(i)) > 0 ? result_at.find(Arg(i).data) : result_at.end();
      const bool writable = alias != result_at.end();
      const std::string name = (writable ? "aliased operand " : "input ") + std::to_string(i);
      const size_t unit = xla::ffi::ByteWidth(xla::ffi::DataType(Arg(i).dtype));
      buffers_[i].data = emulator::Allocate(name, Bytes(Arg(i)), Arg(i).data, writable, unit);
      if (writable) buffers_[args + alias->second].data = buffers_[i].data;
      if (writable) aliased_[alias->second] = true;
    }
    for (int64_t i = 0; i < rets; ++i) {
      if (aliased_[i]) continue;
      const std::string name = i == kWorkspace ? "workspace" : "result " + std::to_string(i);
      const size_t unit =
          i == kWorkspace ? 4 : xla::ffi::ByteWidth(xla::ffi::DataType(Result(i).dtype));
      buffers_[args + i].data = emulator::Allocate(name, Bytes(Result(i)), nullptr, true, unit);
    }
    for (XLA_FFI_Buffer& buffer : buffers_) pointers_.push_back(&buffer);
    frame_.args.args = pointers_.data();
    frame_.rets.rets = pointers_.data() + args;
  }
  ~DeviceFrame() { emulator::FreeAll(); }

  XLA_FFI_CallFrame* frame() { return &frame_; }

  void CopyResultsBack() const {
    for (int64_t i = 0; i < host_.rets.size; ++i) {
      if ((i == kWorkspace && !aliased_[i]) || Bytes(Result(i)) == 0) continue;
      const void* data = buffers_[host_.args.size + i].data;
      emulator::RequireWritten(data, Bytes(Result(i)));
      std::memcpy(Result(i).data, data, Bytes(Result(i)));
    }
  }

 private:
  static constexpr int64_t kWorkspace = 1;

  const XLA_FFI_Buffer& Arg(int64_t i) const {
    return *static_cast<XLA_FFI_Buffer*>(host_.args.args[i]);
  }
  const XLA_FFI_Buffer& Result(int64_t i) const {
    return *static_cast<XLA_FFI_Buffer*>(host_.rets.rets[i]);
  }

  const XLA_FFI_CallFrame& host_;
  XLA_FFI_CallFrame frame_;
  XLA_FFI_Api api_;
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<void*> pointers_;
  std::vector<bool> aliased_;
};

// XLA has this stage on a GPU only.
XLA_FFI_Error* RunInitializeStage(XLA_FFI_CallFrame frame) {
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  initializing = true;
  XLA_FFI_Error* failure = jtbe::cuda::Initializer()(&frame);
  initializing = false;
  return failure;
}

template <size_t kIndex>
XLA_FFI_Error* Emulate(XLA_FFI_CallFrame* host) {
  XLA_FFI_Handler* handler = jtbe::cuda::Handlers()[kIndex].handler;
  const auto* extension = host->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) return handler(host);

  const std::lock_guard lock(mutex);
  emulator::error.clear();
  DeviceFrame copies(*host);
  if (XLA_FFI_Error* failure = RunInitializeStage(*copies.frame())) return failure;
  emulator::Watch(true);
  XLA_FFI_Error* failure = handler(copies.frame());
  emulator::Watch(false);
  if (failure) return failure;
  copies.CopyResultsBack();
  if (emulator::error.empty()) return nullptr;
  return xla::ffi::internal::CreateError(host->api, xla::ffi::Error::Internal(emulator::error));
}

// There must be one for each handler.
constexpr auto kEmulated = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{Emulate<kIndex>...};
}(std::make_index_sequence<19>());

const char* Keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

}  // namespace

bool emulator::Planted(int bug) { return bug == planted; }

void emulator::RequireLoaded(const char* name, const void* kernel) {
  if (!loaded.contains({device, kernel})) Fail(std::string(name) + " was not loaded beforehand");
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* current) {
  *current = device;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* kernel) {
  if (initializing) loaded.insert({device, kernel});
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return emulator::error.empty() ? cudaSuccess : cudaErrorLaunchFailure;
}
const char* cudaGetErrorString(cudaError_t) { return emulator::error.c_str(); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  emulator::log += "copy to host\n";
  emulator::RequireWritten(from, bytes);
  if (emulator::error.empty()) std::memcpy(to, from, bytes);
  return cudaGetLastError();
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  emulator::log += "wait\n";
  return cudaGetLastError();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  static cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(*mode, current);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  if (mapped_begin) emulator::Fail("a second allocation");
  if (!initializing) emulator::Fail("an allocation after the initialize stage");
  *pointer = mapped_begin = static_cast<char*>(std::malloc(bytes));
  mapped_end = mapped_begin + bytes;
  std::memset(mapped_begin, 0xFF, bytes);
  return cudaGetLastError();
}

namespace jtbe::cuda {

void PostToHost(unsigned long long* slot, unsigned long long word) {
  const auto* address = reinterpret_cast<char*>(slot);
  if (address < mapped_begin || address >= mapped_end) emulator::Fail("a post outside the mailbox");
  __atomic_store_n(slot, word, __ATOMIC_RELAXED);
}

void LoadSort(cudaStream_t) { cudaFuncGetAttributes(nullptr, nullptr); }

// Like CUB, it looks at the given bits only, changes buffers on each pass, and spoils the other.
Pairs Sort(cudaStream_t, Pairs pairs, Pairs spare, int32_t count, int bits, void* scratch) {
  emulator::log += "sort " + std::to_string(count) + " on " + std::to_string(bits) + " bits\n";
  emulator::RequireLoaded("the sort", nullptr);
  const size_t bytes = count * sizeof(uint32_t);
  emulator::RequireWritten(pairs.keys, bytes);
  emulator::RequireWritten(pairs.values, bytes);
  emulator::SetWritten(scratch, SortScratchBytes(count), false);
  Check(cudaGetLastError(), "the sort");
  std::vector<std::pair<uint32_t, uint32_t>> items(count);
  for (int32_t i = 0; i < count; ++i) items[i] = {pairs.keys[i], pairs.values[i]};
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  std::stable_sort(items.begin(), items.end(),
                   [&](auto a, auto b) { return (a.first & mask) < (b.first & mask); });
  if ((bits + 7) / 8 % 2 == 1) std::swap(pairs, spare);
  for (uint32_t* array : {pairs.keys, pairs.values}) emulator::SetWritten(array, bytes, true);
  for (uint32_t* array : {spare.keys, spare.values}) emulator::SetWritten(array, bytes, false);
  Check(cudaGetLastError(), "the sort");
  for (int32_t i = 0; i < count; ++i) std::tie(pairs.keys[i], pairs.values[i]) = items[i];
  return pairs;
}

}  // namespace jtbe::cuda

// For ctypes: what ffi/cuda/module.cc offers, and the emulator's controls.
#pragma GCC visibility push(default)
extern "C" {

const char* handler_name(size_t index) {
  const auto handlers = jtbe::cuda::Handlers();
  return index < handlers.size() ? handlers[index].name : nullptr;
}
void* handler(size_t index) { return reinterpret_cast<void*>(kEmulated.at(index)); }
int64_t workspace_bytes(const jtbe::CallSizes* sizes) { return jtbe::cuda::WorkspaceBytes(*sizes); }
int64_t partial_bytes(const jtbe::CallSizes* sizes, int64_t entries, int32_t dim) {
  return jtbe::cuda::PartialBytes(*sizes, entries, dim);
}
int64_t long_bag_bytes(const jtbe::CallSizes* sizes, int64_t ids, int64_t longest, int32_t dim) {
  return jtbe::cuda::LongBagBytes(*sizes, ids, longest, dim);
}
int64_t index_bytes(const jtbe::CallSizes* sizes, int64_t claimed_ids) {
  return jtbe::cuda::IndexBytes(*sizes, claimed_ids);
}
int64_t sorting_bytes(int64_t count) { return jtbe::cuda::SortingBytes(count); }
const char* tuning() {
  std::string lines;
  for (const jtbe::cuda::TuningField& field : jtbe::cuda::TuningFields()) {
    lines += std::string(field.name) + " " +
             std::to_string(jtbe::cuda::CurrentTuning().*field.value) + "\n";
  }
  return Keep(lines);
}
// Returns an error, or nothing.
const char* tune(const char* name, int64_t value) try {
  jtbe::cuda::Tune(name, value);
  return "";
} catch (const std::exception& error) {
  return Keep(error.what());
}
const char* take_warnings() {
  std::string lines;
  for (const std::string& warning : jtbe::cuda::TakeWarnings()) lines += warning + "\n";
  return Keep(lines);
}
const char* take_log() {
  const std::lock_guard lock(mutex);
  return Keep(std::exchange(emulator::log, ""));
}
int64_t take_traffic() { return std::exchange(emulator::traffic, 0); }
const char* take_most_loads() {
  std::string lines;
  for (const auto& [kernel, loads] : std::exchange(emulator::most_loads, {})) {
    lines += kernel + " " + std::to_string(loads) + "\n";
  }
  return Keep(lines);
}
const char* take_sites() {
  std::string lines;
  for (const void* site : std::exchange(emulator::sites, {})) {
    lines += std::to_string(reinterpret_cast<uintptr_t>(site)) + "\n";
  }
  return Keep(lines);
}
void set_device(int index, int driver) { device = index, driver_version = driver; }
void seed(int value) { emulator::Seed(value); }
void plant(int bug) { planted = bug; }
}
#pragma GCC visibility pop
