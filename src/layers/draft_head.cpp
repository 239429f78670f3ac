#include "layers/draft_head.hpp"

#include "core/portable.hpp"
#include "samebits/fp8.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits {
namespace {

TensorView norm_weight(const Scope& head, std::string_view module, std::int64_t size,
                       const NormConfig& norm) {
  return head.weights.vector((head / module).name("weight"), {size}, norm.adds_one);
}

Linear projection(const Scope& head, std::string_view module, std::int64_t inputs) {
  return head.weights.linear({{.name = head.name(module), .outputs = head.sizes.hidden, .as_stored = true}},
                             inputs);
}

class SideBySide final : public Step {
 public:
  SideBySide(const Scope& head, const JoinNames& names, const NormConfig& norm)
      : epsilon_(norm.epsilon),
        embedding_norm_(norm_weight(head, names.embedding_norm, head.sizes.hidden, norm)),
        state_norm_(norm_weight(head, names.state_norm, head.sizes.hidden, norm)),
        projection_(projection(head, names.projection, 2 * head.sizes.hidden)),
        state_(head.layout().columns(kHeadState, "", head.weights.dtype(), head.sizes.hidden)),
        both_(Layout::Scratch(head.layout()).take(head.weights.dtype(), 2 * head.sizes.hidden)) {}

  void run(Forward& pass) const override {
    const TensorView both = pass[both_];
    const std::int64_t hidden = pass.normed.shape[1];
    pass.execute(RmsNorm{
        .x = pass.normed, .weight = embedding_norm_, .out = both.slice(1, 0, hidden), .epsilon = epsilon_});
    pass.execute(RmsNorm{
        .x = pass[state_], .weight = state_norm_, .out = both.slice(1, hidden, hidden), .epsilon = epsilon_});
    projection_.apply(pass, both, pass.residual);
  }

 private:
  float epsilon_;
  TensorView embedding_norm_;
  TensorView state_norm_;
  Linear projection_;
  ColumnsHandle state_;
  ScratchHandle both_;
};

class IntoStreams final : public Step {
 public:
  IntoStreams(const Scope& head, const JoinNames& names, const NormConfig& norm) : epsilon_(norm.epsilon) {
    const std::int64_t hidden = head.sizes.hidden;
    const std::int64_t width = kHyperStreams * hidden;
    embedding_norm_ = norm_weight(head, names.embedding_norm, hidden, norm);
    state_norm_ = names.shares_state_norm
                      ? norm_weight(head, names.state_norm, hidden, norm)
                      : norm_weight(head, names.state_norm, width, norm).reshape({kHyperStreams, hidden});
    of_embedding_ = projection(head, names.projection, hidden);
    of_state_ = projection(head, names.state_projection, hidden);
    if (of_state_.reads().quantized)
      head.layout().reserve_quantized(kHyperStreams * round_up(hidden, kFp8Block));
    state_ = head.layout().columns(kHeadState, "", DType::f32, width);
    Layout::Scratch scratch(head.layout());
    normed_ = scratch.take(head.weights.dtype(), width);
    projected_ = scratch.take(DType::f32, width);
  }

  void run(Forward& pass) const override {
    const std::int64_t hidden = pass.normed.shape[1];
    const auto streams_of = [&](const TensorView& rows) { return heads_of(rows, 0, kHyperStreams, hidden); };
    const auto stacked = [&](const TensorView& rows) {
      return rows.reshape({rows.shape[0] * kHyperStreams, hidden});
    };
    const TensorView normed = pass[normed_];

    of_embedding_.apply_after(pass, RmsNorm{.x = pass.normed, .weight = embedding_norm_, .epsilon = epsilon_},
                              normed.slice(1, 0, hidden), pass.delta);
    pass.execute(HyperInject{.streams = pass.streams(), .y = pass.delta});
    RmsNorm norm{
        .x = streams_of(pass[state_]), .weight = state_norm_, .out = streams_of(normed), .epsilon = epsilon_};
    pass.execute(norm);
    of_state_.apply(pass, stacked(normed), stacked(pass[projected_]));
    // Only its addition is wanted.
    norm.x = pass.streams();
    norm.delta = streams_of(pass[projected_]);
    pass.execute(norm);
  }

 private:
  float epsilon_;
  TensorView embedding_norm_;
  TensorView state_norm_;
  Linear of_embedding_;
  Linear of_state_;
  ColumnsHandle state_;
  ScratchHandle normed_;
  ScratchHandle projected_;
};

}  // namespace

std::unique_ptr<Step> join_side_by_side(const Scope& head, const JoinNames& names, const NormConfig& norm) {
  return std::make_unique<SideBySide>(head, names, norm);
}

std::unique_ptr<Step> join_into_streams(const Scope& head, const JoinNames& names, const NormConfig& norm) {
  return std::make_unique<IntoStreams>(head, names, norm);
}

}  // namespace samebits
