#include "bench/random_checkpoint.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <utility>

#include "checkpoint/expert_layout.hpp"
#include "checkpoint/fp8_layout.hpp"
#include "core/parallel.hpp"
#include "harness/tensors.hpp"
#include "models/decoder.hpp"
#include "ops/exl3/order.hpp"
#include "ops/exl3/trellis.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits::bench {
namespace {

constexpr float kPlainDeviation = 0.02F;
constexpr float kFp8Deviation = 120;  // Nothing passes 448.
constexpr float kResidualGain = 0.1F * kPlainDeviation;
// A pool repeats after this many values. It is prime, so no two rows of a table start alike.
constexpr std::int64_t kPeriod = 1'048'573;
constexpr std::int64_t kOffsetUnit = 16;

// Those of i16 are uniformly random bits.
struct Values {
  DType dtype;
  float deviation = 0;
  float mean = 0;

  friend auto operator<=>(const Values&, const Values&) = default;
};

struct Wanted {
  std::string name;
  Dims shape;
};

// Lists a model's tensors by the values that they hold.
class Inventory {
 public:
  Inventory(const DecoderConfig& config, WeightFormat format) : config_(config), format_(format) {
    plain("model.embed_tokens", config.vocabulary, config.hidden);
    for (std::int64_t index = 0; index < config.layers; ++index) layer(index);
    norm("model.norm", config.hidden);
    if (format == WeightFormat::exl3) {
      exl3("lm_head", config.vocabulary, config.hidden, 1, kExl3HeadBits);
    } else if (!config.tied_head) {
      plain("lm_head", config.vocabulary, config.hidden);
    }
  }

  std::map<Values, std::vector<Wanted>> wanted;
  std::vector<std::string> markers;

 private:
  void layer(std::int64_t index) {
    const std::string prefix = fmt::format("model.layers.{}.", index);
    const std::int64_t q_size = config_.heads * config_.head_size;
    norm(prefix + "input_layernorm", config_.hidden);
    norm(prefix + "post_attention_layernorm", config_.hidden);
    norm(prefix + "self_attn.q_norm", config_.head_size);
    norm(prefix + "self_attn.k_norm", config_.head_size);
    matrix(prefix + "self_attn.q_proj", q_size, config_.hidden, 1);
    matrix(prefix + "self_attn.k_proj", config_.kv_heads * config_.head_size, config_.hidden, 1);
    matrix(prefix + "self_attn.v_proj", config_.kv_heads * config_.head_size, config_.hidden, 1);
    matrix(prefix + "self_attn.o_proj", config_.hidden, q_size, kResidualGain);
    if (!config_.mixture.is_sparse(index)) {
      return mlp({prefix + "mlp.gate_proj", prefix + "mlp.up_proj", prefix + "mlp.down_proj"},
                 config_.intermediate);
    }
    plain(prefix + "mlp.gate", config_.mixture.experts, config_.hidden);
    for (std::int64_t expert = 0; expert < config_.mixture.experts; ++expert) {
      mlp(expert_modules(prefix + "mlp.experts", expert), config_.mixture.intermediate);
    }
  }

  void mlp(const std::array<std::string, 3>& modules, std::int64_t width) {
    matrix(modules[0], width, config_.hidden, 1);
    matrix(modules[1], width, config_.hidden, 1);
    matrix(modules[2], config_.hidden, width, kResidualGain);
  }

  void norm(const std::string& module, std::int64_t size) {
    wanted[{DType::bf16, 0.1F, 1}].push_back({module + ".weight", {size}});
  }

  void plain(const std::string& module, std::int64_t n, std::int64_t k) {
    wanted[{DType::bf16, kPlainDeviation}].push_back({module + ".weight", {n, k}});
  }

  // If it is quantized, its outputs are `gain` times as large as its inputs.
  void matrix(const std::string& module, std::int64_t n, std::int64_t k, float gain) {
    if (format_ == WeightFormat::bf16) return plain(module, n, k);
    if (format_ == WeightFormat::exl3) return exl3(module, n, k, gain, kExl3Bits);
    const float scale = gain / kFp8Deviation / std::sqrt(static_cast<float>(k));
    wanted[{DType::e4m3, kFp8Deviation}].push_back({module + ".weight", {n, k}});
    wanted[{DType::f32, scale / 10, scale}].push_back(
        {module + ".weight_scale_inv", fp8_scale_shape({n, k})});
  }

  void exl3(const std::string& module, std::int64_t n, std::int64_t k, float gain, std::int64_t bits) {
    constexpr std::int64_t kTile = exl3::kTileSize;
    wanted[{DType::i16}].push_back({module + ".trellis", {k / kTile, n / kTile, kTile * bits}});
    wanted[{DType::f16, 1 / std::sqrt(static_cast<float>(k))}].push_back({module + ".suh", {k}});
    // With uneven outputs, a head would choose the same few tokens for every request.
    wanted[{DType::f16, gain / 100, gain}].push_back({module + ".svh", {n}});
    markers.push_back(module + ".mul1");
  }

  const DecoderConfig& config_;
  WeightFormat format_;
};

std::shared_ptr<void> allocate(std::int64_t bytes, [[maybe_unused]] Device destination) {
#if SAMEBITS_HAS_CUDA
  if (destination.is_cuda()) {
    void* data = nullptr;
    cuda_check(cudaMallocHost(&data, bytes), "allocating pinned memory");
    return {data, cudaFreeHost};
  }
#endif
  const auto owner = std::make_shared<Tensor>(DType::u8, Dims{bytes});
  return {owner, owner->view().data};
}

void fill_repeating(const TensorView& pool, const Values& values, std::int64_t period, std::uint64_t seed) {
  const TensorView start = pool.slice(0, 0, period);
  if (values.dtype == DType::i16) {
    std::generate_n(start.as<std::uint16_t>(), period, std::mt19937_64(seed));
  } else {
    contract::fill_random(start, seed, values.deviation, values.mean);
  }
  parallel_for(pool.elements() / period - 1, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) {
      std::memcpy(pool.as<std::byte>() + (i + 1) * start.span_bytes(), start.data, start.span_bytes());
    }
  });
}

}  // namespace

RandomCheckpoint::RandomCheckpoint(const DecoderConfig& config, WeightFormat format, std::uint64_t seed,
                                   Device destination) {
  const Inventory inventory(config, format);
  std::mt19937_64 random(seed);
  for (const auto& [values, list] : inventory.wanted) {
    std::int64_t largest = 0;
    for (const Wanted& one : list) largest = std::max(largest, one.shape.product());
    const std::int64_t period = std::min(kPeriod, 2 * largest + 1);
    const std::int64_t count = round_up(largest, period) + period;
    pools_.push_back(allocate(count * static_cast<std::int64_t>(size_of(values.dtype)), destination));
    const TensorView pool = TensorView::packed(pools_.back().get(), values.dtype, {count});
    fill_repeating(pool, values, period, random());
    for (const auto& [name, shape] : list) {
      const auto offset = static_cast<std::int64_t>(random() % period) / kOffsetUnit * kOffsetUnit;
      tensors_.emplace(name, pool.slice(0, offset, shape.product()).reshape(shape));
    }
  }
  static constexpr std::uint32_t kMarker = exl3::kMul1Multiplier;
  for (const std::string& name : inventory.markers) {
    tensors_.emplace(name, TensorView::packed(&kMarker, DType::i32, {}));
  }
}

Model model_of(const DecoderConfig& config, NamedTensors tensors, const LoadOptions& options) {
  return Model(std::make_shared<Decoder>(config, Checkpoint(std::move(tensors)), options));
}

}  // namespace samebits::bench
