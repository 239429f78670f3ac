#include "runtime/nccl.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <chrono>
#include <thread>
#include <utility>

#include "core/gpu.hpp"
#include "samebits/error.hpp"

namespace samebits {
namespace {

// Of ncclDataType_t and ncclRedOp_t.
constexpr int kUint8 = 1;
constexpr int kUint32 = 3;
constexpr int kSum = 0;

}  // namespace

void Nccl::load(const std::string& library) {
  library_ = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library_ == nullptr)
    throw DeviceError(fmt::format("ranks on GPUs need NCCL (pip install nvidia-nccl-cu13): {}", dlerror()));
}

void* Nccl::symbol(const char* name) const {
  void* found = dlsym(library_, name);
  if (found == nullptr) throw DeviceError(fmt::format("NCCL has no {}", name));
  return found;
}

// The arguments must have exactly the types that nccl.h gives them.
template <class... Arguments>
void Nccl::call(const char* name, Arguments... arguments) const {
  const CurrentDevice current(device_);
  const int result = reinterpret_cast<int (*)(Arguments...)>(symbol(name))(arguments...);
  if (result == 0) return;
  throw DeviceError(fmt::format(
      "{}: {}", name, reinterpret_cast<const char* (*)(int)>(symbol("ncclGetErrorString"))(result)));
}

Nccl::UniqueId Nccl::make_id() const {
  UniqueId id{};
  call("ncclGetUniqueId", &id);
  return id;
}

void Nccl::join(const UniqueId& id, int rank, int ranks) {
  const std::scoped_lock lock(in_use_);
  rank_ = rank;
  ranks_ = ranks;
  call("ncclCommInitRank", &communicator_, ranks, id, rank);
}

// Aborting frees the communicator, so it lets a call return first, unless that is stuck on the lost rank.
// NCCL ends the collectives at once, but returns only when every graph that holds one is destroyed.
void Nccl::abort() {
  const std::unique_lock lock(in_use_, std::chrono::seconds(2));
  void* communicator = std::exchange(communicator_, nullptr);
  if (communicator == nullptr) return;
  std::packaged_task<int(void*)> task(reinterpret_cast<int (*)(void*)>(symbol("ncclCommAbort")));
  aborted_ = task.get_future();
  std::thread(std::move(task), communicator).detach();
}

// The process may be about to unload CUDA.
Nccl::~Nccl() {
  if (aborted_.valid()) aborted_.wait_for(std::chrono::seconds(5));
}

void Nccl::all_gather(std::byte* all, std::size_t bytes, Stream stream) const {
  const std::scoped_lock lock(in_use_);
  call("ncclAllGather", all + rank_ * bytes, all, bytes, kUint8, communicator_, stream);
}

void Nccl::all_to_all(const std::byte* sent, std::byte* received, std::size_t bytes, Stream stream) const {
  const std::scoped_lock lock(in_use_);
  call("ncclGroupStart");
  for (int peer = 0; peer < ranks_; ++peer) {
    call("ncclSend", sent + peer * bytes, bytes, kUint8, peer, communicator_, stream);
    call("ncclRecv", received + peer * bytes, bytes, kUint8, peer, communicator_, stream);
  }
  call("ncclGroupEnd");
}

void Nccl::add_all(std::uint32_t* words, std::size_t count, Stream stream) const {
  const std::scoped_lock lock(in_use_);
  call("ncclAllReduce", words, words, count, kUint32, kSum, communicator_, stream);
}

}  // namespace samebits
