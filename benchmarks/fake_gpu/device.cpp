// Makes PyTorch's C++ core believe in one CUDA device, for as long as it is plugged in.
// No kernel lives here. Autograd and the operators only ask for the current device and stream.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstring>

namespace {

const c10::Device kDevice(c10::DeviceType::CUDA, 0);
const c10::Stream kStream(c10::Stream::DEFAULT, kDevice);

// Streams are modelled in Python, so C++ sees the default one only.
class OneDevice final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const noexcept override { return kStream; }
  c10::Stream getDefaultStream(c10::Device) const override { return kStream; }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return kStream; }

  // Only newer versions have this method, so it cannot be marked as an override.
  bool isStreamCapturing(const c10::Stream&) const { return false; }
};

// Autograd aborts on a CUDA tensor unless the build says that CUDA is its accelerator.
struct Accelerator final : at::CUDAHooksInterface {
  bool isBuilt() const { return true; }  // as above
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void init() const override {}
};

// PyTorch makes its hooks once, on import, and offers no way to change them. They are nothing but a
// pointer to their methods, so that pointer is exchanged.
static_assert(sizeof(at::CUDAHooksInterface) == sizeof(void*));
static_assert(sizeof(Accelerator) == sizeof(void*));

const OneDevice one_device;
const Accelerator accelerator;

const c10::impl::DeviceGuardImplInterface* real_guard;
void* real_hooks;

void* hooks() { return const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks()); }

auto& guard() { return c10::impl::device_guard_impl_registry[static_cast<size_t>(kDevice.type())]; }

}  // namespace

extern "C" void plug_in() {
  real_guard = guard().exchange(&one_device);
  std::memcpy(&real_hooks, hooks(), sizeof(void*));
  std::memcpy(hooks(), static_cast<const void*>(&accelerator), sizeof(void*));
}

extern "C" void unplug() {
  guard().store(real_guard);
  std::memcpy(hooks(), &real_hooks, sizeof(void*));
}
