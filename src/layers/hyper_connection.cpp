#include "layers/hyper_connection.hpp"

#include <fmt/core.h>

#include <optional>

#include "samebits/embedding.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits {
namespace {

class HyperConnection final : public Connection {
 public:
  HyperConnection(const Scope& module, const HyperConnectionConfig& config, bool injects)
      : config_(config), hidden_(module.sizes.hidden), injection_(declare_injection(module.layout())) {
    const WeightLoader& weights = module.weights;
    const std::int64_t width = kHyperStreams * hidden_;
    const auto linear = [&](const char* name, std::int64_t outputs, std::int64_t inputs) {
      return weights.local({{.name = module.name(name), .outputs = outputs, .as_stored = true}}, inputs);
    };
    norm_ = weights.vector(module.name("hc_norm.weight"), {width}, true).reshape({kHyperStreams, hidden_});
    down_ = linear("input_mix_weight_down", config.rank, width);
    up_ = linear("input_mix_weight_up", width, config.rank);
    if (injects) inject_ = linear("block_inject_weight", kHyperStreams, width);
    if (is_one_op()) return;
    Layout::Scratch scratch(module.layout());
    normed_ = scratch.take(weights.dtype(), width);
    down_sums_ = scratch.take(DType::f32, config.rank);
    inject_sums_ = scratch.take(DType::f32, kHyperStreams);
    low_ = scratch.take(weights.dtype(), config.rank);
    logits_ = scratch.take(DType::f32, width);
  }

  void run(const Forward& pass, const Input& next) const override {
    is_one_op() ? mix(pass, next.plain) : mix_in_steps(pass, next.plain);
    complete(pass.execute, next);
  }

 private:
  [[nodiscard]] bool is_one_op() const {
    return hidden_ <= HyperMix::kMaxWidth && hidden_ % 64 == 0 && config_.rank <= HyperMix::kMaxRank &&
           config_.rank % 16 == 0 && down_.plain_matrix() != nullptr && up_.plain_matrix() != nullptr &&
           (!inject_ || inject_->plain_matrix() != nullptr);
  }

  void mix(const Forward& pass, const TensorView& out) const {
    HyperMix op{.streams = pass.streams(),
                .norm_weight = norm_,
                .down = *down_.plain_matrix(),
                .up = *up_.plain_matrix(),
                .out = out,
                .y = pass.pending,
                .epsilon = config_.epsilon,
                .constant_weights = true};
    if (pass.pending) op.injection = pass[injection_];
    if (inject_) {
      op.inject = *inject_->plain_matrix();
      op.next_injection = pass[injection_];
    }
    pass.execute(op);
  }

  void mix_in_steps(const Forward& pass, const TensorView& out) const {
    const TensorView normed = pass[normed_];
    const TensorView normed_streams = heads_of(normed, 0, kHyperStreams, hidden_);
    if (pass.pending)
      pass.execute(HyperInject{.streams = pass.streams(), .y = *pass.pending, .injection = pass[injection_]});
    pass.execute(
        RmsNorm{.x = pass.streams(), .weight = norm_, .out = normed_streams, .epsilon = config_.epsilon});
    down_.apply(pass, normed, pass[down_sums_]);
    HyperGates gates{.down_sums = pass[down_sums_], .low = pass[low_]};
    if (inject_) {
      inject_->apply(pass, normed, pass[inject_sums_]);
      gates.inject_sums = pass[inject_sums_];
      gates.injection = pass[injection_];
    }
    pass.execute(gates);
    up_.apply(pass, pass[low_], pass[logits_]);
    pass.execute(HyperMean{
        .logits = heads_of(pass[logits_], 0, kHyperStreams, hidden_), .normed = normed_streams, .out = out});
  }

  HyperConnectionConfig config_;
  std::int64_t hidden_;
  ColumnsHandle injection_;
  TensorView norm_;
  Linear down_;
  Linear up_;
  std::optional<Linear> inject_;
  // Only for mix_in_steps().
  ScratchHandle normed_;
  ScratchHandle down_sums_;
  ScratchHandle inject_sums_;
  ScratchHandle low_;
  ScratchHandle logits_;
};

}  // namespace

HyperConnectionConfig HyperConnectionConfig::take(Config& config, ModelSizes& sizes, float epsilon) {
  config.allow_only("hc_count", kHyperStreams);
  if (sizes.hidden % 8 != 0)
    config.refuse_option("hidden_size", fmt::format("must be a multiple of 8, not {}", sizes.hidden));
  sizes.streams = kHyperStreams;
  return {config.size("hc_lowrank", 320), epsilon};
}

void embed_into_streams(const Forward& pass, const TensorView& table) {
  pass.execute(Embedding{.ids = pass.batch.ids, .table = table, .out = pass.normed});
  pass.execute(HyperInject{.streams = pass.streams(), .y = pass.normed});
}

std::unique_ptr<Connection> hyper_connection(const Scope& module, const HyperConnectionConfig& config) {
  return std::make_unique<HyperConnection>(module, config, true);
}

std::unique_ptr<Connection> last_hyper_connection(const Scope& module, const HyperConnectionConfig& config) {
  return std::make_unique<HyperConnection>(module, config, false);
}

ColumnsHandle declare_injection(Layout& layout) {
  return layout.columns("injection", "", DType::f32, kHyperStreams);
}

}  // namespace samebits
