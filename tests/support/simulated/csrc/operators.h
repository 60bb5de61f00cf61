// Runs any operator on device tensors: its CPU kernel does the work, on views of the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "copies.h"
#include "random.h"

namespace simulated {

// These only describe memory, and launch nothing.
inline const std::set<std::string> kViewOps{
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_", "set_", "is_set_to"};

// The host needs a value from these, or the size of their result, and so waits for the device.
inline const std::set<std::string> kBlockingOps{
    "_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "equal",
    "bincount"};

// Replaces a tensor, or each tensor of a list, by `convert` of it.
template <typename Convert>
void convert_tensors(c10::IValue& value, Convert convert) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = convert(value.toTensor());
  } else if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); index++) {
      c10::IValue item = list.get(index);
      if (item.isTensor() && item.toTensor().defined()) {
        list.set(index, convert(item.toTensor()));
      }
    }
    value = list;
  }
}

// One call of an operator. It takes its arguments from the top of the dispatcher's stack, and leaves its results there.
class KernelCall {
 public:
  KernelCall(const c10::OperatorHandle& op, std::string name, torch::jit::Stack& stack)
      : op_(op), name_(std::move(name)), stack_(stack), blocks_host_(kBlockingOps.count(name_)) {}

  void run() {
    start_launch();
    const auto& arguments = op_.schema().arguments();
    for (size_t index = 0; index < arguments.size(); index++) {
      move_to_host(arguments[index], stack_[stack_.size() - arguments.size() + index]);
    }

    c10::DeviceGuard guard(device_.value_or(c10::Device(c10::kCUDA, current_device)));
    run_cpu_kernel();
    follow_resized_outputs();

    for (size_t index = stack_.size() - op_.schema().returns().size(); index < stack_.size(); index++) {
      convert_tensors(stack_[index], [&](const Tensor& result) { return result_on_device(result); });
    }
    if (blocks_host_) {
      host_waits(stream_clocks[current_stream], name_);
    }
  }

 private:
  struct Operand {
    Tensor on_device;
    Tensor on_host;
    bool written;
  };

  void move_to_host(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice()) {
      device_ = value.toDevice();
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator()) {
      auto* generator = dynamic_cast<DeviceGenerator*>(value.toGenerator().unsafeGetGeneratorImpl());
      TORCH_CHECK(generator, "Expected a 'cuda' device type for generator but found 'cpu'");
      value = at::Generator(generator->engine);
      has_generator_ = true;
    } else {
      convert_tensors(value, [&](const Tensor& tensor) { return operand_on_host(argument, tensor); });
    }
  }

  Tensor operand_on_host(const c10::Argument& argument, const Tensor& tensor) {
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = argument.name() == "indices" && (name_.starts_with("index") || name_.starts_with("_index_put"));
    if (is_index && (tensor.scalar_type() == c10::kBool || tensor.is_cpu())) {
      blocks_host_ = true;
    }

    if (!tensor.is_cuda()) {
      // CUDA takes indices and scalar inputs from the host, though not in the fused optimizers.
      bool is_scalar_input = tensor.dim() == 0 && !written && !name_.starts_with("_fused_");
      TORCH_CHECK(
          is_index || is_scalar_input,
          "Expected all tensors to be on the same device, but found at least two devices, cuda and cpu, in ", name_);
      return tensor;
    }
    TORCH_CHECK(
        !device_ || device_ == tensor.device(),
        "Expected all tensors to be on the same device, but found ", *device_, " and ", tensor.device(), " in ", name_);
    device_ = tensor.device();
    record_access(tensor, written, name_);

    // A tensor that is passed twice stays one tensor: kernels check for that.
    for (Operand& operand : operands_) {
      if (operand.on_device.is_same(tensor)) {
        operand.written |= written;
        return operand.on_host;
      }
    }
    operands_.push_back({tensor, host_view(tensor), written});
    return operands_.back().on_host;
  }

  void run_cpu_kernel() {
    std::optional<DrawFromDevice> random_numbers;
    if (op_.hasTag(at::Tag::nondeterministic_seeded) && !has_generator_) {
      random_numbers.emplace();
    }
    c10::impl::ExcludeDispatchKeyGuard below_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
  }

  // A kernel may give an `out` tensor another shape, and with it new memory.
  void follow_resized_outputs() {
    for (const auto& [on_device, on_host, written] : operands_) {
      if (!written) {
        continue;
      }
      if (on_host.storage().data() != on_device.storage().data()) {
        c10::Storage grown = device_copy_of(on_host.storage());
        on_device.storage().set_data_ptr_noswap(std::move(grown.mutable_data_ptr()));
        on_device.storage().set_nbytes(on_host.storage().nbytes());
      }
      if (on_device.sizes() != on_host.sizes() || on_device.strides() != on_host.strides()) {
        on_device.unsafeGetTensorImpl()->set_sizes_and_strides(
            on_host.sizes(), on_host.strides(), on_host.storage_offset());
      }
    }
  }

  // A result is an operand, a view of one, or new.
  Tensor result_on_device(const Tensor& result) {
    if (!result.is_cpu()) {
      return result;
    }
    for (const Operand& operand : operands_) {
      if (operand.on_host.is_same(result)) {
        return operand.on_device;
      }
    }
    for (const Operand& operand : operands_) {
      if (operand.on_host.is_alias_of(result)) {
        return view_of(operand.on_device.storage(), c10::DispatchKey::CUDA, result);
      }
    }
    Tensor created = view_of(device_copy_of(result.storage()), c10::DispatchKey::CUDA, result);
    record_access(created, true, name_);
    return created;
  }

  const c10::OperatorHandle& op_;
  const std::string name_;
  torch::jit::Stack& stack_;
  bool blocks_host_;
  bool has_generator_ = false;
  std::optional<c10::Device> device_;
  std::vector<Operand> operands_;
};

// The dispatcher's fallback for every operator without a kernel for "cuda".
inline void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& qualified = op.schema().name();
  std::string name = qualified.substr(qualified.find("::") + 2);
  if (kViewOps.count(name)) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  } else {
    KernelCall(op, std::move(name), *stack).run();
  }
}

}  // namespace simulated
