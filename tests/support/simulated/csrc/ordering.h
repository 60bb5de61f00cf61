// What is known to have finished before what, tracked with vector clocks.
//
// Every kernel really runs at once, on the calling thread. The clocks say what a real device would guarantee: work on
// one stream is in order, and work on two streams is in order only after one has waited for the other.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <mutex>
#include <string>

#include <c10/core/Device.h>

namespace simulated {

constexpr int kStreams = 96;  // torch also hands out streams from a pool of fixed size

// For each stream, how many of its launches are known to have finished.
using Clock = std::array<uint64_t, kStreams>;

// One launch of a kernel, a copy or a collective.
struct Launch {
  int stream;
  uint64_t number;
};

// Guards all of the device's state: autograd and data loaders use the device from threads of their own.
// This and the other containers are never destroyed, because tensors are still freed after static destructors have run.
inline std::recursive_mutex& state_mutex = *new std::recursive_mutex;
using Locked = std::lock_guard<std::recursive_mutex>;

inline Clock stream_clocks[kStreams]{};
inline Clock host_clock{};
inline int device_count = 1;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local int current_stream = 0;

// Python's function that is told of faults and of the host's waits.
using Reporter = void (*)(const char* kind, const char* text);
inline Reporter reporter = nullptr;

// It takes the GIL, so the caller must not hold state_mutex.
inline void report(const char* kind, const std::string& text) {
  if (reporter) {
    reporter(kind, text.c_str());
  }
}

// Makes `waiter` know all that `other` knows.
inline void merge(Clock& waiter, const Clock& other) {
  Locked lock(state_mutex);
  for (int stream = 0; stream < kStreams; stream++) {
    waiter[stream] = std::max(waiter[stream], other[stream]);
  }
}

inline void start_launch() {
  Locked lock(state_mutex);
  stream_clocks[current_stream][current_stream]++;
}

inline Launch current_launch() {
  return {current_stream, stream_clocks[current_stream][current_stream]};
}

inline bool host_waited_for(Launch launch) {
  return host_clock[launch.stream] >= launch.number;
}

// Whether `launch` finishes before anything that `stream` starts from now on.
inline bool finishes_before(Launch launch, int stream) {
  return stream_clocks[stream][launch.stream] >= launch.number || host_waited_for(launch);
}

}  // namespace simulated
