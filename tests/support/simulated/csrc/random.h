// The device's random generators. As on a GPU, a seed gives other numbers here than it gives on the CPU.
#pragma once

#include <map>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>

#include "ordering.h"

namespace simulated {

struct DeviceGenerator : c10::GeneratorImpl {
  static constexpr uint64_t kSeedMask = 0x5bd1e995;  // any number but zero

  at::Generator engine = at::detail::createCPUGenerator();
  uint64_t given_seed = c10::default_rng_seed_val;

  explicit DeviceGenerator(c10::DeviceIndex index)
      : GeneratorImpl(c10::Device(c10::kCUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override {
    given_seed = seed;
    engine.set_current_seed(seed ^ kSeedMask);
  }

  uint64_t current_seed() const override {
    return given_seed;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return given_seed;
  }

  void set_offset(uint64_t) override {}

  uint64_t get_offset() const override {
    return 0;
  }

  void set_state(const c10::TensorImpl& state) override {
    engine.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine.unsafeGetGeneratorImpl()->get_state();
  }

  DeviceGenerator* clone_impl() const override {
    auto* clone = new DeviceGenerator(device_.index());
    clone->engine = engine.clone();
    clone->given_seed = given_seed;
    return clone;
  }
};

inline auto& default_generators = *new std::map<int, at::Generator>;

// A negative index stands for the current device.
inline const at::Generator& default_generator(c10::DeviceIndex index) {
  if (index < 0) {
    index = current_device;
  }
  Locked lock(state_mutex);
  if (!default_generators.count(index)) {
    default_generators.emplace(index, at::make_generator<DeviceGenerator>(index));
  }
  return default_generators.at(index);
}

// While one of these lives, CPU kernels draw from the current device's default generator.
class DrawFromDevice {
 public:
  DrawFromDevice() {
    cpu_.set_state(device_.get_state());
  }

  ~DrawFromDevice() {
    device_.set_state(cpu_.get_state());
    cpu_.set_state(cpu_state_);
  }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  at::Generator device_ = default_generator(current_device);
  at::Tensor cpu_state_ = cpu_.get_state();
};

}  // namespace simulated
