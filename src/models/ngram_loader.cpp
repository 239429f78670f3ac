#include "models/ngram_loader.hpp"

#include <array>
#include <vector>

#include "core/check.hpp"
#include "core/refuse.hpp"
#include "models/weight_loader.hpp"
#include "samebits/ngram.hpp"

namespace samebits {
namespace {

// The tensors `table`.shard_N.`kind` in numeric order, or else the one `table`.`kind`.
std::vector<std::string> shard_names(const Checkpoint& checkpoint, const std::string& table,
                                     const char* kind) {
  std::vector<std::string> names;
  const auto next = [&] { return fmt::format("{}.shard_{}.{}", table, names.size(), kind); };
  while (checkpoint.holds(next())) names.push_back(next());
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

// Names the table in whatever `make` refuses.
template <class Make>
NgramLookup lookup_in(const std::string& table, const Make& make) {
  try {
    return
        [made = make()](const TensorView& contexts, const TensorView& out) { made.look_up(contexts, out); };
  } catch (const InvalidArgument& problem) {
    refuse("{}: {}", table, problem.what());
  }
}

}  // namespace

NgramLookup load_ngram_table(WeightLoader& loader, const std::string& module, const NgramConfig& config) {
  const std::string table = module + ".ngram_embedding";
  const std::vector<std::string> names = shard_names(loader.checkpoint(), table, "weight");
  if (names.empty()) refuse("the checkpoint has no tensor {}.shard_0.weight", table);
  const std::vector<TensorView> shards =
      take_shards(loader, names, config.width / config.heads(),
                  std::array{DType::f32, DType::bf16, DType::f16, DType::e4m3});
  const NgramScheme scheme = take_scheme(
      loader,
      {module + ".layer_multipliers", module + ".ngram_heads_offsets", module + ".ngram_heads_vocab_sizes"},
      config);
  if (shards.front().dtype != DType::e4m3)
    return lookup_in(table, [&] { return NgramTable(scheme, shards); });
  const Tensor scale = take_scale(loader, table + ".weight_scale");
  return lookup_in(table, [&] { return NgramTable(scheme, shards, scale.view()); });
}

}  // namespace samebits
