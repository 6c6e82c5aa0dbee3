// A CUDA backend for a CPU build of torch. Its tensors say that they are on "cuda:N", and live in host memory.
//
// Torch finds a backend through four registrations, which are the four parts of this file: a device guard, an
// allocator, the CUDA hooks with their generators, and a kernel for each op. It must be loaded before `import torch`.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <map>

using namespace c10;
using at::Generator;
using at::Tensor;

namespace {

const int card_count = std::atoi(std::getenv("SIMULATED_GPU_COUNT"));
// In bytes, for each card.
const int64_t memory_limit = std::atoll(std::getenv("SIMULATED_GPU_MEMORY"));

// ---- Devices ----

// As in CUDA, each thread has a current device.
thread_local DeviceIndex current_index = 0;

// The card that a device argument means: plain "cuda", or none at all, is the current one.
Device card_for(std::optional<Device> device) {
  return Device(kCUDA, device && device->has_index() ? device->index() : current_index);
}

// Every op has finished when it returns, so there is one stream, and nothing to wait for.
struct CardGuard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return card_count; }
  Device getDevice() const override { return Device(kCUDA, current_index); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < card_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current_index = card_for(device).index(); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, card_for(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, CardGuard);

// ---- Memory ----

struct Usage {
  std::atomic<int64_t> now{0}, peak{0};
};
// By card. It is never freed, as tensors may outlive this library's globals.
Usage* const usage = new Usage[card_count];

// Host memory that is labelled with the current card, and counted.
struct CardAllocator : Allocator {
  struct Block {
    void* data;
    int64_t bytes;
    Usage& card;
  };

  DataPtr allocate(size_t size) override {
    int64_t bytes = size;
    Usage& card = usage[current_index];
    bool fits = card.now + bytes <= memory_limit;
    TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    card.peak = std::max<int64_t>(card.peak, card.now += bytes);
    auto block = new Block{alloc_cpu(size), bytes, card};
    return {block->data, block, release, Device(kCUDA, current_index)};
  }

  static void release(void* context) {
    auto block = static_cast<Block*>(context);
    block->card.now -= block->bytes;
    free_cpu(block->data);
    delete block;
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
} card_allocator;

// ---- Random numbers ----

// A CPU generator that says it belongs to a card.
struct CardGenerator : GeneratorImpl {
  Generator on_cpu = at::detail::createCPUGenerator();

  explicit CardGenerator(DeviceIndex index) : GeneratorImpl(Device(kCUDA, index), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { on_cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return on_cpu.current_seed(); }
  uint64_t seed() override { return on_cpu.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const TensorImpl& state) override { on_cpu.unsafeGetGeneratorImpl()->set_state(state); }
  intrusive_ptr<TensorImpl> get_state() const override { return on_cpu.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override {
    auto copy = new CardGenerator(device().index());
    copy->on_cpu = on_cpu.clone();
    return copy;
  }
};

// A CPU build gives Python no way to ask for these. So the first generator that is made for a card becomes its default
// one, and torch_patches.py makes them all before any other code runs.
auto& default_generators = *new std::map<DeviceIndex, Generator>;

const Generator& default_generator(DeviceIndex index) {
  return default_generators.at(index < 0 ? current_index : index);
}

Generator new_generator(DeviceIndex index) {
  index = index < 0 ? current_index : index;
  Generator generator = at::make_generator<CardGenerator>(index);
  default_generators.try_emplace(index, generator);
  return generator;
}

// ---- Kernels ----

Tensor with_layout_of(const Tensor& model, Storage storage, DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// A CPU tensor over the same memory, which it does not own.
Tensor cpu_alias(const Tensor& tensor) {
  DataPtr borrowed(tensor.storage().mutable_data(), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(borrowed), GetCPUAllocator(), true);
  return with_layout_of(tensor, std::move(storage), DispatchKey::CPU);
}

DataPtr copy_to_card(const Storage& storage, Device card) {
  DeviceGuard guard(card);
  DataPtr copy = card_allocator.allocate(storage.nbytes());
  if (storage.nbytes() > 0) std::memcpy(copy.get(), storage.data(), storage.nbytes());
  return copy;
}

// Replaces each tensor in an argument or a result of an op.
template <class Change>
void change_tensors(IValue& value, Change change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList()) {
    List<Tensor> changed;
    for (Tensor tensor : value.toTensorList()) changed.push_back(change(tensor));
    value = changed;
  } else if (value.isOptionalTensorList()) {
    List<std::optional<Tensor>> changed;
    for (std::optional<Tensor> tensor : value.toOptionalTensorList()) {
      changed.push_back(tensor ? std::optional(change(*tensor)) : tensor);
    }
    value = changed;
  }
}

// One call of an op on a card. The CPU's kernel runs on aliases of the arguments, and its results move to the card.
class CardCall {
 public:
  CardCall(const OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), name_(op.schema().name()), stack_(stack), first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    for (size_t at = first_; at < stack_.size(); at++) take_argument(stack_[at]);
    bool may_cross = name_ == "aten::copy_" || name_.starts_with("aten::_foreach");
    TORCH_CHECK(may_cross || !stray_, "Expected all tensors to be on the same device, but found at least two devices, ",
                card(), " and ", *stray_, "! (", name_, ")");
    use_cpu_generator();
    {
      // Autograd, autocast and Python modes have seen this op already, and must not see its parts.
      impl::ExcludeDispatchKeyGuard seen(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset |
                                         python_ks);
      op_.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack_);
    }
    follow_resized_aliases();
    for (size_t at = first_; at < stack_.size(); at++) {
      change_tensors(stack_[at], [&](const Tensor& result) { return result_on_card(result); });
    }
  }

 private:
  Device card() const { return card_for(card_); }

  void take_argument(IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      card_ = card_for(value.toDevice());
      value = Device(kCPU);
    }
    bool are_indices = value.isOptionalTensorList() && name_.find("index") != std::string::npos;
    change_tensors(value, [&](const Tensor& tensor) { return argument_on_cpu(tensor, are_indices); });
  }

  // As in CUDA, the only CPU tensors that an op takes are 0-dim ones and indices.
  Tensor argument_on_cpu(const Tensor& tensor, bool is_index) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      if (tensor.dim() > 0 && !is_index) stray_ = tensor.device();
      arguments_.emplace_back(tensor, tensor);
      return tensor;
    }
    if (!card_) card_ = tensor.device();
    if (*card_ != tensor.device()) stray_ = tensor.device();
    for (auto& [given, alias] : arguments_) {
      if (given.is_same(tensor)) return alias;
    }
    return arguments_.emplace_back(tensor, cpu_alias(tensor)).second;
  }

  void use_cpu_generator() {
    std::optional<int> position = op_.schema().argumentIndexWithName("generator");
    if (!position) return;
    IValue& value = stack_[first_ + *position];
    Generator generator = value.isNone() ? default_generator(card().index()) : value.toGenerator();
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    value = static_cast<CardGenerator*>(generator.unsafeGetGeneratorImpl())->on_cpu;
  }

  // A kernel may give an `out` argument a new shape, and new memory.
  void follow_resized_aliases() {
    for (auto& [given, alias] : arguments_) {
      if (!given.is_cuda()) continue;
      if (alias.storage().data() != given.storage().data()) {
        given.storage().set_data_ptr_noswap(copy_to_card(alias.storage(), given.device()));
        given.storage().set_nbytes(alias.storage().nbytes());
      }
      if (alias.sizes() != given.sizes() || alias.strides() != given.strides()) {
        given.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
      }
    }
  }

  // An in-place op returns the argument that it was given. Any other result is new.
  Tensor result_on_card(const Tensor& result) {
    if (!result.defined()) return result;
    for (auto& [given, alias] : arguments_) {
      if (alias.is_same(result)) return given;
    }
    const Storage& values = result.storage();
    Storage storage(Storage::use_byte_size_t(), values.nbytes(), copy_to_card(values, card()), &card_allocator, true);
    return with_layout_of(result, std::move(storage), DispatchKey::CUDA);
  }

  const OperatorHandle& op_;
  const std::string& name_;
  // The arguments lie at the stack's end, from `first_` on. The results replace them.
  torch::jit::Stack& stack_;
  const size_t first_;
  // The card of the first argument that has one, and the device of any argument that is elsewhere.
  std::optional<Device> card_, stray_;
  // Each tensor argument as it was given, and as the CPU's kernel gets it.
  std::vector<std::pair<Tensor, Tensor>> arguments_;
};

