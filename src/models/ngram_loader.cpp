#include "models/ngram_loader.hpp"

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "checkpoint/convert.hpp"
#include "core/check.hpp"
#include "core/refuse.hpp"
#include "models/trellis_table.hpp"
#include "models/weight_loader.hpp"
#include "samebits/ngram.hpp"

namespace samebits {
namespace {

// The tensors `table`.shard_N.`kind` in numeric order, or else the one `table`.`kind`.
std::vector<std::string> shard_names(const Checkpoint& checkpoint, const std::string& table,
                                     const char* kind) {
  std::vector<std::string> names;
  // They are counted, so that a gap is refused by the name that it lacks.
  const std::string prefix = table + ".shard_";
  const NamedTensors& all = checkpoint.tensors();
  for (auto next = all.lower_bound(prefix); next != all.end() && next->first.starts_with(prefix); ++next) {
    if (next->first.ends_with(kind)) names.push_back(fmt::format("{}{}.{}", prefix, names.size(), kind));
  }
  if (const std::string whole = fmt::format("{}.{}", table, kind); names.empty() && checkpoint.holds(whole))
    names.push_back(whole);
  return names;
}

std::vector<TensorView> take_shards(WeightLoader& loader, const std::vector<std::string>& names,
                                    std::int64_t columns, std::span<const DType> dtypes) {
  std::vector<TensorView> shards;
  for (const std::string& name : names) {
    const Dims shape = loader.checkpoint().shape_of(name);
    shards.push_back(loader.fixed(name, {shape.rank() > 0 ? shape[0] : 1, columns}, dtypes));
  }
  return shards;
}

// The names are those of the multipliers, offsets and sizes.
NgramScheme take_scheme(WeightLoader& loader, const std::array<std::string, 3>& names,
                        const NgramConfig& config) {
  const auto take = [&](const std::string& name, std::int64_t count) {
    return Tensor::copy_of(loader.fixed(name, {count}, std::array{DType::i64}), Device::cpu());
  };
  const Tensor multipliers = take(names[0], NgramConfig::kTokens);
  const Tensor offsets = take(names[1], config.heads());
  const Tensor sizes = take(names[2], config.heads());
  return NgramScheme::read(multipliers, offsets, sizes, static_cast<std::int32_t>(config.end_token));
}

Tensor take_scale(WeightLoader& loader, const std::string& name) {
  const Dims shape = loader.checkpoint().shape_of(name).rank() == 0 ? Dims{} : Dims{1};
  return Tensor::copy_of(loader.fixed(name, shape, kFloatTypes).reshape({1}), Device::cpu());
}

// Names the table in whatever it refuses.
template <class Table, class... Arguments>
NgramLookup lookup_in(const std::string& name, Arguments&&... arguments) {
  try {
    return std::bind_front(&Table::look_up, std::make_shared<Table>(std::forward<Arguments>(arguments)...));
  } catch (const InvalidArgument& problem) {
    refuse("{}: {}", name, problem.what());
  }
}

NgramLookup load_trellis(WeightLoader& loader, const std::string& table,
                         const std::vector<std::string>& names, const NgramConfig& config) {
  constexpr std::int64_t kMostBits = 8;
  const Dims bias_shape{config.heads(), config.width / config.heads()};
  const std::int64_t width = bias_shape[1];
  const Dims shape = loader.checkpoint().shape_of(names.front());
  const std::int64_t bits = shape.rank() == 2 && shape[1] <= width ? (shape[1] - 1) * 16 / width : 0;
  if (width % 16 != 0 || bits < 1 || bits > kMostBits) {
    refuse(
        "tensor {} has shape {}, but a row must be a scale and {} codes of 1 to {} bits, in whole groups of "
        "16",
        names.front(), to_string(shape), width, kMostBits);
  }
  const std::vector<TensorView> shards =
      take_shards(loader, names, TrellisTable::row_words(width, bits), std::array{DType::i16});
  const NgramScheme scheme = take_scheme(
      loader, {table + ".layer_multipliers", table + ".head_offsets", table + ".head_vocab_sizes"}, config);
  const Tensor bias =
      Tensor::copy_of(loader.fixed(table + ".head_bias", bias_shape, kFloatTypes), Device::cpu());
  return lookup_in<TrellisTable>(table, scheme, shards, rounded_copy(bias, DType::f32));
}

}  // namespace

NgramLookup load_ngram_table(WeightLoader& loader, const std::string& module, const NgramConfig& config) {
  const std::string table = module + ".ngram_embedding";
  const std::array scheme_names{module + ".layer_multipliers", module + ".ngram_heads_offsets",
                                module + ".ngram_heads_vocab_sizes"};
  if (const auto coded = shard_names(loader.checkpoint(), table, "trellis"); !coded.empty()) {
    for (const std::string& name : scheme_names) loader.ignore(name);  // It has its own.
    return load_trellis(loader, table, coded, config);
  }
  const std::vector<std::string> names = shard_names(loader.checkpoint(), table, "weight");
  if (names.empty()) refuse("the checkpoint has no tensor {}.shard_0.weight", table);
  const std::vector<TensorView> shards =
      take_shards(loader, names, config.width / config.heads(),
                  std::array{DType::f32, DType::bf16, DType::f16, DType::e4m3});
  const NgramScheme scheme = take_scheme(loader, scheme_names, config);
  if (shards.front().dtype != DType::e4m3) return lookup_in<NgramTable>(table, scheme, shards);
  const Tensor scale = take_scale(loader, table + ".weight_scale");
  return lookup_in<NgramTable>(table, scheme, shards, scale.view());
}

}  // namespace samebits
