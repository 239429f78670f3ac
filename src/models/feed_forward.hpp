// The second half of a decoder layer: an MLP, or a mixture of experts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "models/activations.hpp"
#include "models/decoder_config.hpp"
#include "models/experts.hpp"
#include "models/linear.hpp"

namespace samebits {

class WeightLoader;

class FeedForward {
 public:
  FeedForward(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
              std::int64_t layer);

  [[nodiscard]] bool has_fp8_experts() const { return mixture_ && mixture_->experts.has_fp8(); }
  [[nodiscard]] Needs needs(Scratch scratch, DType dtype) const;
  [[nodiscard]] InputForms reads() const;
  // From x.normed, in those forms, to x.delta.
  void apply(Executor& execute, const Activations& x) const;

 private:
  struct Mlp {
    Linear gate_up;
    Linear down;
    std::int64_t intermediate;

    static Mlp load(WeightLoader& loader, const std::string& module, const DecoderConfig& config,
                    std::int64_t intermediate);
    void apply(Executor& execute, const Activations& x, const TensorView& projected,
               const TensorView& out) const;
  };

  struct Mixture {
    Linear router;  // With a shared expert, its gate is one more output.
    Experts experts;
    std::int64_t count;
    bool renormalize;
  };

  struct Buffers {
    TensorView gate_up;
    TensorView shared;  // f32: the shared expert's output.
  };

  Buffers take_buffers(Scratch& scratch, DType dtype) const;

  std::int64_t hidden_;
  std::optional<Mlp> mlp_;  // Beside a mixture, it is the shared expert.
  std::optional<Mixture> mixture_;
};

}  // namespace samebits
