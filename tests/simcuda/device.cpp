// Gives a CPU build of torch a device called "cuda", whose memory is the host's. See kernels.py.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

static const c10::Device GPU(c10::kCUDA, 0);

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device exchangeDevice(c10::Device) const override { return GPU; }
  c10::Device getDevice() const override { return GPU; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, GPU);
  }
  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
  c10::Stream getNewStream(c10::Device d, int) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return s; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const c10::DeviceIndex) const override {}
};

struct Hooks : at::CUDAHooksInterface {  // autograd wants an accelerator
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  void init() const override {}
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
};

static int installed = [] {
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new Guard);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // already cached
  return 0;
}();

// The same memory under the other device's name.
static at::Tensor relabel(const at::Tensor& x) {
  bool up = x.is_cpu();
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::DataPtr data(const_cast<void*>(x.storage().data()), new c10::Storage(x.storage()), release,
                    up ? GPU : c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), x.storage().nbytes(), std::move(data),
                       up ? nullptr : c10::GetCPUAllocator(), /*resizable=*/!up);
  auto keys = c10::DispatchKeySet(up ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  auto y = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, x.dtype());
  y.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  return y;
}

// After a kernel has resized its out= argument.
static void adopt(const at::Tensor& x, const at::Tensor& y) {
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(y.storage());
  x.unsafeGetTensorImpl()->set_sizes_and_strides(y.sizes(), y.strides(), y.storage_offset());
}

TORCH_LIBRARY(simcuda, m) {
  m.def("relabel", relabel);
  m.def("adopt", adopt);
}

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
}
