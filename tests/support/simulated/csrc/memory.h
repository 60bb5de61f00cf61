// Device memory and pinned host memory. Each device block remembers its accesses, to find races and early frees.
#pragma once

#include <cstring>
#include <map>
#include <set>
#include <vector>

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "ordering.h"

namespace simulated {

using at::Tensor;

constexpr size_t kCapacity = 80ull << 30;
constexpr size_t kAlignment = 512;  // as in torch's caching allocator
constexpr int kPoison = 0xff;       // NaN in every floating-point type, so that reading new memory shows

struct Access {
  size_t begin;
  size_t end;
  Launch launch;
  bool writes;
  std::string op;

  std::string describe() const {
    return c10::str(op, writes ? " writes" : " reads", " on stream ", launch.stream);
  }
};

struct Block {
  void* data;
  size_t size;
  int stream;                      // the one that allocated it
  std::set<int> recorded_streams;  // by Tensor.record_stream
  std::vector<Access> accesses;
};

// A block that was freed while another stream might still be using it.
struct BusyBlock {
  size_t size;
  int stream;
  Access user;
};

inline auto& busy_blocks = *new std::vector<BusyBlock>;
inline auto& pinned_sizes = *new std::map<const char*, size_t>;
inline int64_t allocated_bytes = 0;
inline int64_t peak_bytes = 0;

// Before it reuses a block, the caching allocator waits for all work that its recorded streams had when it was freed.
inline bool allocator_waits_for(const Block& block, Launch launch) {
  for (int stream : block.recorded_streams) {
    if (finishes_before(launch, stream)) {
      return true;
    }
  }
  return false;
}

inline void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  Locked lock(state_mutex);
  allocated_bytes -= block->size;
  for (const Access& access : block->accesses) {
    if (!allocator_waits_for(*block, access.launch) && !finishes_before(access.launch, block->stream)) {
      busy_blocks.push_back({block->size, block->stream, access});
    }
  }
  free(block->data);
  delete block;
}

// Null for memory that is not the device's.
inline Block* block_of(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == free_block ? static_cast<Block*>(pointer.get_context()) : nullptr;
}

// The caching allocator may answer a stream's request at once with any large enough block that this stream has freed.
inline void check_for_early_free(size_t requested) {
  std::string fault;
  {
    Locked lock(state_mutex);
    std::erase_if(busy_blocks, [&](const BusyBlock& busy) {
      if (finishes_before(busy.user.launch, busy.stream)) {
        return true;
      }
      if (busy.stream != current_stream || requested > busy.size) {
        return false;
      }
      fault = c10::str("stream ", current_stream, " may reuse ", busy.size, " freed bytes that ", busy.user.describe());
      return true;
    });
  }
  if (!fault.empty()) {
    report("early-free", fault);
  }
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = nullptr;
    if (size) {
      bool fits = size < kCapacity && posix_memalign(&data, kAlignment, size) == 0;
      TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", size, " bytes.");
      check_for_early_free(size);
      memset(data, kPoison, size);
    }
    Locked lock(state_mutex);
    allocated_bytes += size;
    peak_bytes = std::max(peak_bytes, allocated_bytes);
    return {data, new Block{data, size, current_stream}, free_block, c10::Device(c10::kCUDA, current_device)};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    memcpy(to, from, size);
  }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = aligned_alloc(kAlignment, (size / kAlignment + 1) * kAlignment);
    memset(data, kPoison, size);
    Locked lock(state_mutex);
    pinned_sizes[static_cast<char*>(data)] = size;
    return {data, data, release, c10::Device(c10::kCPU)};
  }

  static void release(void* data) {
    Locked lock(state_mutex);
    pinned_sizes.erase(static_cast<char*>(data));
    free(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    memcpy(to, from, size);
  }
};

inline DeviceAllocator device_allocator;
inline PinnedAllocator pinned_allocator;

inline bool is_pinned(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  Locked lock(state_mutex);
  auto after = pinned_sizes.upper_bound(address);
  if (after == pinned_sizes.begin()) {
    return false;
  }
  auto [start, size] = *std::prev(after);
  return address <= start + size;
}

// The offset in its storage at which a tensor's last element ends.
inline size_t end_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
}

// Records that the current launch reads or writes a tensor, and reports a race with any other stream.
inline void record_access(const Tensor& tensor, bool writes, const std::string& op) {
  Block* block = tensor.numel() ? block_of(tensor.storage().data_ptr()) : nullptr;
  if (!block) {
    return;
  }
  std::string fault;
  {
    Locked lock(state_mutex);
    Access now{tensor.storage_offset() * tensor.itemsize(), end_of(tensor), current_launch(), writes, op};
    std::erase_if(block->accesses, [&](const Access& earlier) {
      bool same_bytes = earlier.begin == now.begin && earlier.end == now.end;
      bool superseded = earlier.launch.stream == current_stream && same_bytes && (writes || !earlier.writes);
      return superseded || host_waited_for(earlier.launch);
    });
    for (const Access& earlier : block->accesses) {
      bool overlaps = earlier.begin < now.end && now.begin < earlier.end;
      if (overlaps && (earlier.writes || writes) && !finishes_before(earlier.launch, current_stream)) {
        fault = c10::str(now.describe(), " what ", earlier.describe());
      }
    }
    block->accesses.push_back(now);
  }
  if (!fault.empty()) {
    report("race", fault);
  }
}

// A tensor over `storage` with the type, shape and strides of `like`.
inline Tensor view_of(c10::Storage storage, c10::DispatchKey key, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return view;
}

// A CPU tensor that shares a device tensor's memory, and keeps it alive.
inline Tensor host_view(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(
      !tensor.numel() || end_of(tensor) <= storage.nbytes(),
      "CUDA error: an illegal memory access was encountered (its storage was freed)");
  auto drop_reference = [](void* reference) { delete static_cast<c10::Storage*>(reference); };
  c10::DataPtr data(storage.mutable_data(), new c10::Storage(storage), drop_reference, c10::Device(c10::kCPU));
  c10::Storage shared(
      c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), c10::GetAllocator(c10::kCPU), true);
  return view_of(std::move(shared), c10::DispatchKey::CPU, tensor);
}

inline c10::Storage device_copy_of(const c10::Storage& storage) {
  c10::Storage copy(c10::Storage::use_byte_size_t(), storage.nbytes(), &device_allocator, true);
  if (storage.nbytes()) {
    memcpy(copy.mutable_data(), storage.data(), storage.nbytes());
  }
  return copy;
}

// FSDP2 frees and restores its gathered weights in this way.
inline void resize_storage(const Tensor& tensor, int64_t size) {
  c10::DeviceGuard guard(tensor.device());
  const c10::Storage& storage = tensor.storage();
  c10::DataPtr data = device_allocator.allocate(size);
  size_t kept = std::min<size_t>(size, storage.nbytes());
  if (kept) {
    memcpy(data.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

}  // namespace simulated
