// Manifold-constrained hyper-connections (mHC), and the arithmetic that their twin and kernels share. See
// docs/orders/manifold.md.
#pragma once

#include <cmath>
#include <optional>
#include <span>
#include <string_view>

#include "core/matrix.hpp"
#include "core/variant.hpp"
#include "numerics/elementary.hpp"
#include "ops/rowwise/norm/order.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits {

// What makes a connection's gates from the normed streams. N is 24, or 4 for one that only reads them.
struct ManifoldWeights {
  TensorView projection;  // [N, 4 H] f32. It is read while the kernel before still runs.
  TensorView base;        // [N] f32
  TensorView scale;       // [3] f32, or [1] where N is 4
};

// Adds the last sublayer's output to the streams as they are mixed, and then reads the next one's input from
// them. H is a multiple of 8, and rows start on 16-byte boundaries. On a GPU it needs a workspace.
struct ManifoldMix {
  static constexpr std::string_view kName = "manifold_mix";
  static constexpr int kGates = kHyperStreams * (1 + kHyperStreams);
  static constexpr int kMaxRounds = 100;

  TensorView streams;  // [rows, 4, H] f32, updated if there is a y
  // [rows, 20] f32: each stream's share of an output, and then the mixing matrix. They are read for y, and
  // where N is 24 they are then written anew.
  TensorView gates;
  TensorView out;                          // [rows, H] f32, written
  std::optional<TensorView> y;             // [rows, H] f32, bf16 or f16
  std::optional<ManifoldWeights> weights;  // Without them, `out` is the streams' mean.
  float norm_epsilon = 1e-6F;
  float epsilon = 1e-6F;
  int rounds = 20;  // Of Sinkhorn's normalisation.
};

namespace manifold {

inline constexpr int kStreams = kHyperStreams;
inline constexpr int kLogits = kStreams + ManifoldMix::kGates;
// A sum over a row is made of runs of this many columns of all four streams.
inline constexpr int kRun = 32 * kNormChain;

struct Call {
  explicit Call(const ManifoldMix& op)
      : streams(as_head_rows(op.streams)),
        gates(as_matrix(op.gates)),
        out(as_matrix(op.out)),
        y(op.y ? as_matrix(*op.y) : Matrix{}),
        projection(op.weights ? as_matrix(op.weights->projection) : Matrix{}),
        base(op.weights ? op.weights->base.as<float>() : nullptr),
        scale(op.weights ? op.weights->scale.as<float>() : nullptr),
        width(static_cast<int>(op.out.shape[1])),
        norm_epsilon(op.norm_epsilon),
        epsilon(op.epsilon),
        rounds(op.rounds) {}

  [[nodiscard]] SAMEBITS_HD int runs() const { return ceil_div(width, kRun); }
  [[nodiscard]] SAMEBITS_HD int logits() const { return static_cast<int>(projection.rows); }
  [[nodiscard]] SAMEBITS_HD float* stream(std::int64_t row, int index) const {
    return reinterpret_cast<float*>(streams.row(row, index));
  }

  // From the row's sums with row `index` of the projection, and with itself.
  [[nodiscard]] SAMEBITS_HD float logit(int index, float sum, float squares) const {
    const int kind = index < 2 * kStreams ? index / kStreams : 2;
    return fmaf(scale[kind], sum * inverse_rms(squares, kStreams * width, norm_epsilon), base[index]);
  }
  [[nodiscard]] SAMEBITS_HD float read_gate(float logit) const {
    return elementary::sigmoid(logit) + epsilon;
  }

  HeadRows streams;
  Matrix gates;
  Matrix out;
  Matrix y;
  Matrix projection;
  const float* base;
  const float* scale;
  int width;
  float norm_epsilon;
  float epsilon;
  int rounds;
};

SAMEBITS_HD float write_gate(float logit) { return narrow<float>(2.0F * elementary::sigmoid(logit)); }

// One column of stream `to` after a sublayer. old(c) is stream c before it.
template <class Old>
SAMEBITS_HD float joined(const float* gates, int to, float y, const Old& old) {
  float sum = gates[to] * y;
  for (int from = 0; from < kStreams; ++from) sum = fmaf(gates[kStreams * (1 + from) + to], old(from), sum);
  return sum;
}

void twin(const ManifoldMix& op);
std::span<const Variant<ManifoldMix>> kernels();

}  // namespace manifold
}  // namespace samebits
