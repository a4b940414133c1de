// The native half of the fake device: torch's PrivateUse1 backend, with two cards.
//
// A card's memory is host memory with another label. So one function, `run_on_cpu`, serves every
// operator: it applies CUDA's rules on mixing devices, relabels the arguments as CPU tensors, calls
// the CPU's kernel, and relabels the results. ATen.h is left out, as it takes long to compile.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

using at::Generator;
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::IValue;
using c10::Stream;

constexpr auto FAKE = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex CARDS = 2;
thread_local DeviceIndex current = 0;  // As in CUDA, each thread starts on the first card.

Device card(DeviceIndex index) { return Device(FAKE, index < 0 ? current : index); }

// All work is done when its call returns, so streams and events have nothing to wait for.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return FAKE; }
  DeviceIndex deviceCount() const noexcept override { return CARDS; }
  Device getDevice() const override { return card(current); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < CARDS, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    current = card(device.index()).index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, card(device.index()));
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct CardAllocator : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override { return {}; }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override {}
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, card(current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {  // Copy-on-write asks.
    return !c10::impl::cow::is_cow_data_ptr(data);
  }
} allocator;
REGISTER_ALLOCATOR(FAKE, &allocator);

// It draws what a CPU's generator draws from the same seed, but has a state of its own.
struct CardGenerator : c10::GeneratorImpl {
  Generator cpu = at::detail::createCPUGenerator();

  explicit CardGenerator(DeviceIndex index)
      : GeneratorImpl(card(index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t offset) override { cpu.set_offset(offset); }
  uint64_t get_offset() const override { return cpu.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    cpu.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return cpu.unsafeGetGeneratorImpl()->get_state();
  }
  CardGenerator* clone_impl() const override {
    auto* copy = new CardGenerator(device().index());
    copy->cpu = cpu.clone();
    return copy;
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  std::array<Generator, CARDS> defaults{getNewGenerator(0), getNewGenerator(1)};

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return CARDS; }
  DeviceIndex getCurrentDevice() const override { return current; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<CardGenerator>(index);
  }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return defaults.at(card(index).index());
  }
};
Hooks* const hooks = [] {
  auto* made = new Hooks;
  at::RegisterPrivateUse1HooksInterface(made);
  return made;
}();

// The same memory, as a tensor of another device.
Tensor relabelled(const Tensor& tensor, Device device) {
  bool refused = !device.is_cpu() && tensor.scalar_type() == at::kDouble;
  TORCH_CHECK_TYPE(!(refused && std::getenv("FAKE_DEVICE_NO_FLOAT64")), "This device has no float64");
  auto* owner = new c10::Storage(tensor.storage());
  auto release = [](void* held) { delete static_cast<c10::Storage*>(held); };
  c10::Storage storage(
      c10::Storage::use_byte_size_t(), owner->nbytes(),
      c10::DataPtr(const_cast<void*>(owner->data()), owner, release, device),
      c10::GetAllocator(device.type()), /*resizable=*/true);
  auto key = device.is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), tensor.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(
      tensor.sizes(), tensor.strides(), tensor.storage_offset());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

// The value, with `change` applied to each tensor in it.
IValue with_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? change(value.toTensor()) : value;
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList items(value.toList().elementType());
  for (const IValue& item : value.toListRef()) {
    items.push_back(with_tensors(item, change));
  }
  return items;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// The card that a call runs on. As in CUDA, the CPU may add only scalars and an index's positions.
Device card_of(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> values) {
  const bool copies = schema.name() == "aten::copy_";  // Between any two devices.
  std::optional<Device> found;
  auto meet = [&](Device device) {
    TORCH_CHECK(
        !found || *found == device, "Expected all tensors to be on the same device, but ",
        schema.name(), " got ", *found, " and ", device);
    found = device;
  };
  for (size_t place = 0; place < values.size(); place++) {
    const c10::Argument& argument = schema.arguments()[place];
    const IValue& value = values[place];
    if (value.isDevice()) {
      meet(card(value.toDevice().index()));
    }
    with_tensors(value, [&](const Tensor& tensor) {
      bool scalar = tensor.dim() == 0 && !is_written(argument);
      bool positions = argument.name() == "indices" && value.isList();
      bool exempt = tensor.is_cpu() ? scalar || positions || copies : copies && found;
      if (!exempt) {
        meet(tensor.device());
      }
      return tensor;
    });
  }
  return found.value_or(card(current));
}

Generator cpu_generator(const IValue& given, Device device) {
  Generator own = given.isNone() ? hooks->getDefaultGenerator(device.index()) : given.toGenerator();
  TORCH_CHECK(own.device().type() == FAKE, "Expected a 'fake' generator, but found ", own.device());
  return own.get<CardGenerator>()->cpu;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto &arguments = schema.arguments(), &returns = schema.returns();
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  const size_t first = stack->size() - arguments.size();
  const std::vector<IValue> given(stack->begin() + first, stack->end());
  const Device device = card_of(schema, given);
  const c10::DeviceGuard guard(device);

  // These only describe memory, and their CPU kernels do that for any device.
  bool is_view = !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
  if (is_view || schema.name() == "aten::set_" || schema.name() == "aten::resize_") {
    return op.redispatchBoxed(cpu, stack);
  }

  std::unordered_map<c10::TensorImpl*, Tensor> on_cpu;
  for (size_t place = 0; place < given.size(); place++) {
    IValue& value = (*stack)[first + place];
    if (value.isDevice()) {
      value = Device(c10::kCPU);
    } else if (arguments[place].name() == "generator") {
      value = cpu_generator(value, device);
    } else {
      value = with_tensors(value, [&](const Tensor& tensor) {
        if (tensor.is_cpu()) {
          return tensor;
        }
        if (is_written(arguments[place])) {
          tensor.storage().mutable_data();  // Memory that is shared copy-on-write is copied now.
        }
        auto* key = tensor.unsafeGetTensorImpl();
        return on_cpu.try_emplace(key, relabelled(tensor, c10::kCPU)).first->second;
      });
    }
  }
  op.redispatchBoxed(cpu, stack);

  for (auto& [original, tensor] : on_cpu) {  // The kernel may have resized an `out=` argument.
    if (tensor.storage().data() != original->storage().data()) {
      original->set_storage_keep_dtype(relabelled(tensor, device).storage());
    }
    if (tensor.sizes() != original->sizes() || tensor.strides() != original->strides()) {
      original->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    }
  }
  for (size_t place = 0; place < returns.size(); place++) {
    IValue& value = (*stack)[first + place];
    if (!is_written(returns[place])) {
      value = with_tensors(value, [&](const Tensor& made) { return relabelled(made, device); });
      continue;
    }
    for (size_t source = 0; source < given.size(); source++) {
      const c10::AliasInfo* alias = arguments[source].alias_info();
      if (alias && *alias == *returns[place].alias_info()) {
        value = given[source];
      }
    }
  }
}

void default_generator(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = hooks->getDefaultGenerator(stack->back().toInt());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// torch's own kernels for these would come before the fallback, and they expect a real backend.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : {"copy_", "convolution", "convolution_backward", "mse_loss"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY(fake, library) {
  library.def(
      "default_generator(int card) -> Generator",
      torch::CppFunction::makeFromBoxedFunction<&default_generator>());
}
