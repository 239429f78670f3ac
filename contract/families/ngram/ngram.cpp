#include "reference/ngram.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "families/families.hpp"
#include "families/narrowing.hpp"
#include "families/on_host.hpp"
#include "reference/norm.hpp"
#include "samebits/ngram.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr std::int32_t kEos = 7;
constexpr float kEpsilon = 1e-6F;

// Multipliers of 45 bits keep products within 63, as a checkpoint's do. Those of 64 wrap.
NgramScheme scheme_of(std::int64_t tokens, std::int64_t heads, int multiplier_bits) {
  NgramScheme scheme{.eos_token = kEos};
  for (std::int64_t i = 0; i < tokens; ++i) {
    scheme.multipliers.push_back(static_cast<std::int64_t>(random_bits(1, i) >> (64 - multiplier_bits) | 1));
  }
  for (std::int64_t head = 0; head < heads; ++head) {
    scheme.offsets.push_back(head * (INT32_MAX / heads));
    scheme.sizes.push_back(INT32_MAX / heads - 2 * head);
  }
  return scheme;
}

std::int32_t token_of(std::int64_t index, const Draw& draw) {
  const std::uint64_t bits = random_bits(draw.seed, index);
  return bits % 8 == 0 ? kEos : bits % 8 == 1 ? -1 : static_cast<std::int32_t>(bits >> 46);
}

Case hash_case(std::int64_t rows, std::int64_t tokens, std::int64_t heads, int multiplier_bits) {
  const NgramScheme scheme = scheme_of(tokens, heads, multiplier_bits);
  const auto expectations = [=](const Views& v) {
    const std::vector<double> contexts = values_of(v["contexts"]);
    Expectation out{"out"};
    for (auto first = contexts.begin(); first != contexts.end(); first += tokens) {
      const std::vector<std::int64_t> found = reference::ngram_rows(scheme, {first, first + tokens});
      out.exact.insert(out.exact.end(), found.begin(), found.end());
    }
    return std::vector{out};
  };
  return {.name = fmt::format("m{}_n{}_h{}", rows, tokens, heads),
          .operands = {input("contexts", i32, {rows, tokens}, integers(token_of)).by_row().spaced(1),
                       output("out", i32, {rows, heads}).by_row().spaced(3)},
          .bind =
              [=](const Views& v) {
                return NgramHash{v["contexts"], v["out"], scheme};
              },
          .reference = expectations,
          .small = true};
}

void reverse_the_multipliers(NgramHash op, Session& session) {
  std::ranges::reverse(op.scheme.multipliers);
  session.run(op);
}

void read_absent_tokens_as_zero(NgramHash op, Session& session) {
  op.contexts = changed_on_host(op.contexts, session, [](std::span<std::int32_t> context) {
    std::ranges::replace(context.subspan(1), -1, 0);
  });
  session.run(op);
}

std::vector<double> magnitudes(std::vector<double> values) {
  for (double& value : values) value = std::abs(value);
  return values;
}

// Both results grow with the agreement, so its extremes bound them, though the gate jumps at zero.
std::vector<Expectation> gate_expectations(const Views& v) {
  constexpr double kAgreementRoundings = 48;
  constexpr double kGateRoundings = 12;
  const std::size_t width = v["key"].shape[2];
  const auto norm = [&](const std::vector<double>& x, std::string_view weight) {
    return reference::rms_norm(x, values_of(v[weight]), width, kEpsilon);
  };
  Expectation streams{"streams", values_of(v["streams"])};
  const std::vector<double> key = norm(values_of(v["key"]), "key_norm");
  const std::vector<double> query = norm(streams.exact, "query_norm");
  const std::vector<double> terms = reference::ngram_agreement(magnitudes(key), magnitudes(query), width);
  const auto gated_at = [&](double side) {
    std::vector<double> agreement = reference::ngram_agreement(key, query, width);
    for (std::size_t i = 0; i < terms.size(); ++i)
      agreement[i] += side * kAgreementRoundings * kF32Roundoff * terms[i];
    return reference::ngram_gated(agreement, values_of(v["value"]), width);
  };
  const std::vector<double> gated = gated_at(0);
  const std::vector<double> low = gated_at(-1);
  const std::vector<double> high = gated_at(1);
  const std::vector<double> normed_low = norm(low, "conv_norm");
  const std::vector<double> normed_high = norm(high, "conv_norm");
  Expectation out{"out", norm(gated, "conv_norm")};
  for (std::size_t i = 0; i < gated.size(); ++i) {
    streams.exact[i] += gated[i];
    streams.bound.push_back(std::abs(high[i] - low[i]) + kGateRoundings * kF32Roundoff * std::abs(gated[i]));
    out.bound.push_back(std::abs(normed_high[i] - normed_low[i]) +
                        (kGateRoundings + kNormRoundings) * kF32Roundoff * std::abs(out.exact[i]));
  }
  return {streams, out};
}

