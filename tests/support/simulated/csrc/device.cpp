// Registers the simulated device as "cuda" in torch's CPU build, and exports what the Python half needs.
//
// The library must be loaded before `import torch`, which looks for the CUDA hooks only once.
// This is the only translation unit, because each one would spend seconds on torch's headers.
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/library.h>

#include "operators.h"
#include "streams.h"

namespace simulated {

using std::optional;

Tensor empty(
    c10::IntArrayRef size,
    optional<c10::ScalarType> dtype,
    optional<c10::Layout>,
    optional<c10::Device> device,
    optional<bool> pin_memory,
    optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(c10::Device(c10::kCUDA)));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef size,
    c10::IntArrayRef stride,
    optional<c10::ScalarType> dtype,
    optional<c10::Layout>,
    optional<c10::Device> device,
    optional<bool> /*pin_memory*/) {
  c10::DeviceGuard guard(device.value_or(c10::Device(c10::kCUDA)));
  c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

void record_stream(Tensor& tensor, c10::Stream stream) {
  Runtime().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
}

// For kernels and collectives that are written in Python.
Tensor access_on_host(const Tensor& tensor, bool writes, std::string op) {
  record_access(tensor, writes, op);
  return host_view(tensor);
}

C10_REGISTER_GUARD_IMPL(CUDA, Runtime);

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("record_stream", record_stream);
}

TORCH_LIBRARY(simulated_cuda, library) {
  library.def("access_on_host(Tensor tensor, bool writes, str op) -> Tensor", access_on_host);
  library.def("resize_storage(Tensor tensor, int size) -> ()", resize_storage);
  library.def("default_generator(int device) -> Generator?", [](int64_t index) {
    return optional(default_generator(index));
  });
}

// For ctypes.
extern "C" {

void configure(int devices, Reporter report_to) {
  device_count = devices;
  reporter = report_to;
}

int get_device() {
  return current_device;
}

void set_device(int index) {
  current_device = index;
}

int get_stream() {
  return current_stream;
}

void set_stream(int id) {
  current_stream = id;
}

void begin_launch() {
  start_launch();
}

int64_t get_allocated_bytes() {
  return allocated_bytes;
}

int64_t get_peak_bytes() {
  return peak_bytes;
}

void reset_peak_bytes() {
  peak_bytes = allocated_bytes;
}

}  // extern "C"
}  // namespace simulated

namespace at {

// torch asks for this class by name.
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {
    SetAllocator(kCUDA, &simulated::device_allocator);
  }

  void init() const override {}

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return simulated::device_count > 0;
  }

  bool hasCUDA() const override {
    return isAvailable();
  }

  bool hasPrimaryContext(DeviceIndex) const override {
    return true;
  }

  DeviceIndex deviceCount() const override {
    return simulated::device_count;
  }

  int getNumGPUs() const override {
    return simulated::device_count;
  }

  DeviceIndex getCurrentDevice() const override {
    return simulated::current_device;
  }

  DeviceIndex current_device() const override {
    return simulated::current_device;
  }

  bool isPinnedPtr(const void* pointer) const override {
    return simulated::is_pinned(pointer);
  }

  Allocator* getPinnedMemoryAllocator() const override {
    return &simulated::pinned_allocator;
  }

  Allocator* getCUDADeviceAllocator() const override {
    return &simulated::device_allocator;
  }

  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return simulated::default_generator(index);
  }

  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<simulated::DeviceGenerator>(index);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
