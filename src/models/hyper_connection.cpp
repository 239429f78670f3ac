#include "models/connection.hpp"
#include "models/weight_loader.hpp"
#include "samebits/hyper_connections.hpp"
#include "samebits/norm.hpp"

namespace samebits {
namespace {

class HyperConnection final : public Connection {
 public:
  HyperConnection(WeightLoader& loader, const std::string& module, const DecoderConfig& config, bool is_last)
      : hidden_(config.hidden),
        rank_(config.hyper.rank),
        epsilon_(config.norm_epsilon),
        norm_(loader.norm(module + ".hc_norm", width(), true).reshape({kHyperStreams, hidden_})),
        down_(loader.aligned_linear(module + ".input_mix_weight_down", rank_, width())),
        up_(loader.aligned_linear(module + ".input_mix_weight_up", width(), rank_)) {
    if (!is_last) inject_ = loader.aligned_linear(module + ".block_inject_weight", kHyperStreams, width());
  }

  [[nodiscard]] Needs needs(Scratch scratch, DType dtype) const override {
    if (is_one_op()) return {};
    take_buffers(scratch, dtype);
    return Needs::of(scratch, {&down_, &up_}) | (inject_ ? Needs::of(scratch, {&*inject_}) : Needs{});
  }

  void apply(Executor& execute, const Activations& x, const std::optional<TensorView>& delta,
             InputForms forms) const override {
    if (is_one_op()) {
      mix(execute, x, delta);
    } else {
      mix_in_steps(execute, x, delta);
    }
    if (forms.fp8) x.fp8.quantize(execute, x.normed, forms.ue8m0);
  }

 private:
  struct Buffers {
    TensorView normed;
    TensorView down_sums;
    TensorView inject_sums;
    TensorView low;
    TensorView logits;
  };

  [[nodiscard]] std::int64_t width() const { return kHyperStreams * hidden_; }

  [[nodiscard]] bool is_one_op() const {
    return hidden_ <= HyperMix::kMaxWidth && hidden_ % 64 == 0 && rank_ <= HyperMix::kMaxRank &&
           rank_ % 16 == 0 && down_.plain_matrix() != nullptr && up_.plain_matrix() != nullptr &&
           (!inject_ || inject_->plain_matrix() != nullptr);
  }

  Buffers take_buffers(Scratch& scratch, DType dtype) const {
    return {.normed = scratch.take(dtype, width()),
            .down_sums = scratch.take(DType::f32, rank_),
            .inject_sums = scratch.take(DType::f32, kHyperStreams),
            .low = scratch.take(dtype, rank_),
            .logits = scratch.take(DType::f32, width())};
  }

  void mix(Executor& execute, const Activations& x, const std::optional<TensorView>& delta) const {
    HyperMix op{.streams = streams_of(x),
                .norm_weight = norm_,
                .down = *down_.plain_matrix(),
                .up = *up_.plain_matrix(),
                .out = x.normed,
                .y = delta,
                .epsilon = epsilon_,
                .constant_weights = true};
    if (delta) op.injection = x.injection;
    if (inject_) {
      op.inject = *inject_->plain_matrix();
      op.next_injection = x.injection;
    }
    execute(op);
  }

  void mix_in_steps(Executor& execute, const Activations& x, const std::optional<TensorView>& delta) const {
    Scratch scratch = x.scratch();
    const auto [normed, down_sums, inject_sums, low, logits] = take_buffers(scratch, x.normed.dtype);
    const TensorView normed_streams = heads_of(normed, 0, kHyperStreams, hidden_);
    if (delta) execute(HyperInject{.streams = streams_of(x), .y = *delta, .injection = x.injection});
    execute(RmsNorm{.x = streams_of(x), .weight = norm_, .out = normed_streams, .epsilon = epsilon_});
    down_.apply(execute, normed, down_sums, x.fp8);
    HyperGates gates{.down_sums = down_sums, .low = low};
    if (inject_) {
      inject_->apply(execute, normed, inject_sums, x.fp8);
      gates.inject_sums = inject_sums;
      gates.injection = x.injection;
    }
    execute(gates);
    up_.apply(execute, low, logits, x.fp8);
    execute(HyperMean{
        .logits = heads_of(logits, 0, kHyperStreams, hidden_), .normed = normed_streams, .out = x.normed});
  }

  std::int64_t hidden_;
  std::int64_t rank_;
  float epsilon_;
  TensorView norm_;
  Linear down_;
  Linear up_;
  std::optional<Linear> inject_;
};

}  // namespace

std::unique_ptr<Connection> load_hyper_connection(WeightLoader& loader, const std::string& module,
                                                  const DecoderConfig& config, bool is_last) {
  return std::make_unique<HyperConnection>(loader, module, config, is_last);
}

}  // namespace samebits
