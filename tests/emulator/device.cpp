// What torch's C++ asks of a CUDA build: a device guard, the CUDA hooks, and the ops that make and view tensors.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

using namespace c10;
using at::Tensor;

Allocator* pinned_allocator();
bool is_pinned(const void* address);

namespace {

thread_local DeviceIndex current = 0;

// Autograd sees only default streams. The others exist in streams.py.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// An H100 tries cuDNN, flash attention and the efficient kernel in turn. A test compares this with the null GPU.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double, bool is_causal, std::optional<double>, bool enable_gqa) {
  using at::SDPBackend;
  auto& settings = at::globalContext();
  if (query.dim() != 4 || query.scalar_type() == kDouble) return (int64_t)SDPBackend::math;
  bool half = query.scalar_type() == kHalf || query.scalar_type() == kBFloat16;
  bool grouped = query.sym_size(1) != key.sym_size(1);
  if (grouped && !enable_gqa) return (int64_t)SDPBackend::math;
  bool aligned = query.sym_size(3) % (half ? 8 : 4) == 0 && value.sym_size(3) % (half ? 8 : 4) == 0;
  bool narrow = half && query.sym_size(3) <= 256 && value.sym_size(3) <= 256;
  bool plain_mask = !mask || (!mask->requires_grad() && (mask->dim() == 2 || mask->dim() == 4));
  if (settings.userEnabledCuDNNSDP() && narrow && aligned && plain_mask && key.sym_size(2) != 1 &&
      !settings.deterministicAlgorithms())
    return (int64_t)SDPBackend::cudnn_attention;
  if (settings.userEnabledFlashSDP() && narrow && !mask && query.sym_size(3) == value.sym_size(3) &&
      (!is_causal || query.sym_size(2) == key.sym_size(2)))
    return (int64_t)SDPBackend::flash_attention;
  bool efficient = settings.userEnabledMemEfficientSDP() && aligned && !grouped;
  return (int64_t)(efficient ? SDPBackend::efficient_attention : SDPBackend::math);
}
const bool registered = (at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention), true);

Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, GetAllocator(kCUDA), keys, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, GetAllocator(kCUDA), keys, dtype_or_default(dtype));
}

// A CPU tensor over the same memory, which it does not own.
Tensor on_host(const Tensor& tensor) {
  DataPtr data(tensor.storage().mutable_data(), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(data));
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

void set_storage(const Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasCuDNN() const override { return true; }
  bool compiledWithCuDNN() const override { return true; }
  bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return true; }
  long versionCuDNN() const override { return 91900; }
  long versionRuntimeCuDNN() const override { return 91900; }
  long versionCUDART() const override { return 13000; }
  double batchnormMinEpsilonCuDNN() const override { return 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 2; }
  DeviceIndex deviceCount() const override { return 2; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* address) const override { return ::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  Allocator* getCUDADeviceAllocator() const override { return GetAllocator(kCUDA); }
  void deviceSynchronize(DeviceIndex) const override {}
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY(emulator, library) {
  library.def("on_host", on_host);
  library.def("set_storage", set_storage);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

extern "C" {
int64_t current_device() { return current; }
void set_device(int64_t index) { current = index; }
}