Case gate_case(const Dims& shape, DType dtype, DType weight, DType out) {
  const std::int64_t width = shape[2];
  const std::int64_t row = shape[1] * width;
  // Row 0 has a key of zeros, which gives the gate exactly 1/2.
  std::vector<std::pair<std::int64_t, float>> edges{{row, -kNan}, {3 * row - 1, kInfinity}};
  for (std::int64_t i = 0; i < width; ++i) edges.emplace_back(i, 0.0F);
  const auto norm_weight = [&](const char* name) {
    return input(name, weight, {shape[1], width}, bell(0.2F, 1));
  };
  return {.name = fmt::format("m{}_c{}_d{}", shape[0], shape[1], width),
          .operands = {input("key", dtype, shape).with(edges).by_row().spaced(8),
                       input("value", dtype, {shape[0], width}).by_row().spaced(16),
                       state("streams", f32, shape).by_row().spaced(8), norm_weight("key_norm"),
                       norm_weight("query_norm"), norm_weight("conv_norm"),
                       output("out", out, shape).by_row().spaced(8)},
          .bind =
              [](const Views& v) {
                return NgramGate{v["key"],        v["value"],     v["streams"], v["key_norm"],
                                 v["query_norm"], v["conv_norm"], v["out"],     kEpsilon};
              },
          .reference = gate_expectations,
          .small = width < 1024};
}

void keep_the_streams(NgramGate op, Session& session) {
  const Dims& shape = op.key.shape;
  const TensorView other = session.scratch(f32, {shape[0], shape[1] * shape[2]});
  session.copy(op.streams.reshape(other.shape), other);
  op.streams = other.reshape(shape);
  session.run(op);
}

void use_one_norm_for_key_and_query(NgramGate op, Session& session) {
  op.query_norm = op.key_norm;
  session.run(op);
}

void other_bits_for_one_row(NgramGate op, Session& session) {
  if (op.key.shape[0] == 1) op.epsilon *= 1.5F;
  session.run(op);
}

}  // namespace

Spec ngram_hash_spec() {
  return {NgramHash::kName,
          {hash_case(300, 3, 16, 45), hash_case(67, 2, 1, 64), hash_case(67, 8, 63, 64)},
          {{"the multipliers reversed", Gate::accuracy, "m300_n3_h16", reverse_the_multipliers},
           {"absent tokens read as token 0", Gate::accuracy, "m300_n3_h16", read_absent_tokens_as_zero}}};
}

Spec ngram_gate_spec() {
  return {
      NgramGate::kName,
      {gate_case({33, 1, 8}, f16, f16, f16), gate_case({19, 3, 301}, bf16, bf16, f32),
       gate_case({19, 4, 64}, f32, f32, bf16), gate_case({9, 4, 2560}, bf16, f32, f32),
       gate_case({5, 2, 8192}, f32, bf16, f32)},
      {{"the streams not updated", Gate::accuracy, "m19_c3_d301", keep_the_streams},
       {"the key's norm used for the query", Gate::accuracy, "m19_c3_d301", use_one_norm_for_key_and_query},
       {"other bits for a row alone", Gate::invariance, "m19_c3_d301", other_bits_for_one_row}}};
}

}  // namespace samebits::contract
