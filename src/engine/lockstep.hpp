// Every rank runs the same engines on its share of the weights. Rank 0 is the one that is called. It tells
// the others of each call that changes an engine, and their schedulers then decide as its own does.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "runtime/ranks.hpp"
#include "samebits/engine.hpp"

namespace samebits {

// Any threads may call it. On one rank, and on those that follow, it tells nothing and only runs the bodies.
class Lockstep {
 public:
  using Id = std::int64_t;  // Of a model or an engine.
  using Body = std::function<void()>;

  Lockstep() = default;
  Lockstep(Membership membership, std::vector<Link> links);

  [[nodiscard]] const Ranks& ranks() const { return ranks_; }

  // All ranks run a body together, one at a time. An exception from it ends the ranks, which would be out of
  // step. Only an Error from loading does not: that body must throw it on all ranks.
  Id load(const std::filesystem::path& folder, const LoadOptions& options, const Body& body);
  Id make_engine(Id model, std::optional<Id> draft_model, const EngineOptions& options, const Body& body);
  void step(Id engine, const Body& body);

  // These never wait for a body.
  void submit(Id engine, const Request& request);
  void cancel(Id engine, RequestId request);
  void drop(Id model_or_engine) noexcept;

 private:
  [[nodiscard]] bool leads() const {
    return ranks_.rank() == 0 && ranks_.size() > 1 && ranks_.membership().is_led;
  }
  void post(std::vector<std::uint8_t> call);
  void flush();
  void together(std::vector<std::uint8_t> call, const Body& body);

  Ranks ranks_;
  std::atomic<Id> next_id_ = 0;
  std::recursive_mutex turn_;
  bool in_body_ = false;
  std::mutex outbox_mutex_;
  std::vector<std::vector<std::uint8_t>> outbox_;
};

// What the other ranks do, until the ranks end. Throws if this one fails.
void follow(const std::shared_ptr<Lockstep>& lockstep);

}  // namespace samebits
