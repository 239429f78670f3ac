#include "families/hyper/hyper_bound.hpp"

#include <algorithm>
#include <cmath>

#include "families/gemm/gemm_cases.hpp"
#include "harness/accuracy.hpp"
#include "numerics/formats.hpp"
#include "reference/dense.hpp"
#include "reference/hyper_connections.hpp"
#include "reference/norm.hpp"
#include "samebits/hyper_connections.hpp"

namespace samebits::contract {
namespace {

// Each step below takes values with their bounds, and returns its own.
using Values = Expectation;

Values exactly(const TensorView& view) { return {"", values_of(view), std::vector<double>(view.elements())}; }

std::vector<double> magnitudes(std::vector<double> values) { return relative_bound(std::move(values), 1); }

// Rounding is monotonic, so most values narrow to one number wherever in their bounds they lie.
Values narrowed(Values values, DType dtype) {
  const auto round = [dtype](double value) -> double {
    const auto single = static_cast<float>(value);
    return dtype == DType::bf16 ? widen(narrow<Bf16>(single)) : widen(narrow<F16>(single));
  };
  for (std::size_t i = 0; i < values.exact.size(); ++i) {
    const double exact = values.exact[i];
    const double center = round(exact);
    values.bound[i] =
        std::max(round(exact + values.bound[i]) - center, center - round(exact - values.bound[i]));
    values.exact[i] = center;
  }
  return values;
}

// a b^T, as the sum of `chains` equal chains. `a` is narrowed already.
Values product(const Values& a, const TensorView& b, std::int64_t chains) {
  const std::int64_t depth = b.shape[1];
  const Tensor left =
      from_values(b.dtype, {std::ssize(a.exact) / depth, depth}, {a.exact.begin(), a.exact.end()});
  Values sum{"", {}, reference::dense_gemm(a.bound, magnitudes(values_of(b)), depth)};
  sum.exact.resize(sum.bound.size());
  for (std::int64_t first = 0; first < depth; first += depth / chains) {
    const auto part = [&](const TensorView& view) {
      return Tensor::copy_of(view.slice(1, first, depth / chains), Device::cpu());
    };
    const Tensor part_of_a = part(left);
    const Tensor part_of_b = part(b);
    const Expectation chain = gemm_expectation({{{"a", part_of_a}, {"b", part_of_b}}}, false);
    for (std::size_t i = 0; i < sum.exact.size(); ++i) {
      sum.exact[i] += chain.exact[i];
      sum.bound[i] += chain.bound[i] + kF32Roundoff * std::abs(sum.exact[i]);
    }
  }
  return sum;
}

// Values of a function whose slope is at most `slope`, and which is computed within 5u.
Values through(const char* name, std::vector<double> exact, const Values& input, double slope) {
  Values out{name, std::move(exact), input.bound};
  for (std::size_t i = 0; i < out.exact.size(); ++i) {
    out.bound[i] = slope * out.bound[i] + 5 * kF32Roundoff * std::abs(out.exact[i]);
  }
  return out;
}

Values low_of(const Values& sums) { return through("low", reference::hyper_low(sums.exact), sums, 1.1 / 4); }

Values injection_of(const char* name, const Values& sums) {
  return through(name, reference::hyper_injection(sums.exact), sums, 1.0 / 8);
}

// A sigmoid costs 4u, and the chain of four terms 4u. The limit on logits moves a gate by less than 2^-115.
Values mean_of(const Values& logits, const Values& normed, std::int64_t width) {
  Values out{
      "out", reference::hyper_mean(logits.exact, normed.exact, width),
      relative_bound(reference::hyper_mean(logits.exact, magnitudes(normed.exact), width), 8 * kF32Roundoff)};
  for (std::int64_t i = 0; i < std::ssize(normed.exact); ++i) {
    const double gate_error = logits.bound[i] / 4 + 0x1p-115;
    out.bound[i / (kHyperStreams * width) * width + i % width] +=
        (gate_error * std::abs(normed.exact[i]) + normed.bound[i]) / kHyperStreams;
  }
  return out;
}

}  // namespace

std::vector<Expectation> hyper_inject_expectations(const Views& views) {
  const TensorView streams = views["streams"];
  const std::optional<TensorView> injection = views.find("injection");
  Values out{"streams", reference::hyper_inject(
                            injection ? values_of(streams) : std::vector<double>(streams.elements()),
                            values_of(views["y"]), injection ? values_of(*injection) : std::vector<double>{},
                            streams.shape[2])};
  out.bound = relative_bound(out.exact, 0x1p-52);  // The reference's own rounding.
  return {out};
}

std::vector<Expectation> hyper_gates_expectations(const Views& views) {
  std::vector<Expectation> all{low_of(exactly(views["down_sums"]))};
  if (views.find("inject_sums")) all.push_back(injection_of("injection", exactly(views["inject_sums"])));
  return all;
}

std::vector<Expectation> hyper_mean_expectations(const Views& views) {
  return {mean_of(exactly(views["logits"]), exactly(views["normed"]), views["logits"].shape[2])};
}

std::vector<Expectation> hyper_mix_expectations(const Views& views, double epsilon) {
  const std::int64_t width = views["streams"].shape[2];
  const DType dtype = views["down"].dtype;
  std::vector<Expectation> all;
  if (views.find("y")) all = hyper_inject_expectations(views);
  Values normed{"", reference::rms_norm(all.empty() ? values_of(views["streams"]) : all[0].exact,
                                        values_of(views["norm_weight"]), width, epsilon)};
  normed.bound = relative_bound(normed.exact, 16 * kF32Roundoff);
  normed = narrowed(normed, dtype);
  const Values low = narrowed(low_of(product(normed, views["down"], kHyperStreams)), dtype);
  all.push_back(mean_of(product(low, views["up"], 1), normed, width));
  if (views.find("inject")) {
    all.push_back(injection_of("next_injection", product(normed, views["inject"], kHyperStreams)));
  }
  return all;
}

}  // namespace samebits::contract
