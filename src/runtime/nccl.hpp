// The few calls of NCCL that ranks need. It is loaded only then, so a build needs none of its files.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <future>
#include <mutex>
#include <string>

#include "samebits/device.hpp"

namespace samebits {

class Nccl {
 public:
  struct UniqueId {
    std::array<char, 128> bytes;
  };

  explicit Nccl(Device device) : device_(device) {}
  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;
  ~Nccl();

  // Throws DeviceError if it cannot. It comes before all but abort().
  void load(const std::string& library);
  [[nodiscard]] UniqueId make_id() const;
  // Returns when all ranks have called it.
  void join(const UniqueId& id, int rank, int ranks);
  // Ends the collectives in flight, which leave their outputs undefined. Any thread may call it.
  void abort();

  // Each buffer has a part of `bytes` for each rank.
  void all_gather(std::byte* all, std::size_t bytes, Stream stream) const;
  void all_to_all(const std::byte* sent, std::byte* received, std::size_t bytes, Stream stream) const;
  // Adds the ranks' words, in place.
  void add_all(std::uint32_t* words, std::size_t count, Stream stream) const;

 private:
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const;
  [[nodiscard]] void* symbol(const char* name) const;

  void* library_ = nullptr;
  Device device_;
  int rank_ = 0;
  int ranks_ = 1;
  mutable std::timed_mutex in_use_;
  void* communicator_ = nullptr;
  std::future<int> aborted_;
};

}  // namespace samebits
