// Gives a CPU build of torch a "cuda" device whose memory is the host's. kernels.py does the rest.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "allocator.h"

using namespace c10;
using std::optional;

static thread_local DeviceIndex current = 0;

// A kernel has finished by the time that it returns, so streams and events have nothing to do.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return sim_memory.gpus; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < sim_memory.gpus, "CUDA error: invalid device ordinal");
    current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct CachingAllocatorOf : Allocator {
  bool is_pinned;
  explicit CachingAllocatorOf(bool is_pinned) : is_pinned(is_pinned) {}
  DataPtr allocate(size_t size) override {
    Device device = is_pinned ? Device(kCPU) : Device(kCUDA, current);
    if (!size) return {nullptr, device};
    void* start = is_pinned ? allocate_pinned(size) : allocate_on_card(size);
    return {start, start, &release, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
static CachingAllocatorOf card(false), pinned(true);
REGISTER_ALLOCATOR(kCUDA, &card);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return sim_memory.gpus; }
  int getNumGPUs() const override { return sim_memory.gpus; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  bool isPinnedPtr(const void* data) const override { return sim_pool_at((int64_t)data) == PINNED; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

static const DispatchKeySet ON_CARD(DispatchKey::CUDA), ON_HOST(DispatchKey::CPU);

static at::Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>,
                        optional<Device> device, optional<bool>, optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &card, ON_CARD, dtype_or_default(dtype), format);
}

static at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype,
                                optional<Layout>, optional<Device> device, optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &card, ON_CARD, dtype_or_default(dtype));
}

// A CPU tensor at the same addresses, with no claim on them.
static at::Tensor host(const at::Tensor& x) {
  DataPtr data(x.storage().mutable_data(), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), x.storage().nbytes(), std::move(data));
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), ON_HOST, x.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  return alias;
}

static void resize(Storage storage, int64_t size) {
  OptionalDeviceGuard guard(storage.device());
  auto data = card.allocate(size);
  if (size_t kept = std::min<size_t>(size, storage.nbytes()))
    memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("host", host);
  library.def("resize", resize);
}