void run_cpu_kernel(const OperatorHandle& op, torch::jit::Stack* stack) { CardCall(op, *stack).run(); }

// The ops below make memory or share it, which a CardCall cannot do: its results are copies.

Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard guard(card_for(device));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &card_allocator, keys, dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(card_for(device));
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &card_allocator, keys, dtype_or_default(dtype));
}

Tensor& set_to_part(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (stride.size() == size.size()) {
    impl->set_sizes_and_strides(size, stride, offset);
  } else {
    impl->set_sizes_contiguous(size);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

Tensor& set_to_storage(Tensor& tensor, Storage storage) {
  int64_t length = storage.nbytes() / tensor.element_size();
  return set_to_part(tensor, std::move(storage), 0, {length}, {1});
}

Tensor& set_to_tensor(Tensor& tensor, const Tensor& other) {
  return set_to_part(tensor, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  SetAllocator(kCUDA, &card_allocator);
  library.impl("empty.memory_format", ::empty);
  library.impl("empty_strided", ::empty_strided);
  library.impl("set_.source_Storage_storage_offset", set_to_part);
  library.impl("set_.source_Storage", set_to_storage);
  library.impl("set_.source_Tensor", set_to_tensor);
  // A view only changes sizes and strides, so torch's own code serves any device.
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
}

// What torch's core asks of CUDA. Its registry looks for this class name, in this namespace.
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return card_count; }
  int getNumGPUs() const override { return card_count; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &card_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// For torch_patches.py.
extern "C" {
int simulated_device_count() { return card_count; }
int simulated_current_device() { return current_index; }
void simulated_set_device(int index) { current_index = index; }
int64_t simulated_bytes_in_use(int index) { return usage[index].now; }
int64_t simulated_peak_bytes(int index) { return usage[index].peak; }
void simulated_reset_peak(int index) { usage[index].peak = usage[index].now.load(); }

// Registered op by op, since a fallback for the whole backend would lose to an op's composite kernel.
void simulated_use_cpu_kernel(const char* op) {
  static auto library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(op, torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel>());
}
}
