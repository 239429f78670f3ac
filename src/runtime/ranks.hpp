// The processes that divide a model. They only move bytes: see docs/several-gpus.md.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "runtime/shares.hpp"

namespace samebits {

class Links;
class Nccl;
struct Link;

struct Membership {
  int rank = 0;
  int size = 1;
  Device device;
  bool on_one_machine = true;
  std::string build;  // All ranks must have the same.
  std::string nccl_library;
  bool is_led = true;  // By rank 0. Otherwise all ranks run the same program.
};

// What one rank has queued on its device.
struct Traffic {
  std::int64_t collectives = 0;
  std::int64_t received_bytes = 0;
};

// Every rank makes the same collective calls in the same order, from one thread at a time. They throw
// DeviceError once a rank is lost.
class Ranks {
 public:
  // One rank, whose collectives do nothing.
  Ranks();
  // Without links it stands in for one of several, to weigh or time its share: the others send it zeros.
  Ranks(Membership membership, std::vector<Link> links);
  ~Ranks();

  static const Ranks& alone();

  [[nodiscard]] int rank() const { return own_.rank; }
  [[nodiscard]] int size() const { return own_.size; }
  [[nodiscard]] const Membership& membership() const { return own_; }
  [[nodiscard]] Shares shares(std::int64_t total, std::int64_t unit = 1) const {
    return Shares(total, unit, size(), rank());
  }
  // This rank's part of the memory that is free on its device.
  [[nodiscard]] std::size_t obtainable_bytes(Device device) const;

  // Collectives on the device. Each tensor is packed, with a part for each rank along its first axis.
  void all_gather(const TensorView& all, Stream stream) const;
  void all_to_all(const TensorView& sent, const TensorView& received, Stream stream) const;
  // For a packed tensor of whole 32-bit words, each of which is zero on all ranks but one. All then have
  // that.
  void overlay(const TensorView& all, Stream stream) const;
  [[nodiscard]] Traffic traffic() const { return traffic_; }

  // Collectives on the host.
  template <class Value>
  [[nodiscard]] Value of_first(Value value) const {
    static_assert(std::is_trivially_copyable_v<Value>);
    broadcast(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }
  template <class Vector>
  void take_from_first(Vector& values) const {
    values.resize(of_first(values.size()));
    broadcast(std::as_writable_bytes(std::span(values)));
  }
  [[nodiscard]] std::int64_t least(std::int64_t value) const;
  // Each rank finds its own `what`. If that throws an Error on any, or if they differ, all throw.
  void agree_on(const std::string& what, const std::function<std::string()>& find) const;

  // While one lives, this rank waits for work of them all that should take about `seconds` on an H100.
  class Deadline {
   public:
    Deadline(const Ranks& ranks, double seconds);
    Deadline(const Deadline&) = delete;
    Deadline& operator=(const Deadline&) = delete;
    ~Deadline();

   private:
    Links* links_;
  };

  // Ends the ranks, when this one cannot keep up with the others.
  void fail(const std::string& reason) const;
  [[nodiscard]] bool has_failed() const;
  void require_alive() const;

 private:
  // Of `bytes`, it receives the other ranks' parts.
  void begin_collective(std::size_t bytes) const;
  void broadcast(std::span<std::byte> bytes) const;
  void gather_on_host(std::span<std::byte> all) const;
  void exchange_on_host(std::span<const std::byte> sent, std::span<std::byte> received) const;
  [[nodiscard]] std::vector<std::string> of_all(const std::string& text) const;

  Membership own_;
  mutable Traffic traffic_;
  std::unique_ptr<Nccl> nccl_;
  std::unique_ptr<Links> links_;  // They abort NCCL as they end.
};

}  // namespace samebits
