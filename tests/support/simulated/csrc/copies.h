// Copies between the host and the device, and the host's waits for the device.
#pragma once

#include "memory.h"

namespace simulated {

// An asynchronous copy into pinned memory. It arrives only after a wait, so code that does not wait reads old values.
struct Download {
  Tensor destination;
  Tensor values;
  Launch launch;
};

inline auto& downloads = *new std::vector<Download>;

// Completes the downloads whose launch satisfies `has_finished`.
template <typename Predicate>
void complete_downloads(Predicate has_finished) {
  std::vector<Download> finished;
  {
    Locked lock(state_mutex);
    std::vector<Download> pending;
    for (Download& download : downloads) {
      auto& list = has_finished(download.launch) ? finished : pending;
      list.push_back(std::move(download));
    }
    downloads.swap(pending);
  }
  for (Download& download : finished) {
    download.destination.copy_(download.values);
  }
}

// The host learns, without blocking, that the work in `clock` has finished.
inline void host_observes(const Clock& clock) {
  merge(host_clock, clock);
  complete_downloads(host_waited_for);
}

inline void host_waits(const Clock& clock, const std::string& reason) {
  host_observes(clock);
  report("sync", reason);
}

// aten::copy_, where at least one side is on the device.
inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_meta() || !to.numel()) {
    return to;
  }
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  start_launch();

  Tensor source = from;
  if (from.is_cuda()) {
    record_access(from, false, "copy_");
    source = host_view(from);
  } else {
    complete_downloads([](Launch launch) { return finishes_before(launch, current_stream); });
  }

  if (to.is_cuda()) {
    record_access(to, true, "copy_");
    if (from.is_cpu() && !non_blocking) {
      host_waits(stream_clocks[current_stream], "copy to device");
    }
    host_view(to).copy_(source);
  } else if (non_blocking && is_pinned(to.const_data_ptr())) {
    Download download{view_of(to.storage(), c10::DispatchKey::CPU, to), source.clone(), current_launch()};
    Locked lock(state_mutex);
    downloads.push_back(std::move(download));
  } else {
    host_waits(stream_clocks[current_stream], "copy to host");
    to.copy_(source);
  }
  return to;
}

}  // namespace simulated
