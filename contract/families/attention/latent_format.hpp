#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "families/attention/token_rows.hpp"
#include "ops/attention/latent/op.hpp"
#include "reference/cache_formats.hpp"

namespace samebits::contract {

// A latent cache's rows.
struct LatentFormat {
  using enum DType;

  DType dtype;
  std::int64_t full_width = kLatentRowSize;  // With the rotary values.
  bool has_rotary = true;

  [[nodiscard]] bool is_plain() const { return full_width == kLatentRowSize; }
  [[nodiscard]] std::int64_t size() const { return has_rotary ? kLatentRowSize : kLatentSize; }
  [[nodiscard]] std::int64_t width() const {
    return full_width - (kLatentRowSize - size()) * (is_plain() ? 1 : 2);
  }
  [[nodiscard]] DType stored() const { return is_plain() ? dtype : u8; }
  [[nodiscard]] std::string name() const {
    return fmt::format("{}{}", to_string(dtype),
                       is_plain() ? "" : (full_width == kFp8LatentBytes ? "_fp8" : "_nvfp4"));
  }

  // [slots, size()]
  [[nodiscard]] std::vector<double> read(const TensorView& cache) const {
    if (is_plain()) return values_of(cache);
    const Tensor bytes = Tensor::copy_of(cache, Device::cpu());
    std::vector<double> values;
    for (std::int64_t first = 0; first < cache.elements(); first += width()) {
      const std::span row(bytes.as<std::uint8_t>() + first, width());
      std::ranges::copy(reference::quantized_latent(row), std::back_inserter(values));
      if (!has_rotary) continue;
      std::ranges::copy(values_of(TensorView::packed(row.last(2 * std::size_t{kLatentRotarySize}).data(),
                                                     dtype, {kLatentRotarySize})),
                        std::back_inserter(values));
    }
    return values;
  }

  // With latents of this mean, and poison in page 0.
  [[nodiscard]] Fill fill(float mean) const {
    return [*this, mean](const TensorView& cache, const Draw& draw) {
      const std::int64_t rows = cache.shape[0] * cache.shape[1];
      const Tensor latents(dtype, {rows, size()});
      fill_random(latents, draw.seed, 1, mean);
      const Tensor weight(f32, {kLatentSize});
      fill_random(weight, draw.seed + 1, 0.25F, 1);
      const Tensor slots(i32, {rows});
      std::iota(slots.as<std::int32_t>(), slots.as<std::int32_t>() + rows, 0);
      const Dims q{rows, 1, kLatentRotarySize};
      has_rotary ? run(LatentCacheWrite{latents, weight, poisoned(dtype, q), poisoned(i32, {rows}),
                                        make_rope_table(kRowRope), slots, cache, Tensor(dtype, q)})
                 : run(BareLatentWrite{latents, weight, slots, cache});
      fill_bytes(cache.slice(0, 0, 1), kPoison);
    };
  }
};

}  // namespace samebits::contract
