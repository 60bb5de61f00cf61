// Devices, streams and events, behind the interface through which torch reaches any accelerator's.
#pragma once

#include <chrono>

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "copies.h"

namespace simulated {

struct Event {
  Clock clock;  // of its stream, when it was recorded
  std::chrono::steady_clock::time_point time;
};

inline int streams_created = 0;

struct Runtime : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  // Devices

  c10::DeviceType type() const override {
    return c10::kCUDA;
  }

  DeviceIndex deviceCount() const noexcept override {
    return device_count;
  }

  Device getDevice() const override {
    return Device(c10::kCUDA, current_device);
  }

  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }

  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  void synchronizeDevice(DeviceIndex) const override {
    Clock everything{};
    for (const Clock& clock : stream_clocks) {
      merge(everything, clock);
    }
    host_waits(everything, "device");
  }

  // Streams. A process's devices share one set of them, since a rank uses one device.

  Stream stream_on(Device device, int id) const {
    return Stream(Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_stream);
  }

  Stream getDefaultStream(Device device) const override {
    return stream_on(device, 0);
  }

  Stream getNewStream(Device device, int /*priority*/) const override {
    Locked lock(state_mutex);
    return stream_on(device, 1 + streams_created++ % (kStreams - 1));
  }

  Stream getStreamFromGlobalPool(Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }

  bool queryStream(const Stream& stream) const override {
    host_observes(stream_clocks[stream.id()]);
    return true;
  }

  void synchronizeStream(const Stream& stream) const override {
    host_waits(stream_clocks[stream.id()], "stream");
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    Locked lock(state_mutex);
    if (Block* block = block_of(pointer)) {
      block->recorded_streams.insert(stream.id());
    }
  }

  // Events. One is null until it is first recorded.

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    Locked lock(state_mutex);
    if (!*event) {
      *event = new Event;
    }
    *static_cast<Event*>(*event) = {stream_clocks[stream.id()], std::chrono::steady_clock::now()};
  }

  void block(void* event, const Stream& stream) const override {
    if (event) {
      merge(stream_clocks[stream.id()], static_cast<Event*>(event)->clock);
    }
  }

  bool queryEvent(void* event) const override {
    if (event) {
      host_observes(static_cast<Event*>(event)->clock);
    }
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event) {
      host_waits(static_cast<Event*>(event)->clock, "event");
    }
  }

  // Kernels run as they are launched, so the wall time between two records is the device's time.
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

}  // namespace simulated
