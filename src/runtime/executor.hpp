#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/collectives.hpp"
#include "runtime/ranks.hpp"
#include "samebits/moe.hpp"
#include "samebits/router.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

class Executor;

// Watches a pass, or meddles with it. What it hands to the executor is captured in graphs with the rest.
class Hook {
 public:
  virtual ~Hook() = default;

  // It may throw, to abandon the work.
  virtual void before_op() {}
  // These two may point the views elsewhere. The route has not yet run.
  virtual void before_experts(Executor& /*execute*/, const Route& /*route*/, MoeTokens& /*tokens*/) {}
  virtual void on_layer_output(Executor& /*execute*/, std::int64_t /*layer*/, TensorView& /*output*/) {}
  // Whether it needs that call.
  [[nodiscard]] virtual bool meddles_with_outputs() const { return false; }
  // Once that output has joined the residual.
  virtual void after_layer(Executor& /*execute*/, std::int64_t /*layer*/, const TensorView& /*residual*/) {}
};

// Runs a model's ops in order on one stream, in one numerics version. It lends them a workspace, and notes
// the variants that ran.
class Executor final : public Collectives {
 public:
  using Variants = std::set<std::pair<std::string_view, std::string_view>>;  // Op and variant.

  Executor(Device device, Stream stream, int numerics, const Ranks& ranks = Ranks::alone())
      : Collectives(ranks.rank(), ranks.size()),
        device_(device),
        stream_(stream),
        numerics_(numerics),
        ranks_(ranks) {}

  void add(std::unique_ptr<Hook> hook) { hooks_.push_back(std::move(hook)); }
  // Calls one of Hook's members on each, such as &Hook::after_layer.
  template <class Event, class... Arguments>
  void notify(Event event, Arguments&... arguments) {
    for (const auto& hook : hooks_) ((*hook).*event)(*this, arguments...);
  }

  [[nodiscard]] bool meddles_with_outputs() const;

  // Within the device.
  void copy(const TensorView& source, const TensorView& target) const {
    samebits::copy(source, target, stream_);
  }

  void fill(const TensorView& target, std::uint8_t byte) const { fill_bytes(target, byte, stream_); }

  // As join(), unless every rank has computed all columns.
  void gather(const Shares& columns, const TensorView& matrix) {
    if (columns.is_divided()) join(columns, matrix);
  }
  void overlay(const TensorView& packed) const { ranks_.overlay(packed, stream_); }
  // Room for what is to go to other ranks. It lasts until the next is taken.
  TensorView stage(DType dtype, const Dims& shape) { return view_in(staging_, dtype, shape); }

  [[nodiscard]] const Variants& variants() const { return variants_; }
  // The workspace moves whenever this changes.
  [[nodiscard]] std::size_t workspace_bytes() const {
    return workspace_.bytes + staging_.bytes + transit_.bytes;
  }

 private:
  struct Room {
    Tensor memory;
    std::size_t bytes = 0;
  };

  void execute(const AnyOp& any) override;
  TensorView in_transit(DType dtype, const Dims& shape) override { return view_in(transit_, dtype, shape); }
  void all_gather(const TensorView& all) override { ranks_.all_gather(all, stream_); }
  void all_to_all(const TensorView& sent, const TensorView& received) override {
    ranks_.all_to_all(sent, received, stream_);
  }

  void reserve(Room& room, std::size_t bytes) const;
  TensorView view_in(Room& room, DType dtype, const Dims& shape) const;

  Device device_;
  Stream stream_;
  int numerics_;
  const Ranks& ranks_;
  std::vector<std::unique_ptr<Hook>> hooks_;
  Room workspace_;
  Room staging_;
  Room transit_;
  Variants variants_;
};

}  // namespace samebits
