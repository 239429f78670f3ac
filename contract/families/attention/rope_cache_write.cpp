#include <fmt/core.h>

#include "families/attention/cache_write.hpp"
#include "families/attention/fp8_cache.hpp"
#include "families/attention/rope.hpp"
#include "families/families.hpp"
#include "families/narrowing.hpp"
#include "harness/accuracy.hpp"
#include "reference/norm.hpp"
#include "samebits/attention.hpp"
#include "samebits/fused.hpp"
#include "samebits/norm.hpp"

namespace samebits::contract {
namespace {

using enum DType;

constexpr float kEpsilon = 1e-6F;

Expectation finished(const Views& views, const std::string& name, const RopeConfig& config) {
  const TensorView heads = views[name];
  Expectation x{name, values_of(heads)};
  if (const auto weight = views.find(name + "_norm")) {
    x.exact = reference::rms_norm(x.exact, values_of(*weight), heads.shape[2], kEpsilon);
    x.bound = relative_bound(x.exact, kNormRoundings * kF32Roundoff);
    x.bound = bound_after_narrowing(x, heads.dtype);
  }
  return rotated(x, heads.shape, views["positions"], config);
}

Case case_of(const Dims& q, std::int64_t kv_heads, DType dtype, const RopeConfig& config,
             std::optional<DType> q_norm, std::optional<DType> k_norm) {
  const Dims k{q[0], kv_heads, q[2]};
  std::vector operands{state("q", dtype, q).with({{1, -kNan}}).by_row().spaced(8),
                       input("k", dtype, k).with({{q[2] - 1, -kNan}}).by_row(),
                       input("v", dtype, k).with({{2, -kNan}}).by_row().spaced(16),
                       rope_positions(q[0], config), rope_table(config)};
  if (q_norm) operands.push_back(input("q_norm", *q_norm, {q[2]}));
  if (k_norm) operands.push_back(input("k_norm", *k_norm, {q[2]}));
  return {.name = fmt::format("m{}_h{}_d{}_r{}", q[0], q[1], q[2], config.rotary_size),
          .operands = with_cache(operands, k, dtype),
          .bind =
              [](const Views& v) {
                return RopeCacheWrite{v["q"],           v["k"],           v["v"],       v["positions"],
                                      v["table"],       v["slots"],       v["k_cache"], v["v_cache"],
                                      v.find("q_norm"), v.find("k_norm"), kEpsilon};
              },
          .reference =
              [config](const Views& v) {
                return std::vector{finished(v, "q", config), cached(finished(v, "k", config), v),
                                   cached({"v", values_of(v["v"])}, v)};
              },
          .small = q[0] < 10};
}

template <bool Narrow>
void run_separately(RopeCacheWrite op, Session& session) {
  const auto normed = [&](const TensorView& heads, const std::optional<TensorView>& weight) {
    if (!weight) return heads;
    const TensorView out = session.scratch(Narrow ? heads.dtype : f32, heads.shape);
    session.run(RmsNorm{.x = heads, .weight = *weight, .out = out, .epsilon = op.epsilon});
    return out;
  };
  const TensorView keys = session.scratch(op.k.dtype, op.k.shape);
  session.run(Rope{normed(op.q, op.q_norm), normed(op.k, op.k_norm), op.positions, op.table, op.q, keys});
  session.run(CacheWrite{keys, op.v, op.slots, op.k_cache, op.v_cache});
}

void swap_weights(RopeCacheWrite op, Session& session) {
  std::swap(op.q_norm, op.k_norm);
  session.run(op);
}

void cache_the_raw_keys(RopeCacheWrite op, Session& session) {
  session.run(op);
  session.run(CacheWrite{op.k, op.v, op.slots, op.k_cache, op.v_cache});
}

void bake_slots(RopeCacheWrite op, Session& session) {
  op.slots = session.snapshot(op.slots);
  session.run(op);
}

}  // namespace

Spec rope_cache_write_spec() {
  Spec spec{RopeCacheWrite::kName,
            {case_of({7, 9, 64}, 3, bf16, {100, 64, 1e5}, bf16, bf16),
             case_of({7, 3, 64}, 1, f16, {100, 22}, f32, {}), case_of({9, 6, 64}, 3, bf16, {100, 48}, {}, {}),
             case_of({33, 32, 128}, 8, bf16, {2048, 128, 1e6}, bf16, bf16),
             case_of({7, 32, 128}, 4, f16, {100, 32}, f16, f32),
             case_of({5, 10, 256}, 5, f16, {100, 256}, {}, bf16),
             case_of({7, 16, 256}, 2, bf16, {4096, 64, 1e7}, f32, f32)},
            {{"the norms rotated from f32", Gate::bits, "m7_h9_d64_r64", run_separately<false>},
             {"the norms' weights swapped", Gate::accuracy, "m7_h9_d64_r64", swap_weights},
             {"keys cached as they came", Gate::accuracy, "m9_h6_d64_r48", cache_the_raw_keys},
             {"slots baked into the graph", Gate::graphs, "m7_h9_d64_r64", bake_slots}},
            {{.name = "the norms, RoPE, then the cache write", .routine = run_separately<true>}}};
  add_fp8_cache_cases(spec, {"m7_h9_d64_r64", "m33_h32_d128_r128", "m5_h10_d256_r256"});
  return spec;
}

}  // namespace samebits::contract
