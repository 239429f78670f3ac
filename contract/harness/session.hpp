#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/gpu.hpp"
#include "harness/call.hpp"
#include "harness/region.hpp"

namespace samebits::contract {

inline constexpr std::int64_t kGuardBytes = 4096;

// A device and a stream, with poisoned and guarded scratch memory for one trial at a time.
class Session {
 public:
  explicit Session(Device device);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_.get(); }
  [[nodiscard]] int max_sms() const { return max_sms_; }
  void wait() const { synchronize(device_, stream()); }

  // Queues a call, with a workspace of just the size that it asks for.
  void run(const Call& call, std::string_view variant = {});
  void copy(const TensorView& source, const TensorView& target) const;
  // These last until the next trial.
  TensorView scratch(DType dtype, const Dims& shape);
  std::span<std::byte> workspace(std::size_t bytes);
  // A copy that a graph does not refresh, like a value that the host read while capturing.
  TensorView snapshot(const TensorView& view);

  void begin_trial(int max_sms = 0);
  // Around this trial's scratch memory.
  [[nodiscard]] std::vector<Region> guards() const;
  // Runs `body` once, captures it, and returns a function that replays it in a later trial. A CPU has no
  // graphs, and calls `body` again.
  std::function<void()> record(const std::function<void()>& body);

  void restore(std::span<const Region> regions) const;
  // Waits for the stream.
  std::vector<Difference> compare(std::span<const Region> regions);

 private:
  struct Loan {
    std::byte* data;
    std::int64_t bytes;
    bool is_snapshot;
  };

  TensorView borrow(DType dtype, const Dims& shape, bool is_snapshot);
  void poison(const Loan& loan) const;

  Device device_;
  CurrentDevice current_;
  std::shared_ptr<CUstream_st> stream_;
  std::vector<Tensor> blocks_;    // Loan i lies in block i.
  std::vector<Tensor> outgrown_;  // Graphs may still point to them.
  std::vector<Loan> loans_;
  Tensor differences_;
  int max_sms_ = 0;
  bool capturing_ = false;
};

}  // namespace samebits::contract
