#include "models/model_cache.hpp"

#include <algorithm>

#include "samebits/deltanet.hpp"
#include "samebits/rope.hpp"

namespace samebits {
namespace {

struct Part {
  std::int64_t layer;
  TensorView ModelCache::Layer::*view;
  DType dtype;
  Dims shape;

  // Always a multiple of 16, so parts that lie end to end stay aligned.
  [[nodiscard]] std::int64_t bytes() const {
    return shape.product() * static_cast<std::int64_t>(size_of(dtype));
  }
};

// Pages come first, since they keep a larger alignment.
std::vector<Part> list_parts(const DecoderConfig& config, DType dtype, const CacheShape& shape) {
  using Layer = ModelCache::Layer;
  constexpr std::int64_t kBlock = IndexerConfig::kBlockTokens;
  const auto drafts = static_cast<int>(shape.max_drafts);
  const DeltaNetConfig& net = config.delta_net;
  std::vector<Part> parts;
  for (std::int64_t layer = 0; layer < config.layers; ++layer) {
    if (net.layers.contains(layer)) continue;
    for (const auto view : {&Layer::keys, &Layer::values})
      parts.push_back(
          {layer, view, dtype, {shape.pages, shape.page_size, config.kv_heads, config.head_size}});
    if (config.indexer.heads == 0) continue;
    parts.push_back({layer,
                     &Layer::index_keys,
                     dtype,
                     {shape.pages, shape.page_size / kBlock, IndexerConfig::kHeadSize}});
    parts.push_back({layer,
                     &Layer::raw_index_keys,
                     dtype,
                     {shape.states, kBlock - 1 + drafts, IndexerConfig::kHeadSize}});
  }
  for (const std::int64_t layer : net.layers)
    parts.push_back(
        {layer, &Layer::delta_matrices, DType::f32, delta_matrices_shape(shape.states, net.value_heads)});
  for (const std::int64_t layer : net.layers) {
    parts.push_back({layer, &Layer::delta_history, dtype,
                     delta_history_shape(shape.states, net.key_heads, net.value_heads, drafts)});
  }
  for (const std::int64_t layer : config.ngrams.layers) {
    parts.push_back(
        {layer, &Layer::ngram_history, dtype,
         conv_history_shape(shape.states, config.residual_width(), NgramConfig::kTokens, drafts)});
  }
  return parts;
}

}  // namespace

ModelCache::ModelCache(const DecoderConfig& config, DType dtype, Device device, const CacheShape& shape)
    : layers(config.layers), storage_(device) {
  auto* next = storage_.packed(DType::u8, {static_cast<std::int64_t>(bytes_for(config, dtype, shape))})
                   .as<std::byte>();
  for (const Part& part : list_parts(config, dtype, shape)) {
    layers[part.layer].*part.view = TensorView::packed(next, part.dtype, part.shape, device);
    next += part.bytes();
  }

  RopeConfig rope = config.rope;
  rope.positions = std::min(rope.positions, shape.pages * shape.page_size);
  const Tensor table = make_rope_table(rope);
  rope_table = storage_.packed(DType::f32, table.view().shape);
  copy(table, rope_table);
}

std::size_t ModelCache::bytes_for(const DecoderConfig& config, DType dtype, const CacheShape& shape) {
  std::size_t total = 0;
  for (const Part& part : list_parts(config, dtype, shape)) total += part.bytes();
  return total;
}

}  // namespace samebits
