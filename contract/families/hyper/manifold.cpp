// ManifoldMix. The bounds are those of docs/orders/manifold.md.
#include "reference/manifold.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "families/families.hpp"
#include "ops/hyper/manifold/op.hpp"
#include "reference/deltanet.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Values = std::vector<double>;

constexpr std::int64_t kStreams = kHyperStreams;
constexpr float kEpsilon = 1e-3F;  // Large enough to be missed.
constexpr int kRounds = 20;

class ManifoldReference {
 public:
  explicit ManifoldReference(const Views& v)
      : v_(v),
        width_(v["out"].shape[1]),
        streams_{"streams", values_of(v["streams"]), Values(v["streams"].elements())},
        gates_{"gates", values_of(v["gates"]), Values(v["gates"].elements())} {}

  std::vector<Expectation> expectations() {
    for (std::int64_t row = 0; row < v_["out"].shape[0]; ++row) {
      if (v_.find("y")) join(row);
      read(row);
    }
    return {streams_, gates_, out_};
  }

 private:
  void join(std::int64_t row) {
    const Values old = values_of(v_["streams"].slice(0, row, 1));
    const Values y = values_of(v_["y"].slice(0, row, 1));
    const double* gates = &gates_.exact[row * ManifoldMix::kGates];
    for (std::int64_t i = 0; i < kStreams * width_; ++i) {
      double sum = gates[i / width_] * y[i % width_];
      double magnitude = std::abs(sum);
      for (std::int64_t from = 0; from < kStreams; ++from) {
        const double term = gates[kStreams + from * kStreams + i / width_] * old[from * width_ + i % width_];
        sum += term;
        magnitude += std::abs(term);
      }
      streams_.exact[row * kStreams * width_ + i] = sum;
      streams_.bound[row * kStreams * width_ + i] = 6 * kF32Roundoff * magnitude;
    }
  }

  // With the largest error of any.
  [[nodiscard]] std::pair<Values, double> logits_of(std::span<const double> x) const {
    if (!v_.find("projection")) return {};
    const double rms = std::sqrt(
        std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()) + kEpsilon);
    Values logits = values_of(v_["base"]);
    double error = 0;
    for (std::int64_t index = 0; index < std::ssize(logits); ++index) {
      const double scale = v_["scale"].as<float>()[std::min<std::int64_t>(index / kStreams, 2)] / rms;
      double magnitude = std::abs(logits[index]);
      for (std::int64_t i = 0; i < std::ssize(x); ++i) {
        const double term = scale * x[i] * v_["projection"].as<float>()[index * std::ssize(x) + i];
        logits[index] += term;
        magnitude += std::abs(term);
      }
      error = std::max(error, 128 * kF32Roundoff * magnitude);
    }
    return {logits, error};
  }

  void read(std::int64_t row) {
    const std::span x = std::span(streams_.exact).subspan(row * kStreams * width_, kStreams * width_);
    const auto [logits, error] = logits_of(x);
    if (std::ssize(logits) > kStreams) {
      double* gates = &gates_.exact[row * ManifoldMix::kGates];
      for (std::int64_t i = 0; i < kStreams; ++i) gates[i] = 2 * reference::logistic(logits[kStreams + i]);
      std::ranges::copy(reference::sinkhorn(std::span(logits).last(kStreams * kStreams), kRounds, kEpsilon),
                        gates + kStreams);
      std::fill_n(&gates_.bound[row * ManifoldMix::kGates], ManifoldMix::kGates, error);
    }
    for (std::int64_t i = 0; i < width_; ++i) {
      out_.exact.push_back(0);
      out_.bound.push_back(0);
      for (std::int64_t stream = 0; stream < kStreams; ++stream) {
        const double value = x[stream * width_ + i];
        out_.exact.back() += (logits.empty() ? 0.25 : reference::logistic(logits[stream]) + kEpsilon) * value;
        out_.bound.back() += (error / 4 + 10 * kF32Roundoff) * std::abs(value) +
                             2 * streams_.bound[(row * kStreams + stream) * width_ + i];
      }
    }
  }

  const Views& v_;
  std::int64_t width_;
  Expectation streams_;
  Expectation gates_;
  Expectation out_{"out"};
};

ManifoldMix bind(const Views& v) {
  ManifoldMix op{v["streams"], v["gates"], v["out"], v.find("y"), std::nullopt, kEpsilon, kEpsilon, kRounds};
  if (v.find("projection")) op.weights = {v["projection"], v["base"], v["scale"]};
  return op;
}

Case case_of(std::int64_t rows, std::int64_t width, std::int64_t logits, std::optional<DType> y) {
  Case result{
      .name = fmt::format("m{}_d{}_n{}", rows, width, logits),
      .operands = {state("streams", f32, {rows, kStreams, width})
                       .with({{kStreams * width + 3, kNan}})
                       .by_row()
                       .spaced(4),
                   state("gates", f32, {rows, ManifoldMix::kGates}, bell(0.2F, 0.3F)).by_row().spaced(1),
                   output("out", f32, {rows, width}).by_row().spaced(4)},
      .bind = bind,
      .reference = [](const Views& v) { return ManifoldReference(v).expectations(); },
      .small = width < 1024};
  if (y) result.operands.push_back(input("y", *y, {rows, width}).by_row().spaced(8));
  if (logits == 0) return result;
  result.operands.insert(
      result.operands.end(),
      {input("projection", f32, {logits, kStreams * width}, bell(0.5F / std::sqrt(static_cast<float>(width))))
           .spaced(4),
       input("base", f32, {logits}), input("scale", f32, {logits == kStreams ? 1 : 3}, bell(0.3F, 1))});
  return result;
}

void stop_after_two_rounds(ManifoldMix op, Session& session) {
  op.rounds = 2;
  session.run(op);
}

void drop_epsilon(ManifoldMix op, Session& session) {
  op.epsilon = 0;
  session.run(op);
}

void join_under_the_new_gates(ManifoldMix op, Session& session) {
  ManifoldMix first = op;
  first.y.reset();
  session.run(first);
  session.run(op);
}

}  // namespace

Spec manifold_mix_spec() {
  const char* plain = "m7_d72_n24";
  return {
      .op = ManifoldMix::kName,
      .cases = {case_of(7, 72, 24, f32), case_of(5, 520, 24, std::nullopt), case_of(5, 264, 4, bf16),
                case_of(5, 64, 0, f16), case_of(3, 4096, 24, f32)},
      .faults = {{"two rounds of Sinkhorn", Gate::accuracy, plain, stop_after_two_rounds},
                 {"no epsilon", Gate::accuracy, plain, drop_epsilon},
                 {"the output joined under the next gates", Gate::accuracy, plain, join_under_the_new_gates}},
      .since = 2};
}

}  // namespace samebits::contract
