// Updating a model's weights in place, and their hash.
#include <fmt/core.h>

#include <fstream>
#include <numeric>

#include "bench/random_checkpoint.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/json.hpp"
#include "engine/checkpoint_hash.hpp"
#include "formats/formats.hpp"
#include "samebits/engine.hpp"
#include "samebits/fp8.hpp"
#include "support/models.hpp"
#include "support/on_device.hpp"
#include "support/row_ops.hpp"
#include "support/scratch_folder.hpp"
#include "support/tensor_file.hpp"

namespace samebits::testing {
namespace {

namespace fs = std::filesystem;
using bench::model_of, bench::RandomCheckpoint, bench::WeightFormat;

using NamedTensors = Model::Weights;

constexpr const char* kExperts = "model.layers.1.mlp.experts";
constexpr const char* kQuery = "model.layers.0.self_attn.q_proj.weight";

std::string bits_of(Engine& engine) {
  Request request{.prompt = std::vector<Token>(20), .forced = {9, 8, 7, 6, 5, 4, 3, 2}, .max_tokens = 12};
  std::iota(request.prompt.begin(), request.prompt.end(), 1);
  return engine.complete({request}).at(0).logits_sha256;
}

std::string bits_of(const Model& model) {
  Engine engine(model, {.max_streams = 1, .cache_tokens = 64});
  return bits_of(engine);
}

// A checkpoint's tensors, and changed forms of them.
struct Weights {
  Weights(const ModelShape& config, WeightFormat format, std::uint64_t seed)
      : source(config, format, seed), tensors(source.tensors()) {}

  TensorView keep(Tensor tensor) { return owned.emplace_back(std::move(tensor)); }

  void fuse_experts(const std::string& suffix, const std::string& fused_suffix) {
    const auto fuse = [&](const std::string& name, const std::vector<std::size_t>& projections) {
      const TensorView first = tensors.at(expert_spec(kExperts, {}, 0)[projections[0]].module + suffix);
      const std::int64_t rows = first.shape[0];
      const TensorView fused = keep({first.dtype, {4, std::ssize(projections) * rows, first.shape[1]}});
      const TensorView flat = fused.reshape({fused.shape[0] * fused.shape[1], fused.shape[2]});
      for (std::int64_t expert = 0, row = 0; expert < 4; ++expert) {
        for (const std::size_t projection : projections) {
          const auto part = tensors.extract(expert_spec(kExperts, {}, expert)[projection].module + suffix);
          copy(part.mapped(), flat.slice(0, std::exchange(row, row + rows), rows));
        }
      }
      tensors[kExperts + name + fused_suffix] = fused;
    };
    fuse(".gate_up_proj", {0, 1});
    fuse(".down_proj", {2});
  }

  void add_biases(std::uint64_t seed) {
    for (const auto& [name, size] : {std::pair{"q", 256}, {"k", 128}, {"v", 128}, {"o", 128}}) {
      for (const int layer : {0, 1}) {
        tensors[fmt::format("model.layers.{}.self_attn.{}_proj.bias", layer, name)] =
            keep(random_tensor(DType::bf16, {size}, ++seed));
      }
    }
  }

  // A little off the values of bf16, to which they round.
  void widen() {
    for (auto& [name, tensor] : tensors) {
      tensor = keep(converted(tensor, DType::f32));
      for (float& value : std::span(tensor.as<float>(), tensor.elements())) value *= 1.001F;
    }
  }

  const NamedTensors& move_to(Device device) {
    for (auto& [name, tensor] : tensors) tensor = keep(Tensor::copy_of(tensor, device));
    return tensors;
  }

  RandomCheckpoint source;
  NamedTensors tensors;
  std::vector<Tensor> owned;
};

// The header's length is odd, which leaves every tensor misaligned.
void save(const NamedTensors& tensors, const fs::path& file) {
  Json entries;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    entries[name] = {{"dtype", safetensors_name(tensor.dtype)},
                     {"shape", std::vector(tensor.shape.begin(), tensor.shape.end())},
                     {"data_offsets", {data.size(), data.size() + tensor.span_bytes()}}};
    data.append(tensor.as<char>(), tensor.span_bytes());
  }
  std::string header = entries.dump();
  header.resize(header.size() | 1, ' ');
  const std::uint64_t length = header.size();
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary).write(reinterpret_cast<const char*>(&length), 8) << header << data;
}

class UpdateWeights : public OnDevice {
 protected:
  static Model load(const ModelShape& config, const NamedTensors& tensors, Quant quant = {}) {
    return model_of(config, tensors, {.device = device(), .quant = quant});
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, UpdateWeights, ::testing::Values(false));
INSTANTIATE_TEST_SUITE_P(Gpu, UpdateWeights, ::testing::Values(true));

TEST_P(UpdateWeights, EachTensorGivesTheBitsOfAFreshLoad) {
  ModelShape config = tiny_config();
  config.options["attention_bias"] = true;
  config.mixture.experts_per_token = config.mixture.experts;  // So that every tensor counts.
  Weights current(config, WeightFormat::bf16, 1);
  Weights next(config, WeightFormat::bf16, 2);
  current.add_biases(10);
  next.add_biases(20);
  Model model = load(config, current.tensors);
  std::set<std::string> seen{bits_of(model)};
  for (const auto& [name, tensor] : next.tensors) {
    model.update_weights(name, tensor);
    current.tensors[name] = tensor;
    const std::string bits = bits_of(model);
    EXPECT_EQ(bits, bits_of(load(config, current.tensors))) << name;
    EXPECT_TRUE(seen.insert(bits).second) << name;
  }
}

TEST_P(UpdateWeights, RoundsAndQuantizesAsLoadingDoes) {
  ModelShape config = tiny_config();
  config.options["quantization_config"] = {
      {"quant_method", "fp8"}, {"weight_block_size", {128, 128}}, {"scale_fmt", "ue8m0"}};
  for (const auto& [format, quant] : {std::pair{WeightFormat::bf16, Quant::as_stored},
                                      {WeightFormat::bf16, Quant::fp8},
                                      {WeightFormat::fp8, Quant::as_stored}}) {
    const Weights old(config, format, 1);
    const Quant fresh_quant = format == WeightFormat::fp8 ? Quant::fp8 : quant;
    Model model = load(config, old.tensors, quant);
    for (const int way : {0, 1, 2, 3}) {
      Weights next(config, WeightFormat::bf16, 2 + way);
      const std::string expected = bits_of(load(config, next.tensors, fresh_quant));
      if (way % 2 == 1) next.widen();
      if (way >= 2) next.fuse_experts(".weight", "");
      model.update_weights(way >= 2 ? next.move_to(device()) : next.tensors);
      EXPECT_EQ(bits_of(model), expected) << "way " << way;
    }
  }
}

TEST_P(UpdateWeights, TakesFp8WithItsScalesWhetherFusedOrNot) {
  for (const bool was_fused : {false, true}) {
    Weights old(tiny_config(), WeightFormat::fp8, 1);
    Weights next(tiny_config(), WeightFormat::fp8, 2);
    (was_fused ? old : next).fuse_experts(".weight", "");
    (was_fused ? old : next).fuse_experts(".weight_scale_inv", "_scale_inv");
    Model model = load(tiny_config(), old.tensors);
    const std::string expected = bits_of(load(tiny_config(), next.tensors));
    ASSERT_NE(bits_of(model), expected);
    model.update_weights(next.move_to(device()));
    EXPECT_EQ(bits_of(model), expected);
  }
}

TEST_P(UpdateWeights, AnEngineDropsItsCacheAndKeepsItsGraphs) {
  const Weights old(tiny_config(), WeightFormat::fp8, 1);
  const Weights next(tiny_config(), WeightFormat::fp8, 2);
  Model model = load(tiny_config(), old.tensors);
  Engine engine(model, {.page_size = 16});
  const std::string before = bits_of(engine);
  EXPECT_EQ(bits_of(engine), before);
  const RequestId in_flight = engine.submit({.prompt = {1, 2, 3}});
  engine.step();
  const std::int64_t captures = engine.stats().graph_captures;
  model.update_weights(next.tensors);
  engine.cancel(in_flight);
  const std::string after = bits_of(engine);
  EXPECT_NE(after, before);
  EXPECT_EQ(after, bits_of(load(tiny_config(), next.tensors)));
  EXPECT_EQ(engine.stats().graph_captures, captures);
}

TEST_P(UpdateWeights, ATiedHeadIsTheEmbeddings) {
  ModelShape config = tiny_config();
  config.options["tie_word_embeddings"] = true;
  Weights weights(config, WeightFormat::bf16, 1);
  Model model = load(config, weights.tensors);
  const Tensor table = random_tensor(DType::bf16, {256, 128}, 2);
  const std::string embeddings = "model.embed_tokens.weight";
  const Model::Weights unequal{{embeddings, weights.tensors[embeddings]}, {"lm_head.weight", table}};
  EXPECT_TRUE(refuses([&] { model.update_weights(unequal); }, "are the same weight"));
  model.update_weights({{embeddings, table}, {"lm_head.weight", there(table)}});
  weights.tensors[embeddings] = table;
  EXPECT_EQ(bits_of(model), bits_of(load(config, weights.tensors)));
}

TEST_P(UpdateWeights, OneBadTensorLeavesTheModelAlone) {
  const Weights old(tiny_config(), WeightFormat::fp8, 1);
  const Weights next(tiny_config(), WeightFormat::fp8, 2);
  Model model = load(tiny_config(), old.tensors);
  const std::string bits = bits_of(model);
  const std::string scales = kQuery + std::string("_scale_inv");
  const Tensor wide = random_tensor(DType::bf16, {256, 256}, 3);
  const auto expect_refused = [&](const std::string& name, std::optional<TensorView> tensor,
                                  const char* why) {
    NamedTensors tensors = next.tensors;
    tensors.erase(name);
    if (tensor) tensors[name] = *tensor;
    EXPECT_TRUE(refuses([&] { model.check_weights(tensors); }, why));
    EXPECT_TRUE(refuses([&] { model.update_weights(tensors); }, why));
  };
  expect_refused("nonsense", wide, "has no tensor \"nonsense\"");
  expect_refused(kQuery, wide, "has shape [256, 256], but the model needs [256, 128]");
  expect_refused(kQuery, wide.view().slice(1, 0, 128), "is a scale");
  expect_refused(kQuery, TensorView{wide.view().data, DType::bf16, {}, {256, 128}, {1, 256}}, "strides");
  expect_refused(kQuery, TensorView::packed(wide.view().data, DType::bf16, {256, 128}, Device::cuda(9)),
                 "cuda:9");
  expect_refused(scales, std::nullopt, "must come in the same update");
  expect_refused(scales, TensorView::packed(wide.view().data, DType::i32, {2, 1}), "is i32");
  expect_refused("lm_head.weight", next.tensors.at(kQuery), "is e4m3, but must be");
  model.check_weights(next.tensors);
  EXPECT_EQ(bits_of(model), bits);
  EXPECT_EQ(model.weights_sha256(), checkpoint_sha256(stored_in(old.tensors)));
}

TEST_P(UpdateWeights, OnlyThePlainTensorsOfAnExl3ModelCanChange) {
  ModelShape config = tiny_config();
  config.announce_exl3();
  Weights weights(config, WeightFormat::exl3, 1);
  Model model = load(config, weights.tensors);
  const Tensor router = random_tensor(DType::f16, {4, 128}, 2);
  for (const std::string& name : {std::string(kQuery), kExperts + std::string(".0.up_proj.trellis")}) {
    EXPECT_TRUE(refuses([&] { model.update_weights(name, router); }, "EXL3"));
  }
  model.update_weights("model.layers.1.mlp.gate.weight", router);
  weights.tensors["model.layers.1.mlp.gate.weight"] = router;
  EXPECT_EQ(bits_of(model), bits_of(load(config, weights.tensors)));
}

TEST_P(UpdateWeights, CuttingIntoBandsChangesNoBit) {
  constexpr std::int64_t kRows = 20'000;  // More than one band's.
  const Tensor source = random_tensor(DType::f32, {kRows, 8}, 1);
  const Tensor rounded = converted(source, DType::bf16);
  const Tensor q(DType::e4m3, source.view().shape);
  const Tensor scale(DType::f32, {fp8_blocks(kRows), 1});
  run(Fp8QuantizeWeight{.weight = rounded, .q = q, .scale = scale});

  // The operands that the format hands to its GEMM.
  struct Operands final : OpRunner {
    Fp8Gemm gemm;
    void execute(const AnyOp& any) override { gemm = *static_cast<const Fp8Gemm*>(any.op); }
  } operands;
  const Formats formats({}, DType::bf16, true);
  const StoredMatrix stored = formats.dense().matrix_of(StoredTensor(source.view()));
  Storage storage(device());
  Writer writer(device());
  Slots slots;
  formats.placed(stored).place({storage, writer, slots}, {&stored, 1}).at(0).multiply(operands, {}, {});
  EXPECT_TRUE(same_bits(operands.gemm.b, q));
  EXPECT_TRUE(same_bits(operands.gemm.b_scale, scale));
}

TEST_P(UpdateWeights, AModelThatIsHalfUpdatedDoesNotRunUntilItIsWhole) {
  const Weights old(tiny_config(), WeightFormat::bf16, 1);
  const Weights next(tiny_config(), WeightFormat::bf16, 2);
  Model model = load(tiny_config(), old.tensors);
  Engine engine(model);
  engine.submit({.prompt = {1, 2, 3}});
  std::vector<NamedTensors> parts{{{"nonsense", next.tensors.at(kQuery)}},
                                  {{kQuery, next.tensors.at(kQuery)}}};
  const auto next_part = [&] {
    NamedTensors part = std::move(parts.back());
    parts.pop_back();
    return std::optional(part);
  };
  EXPECT_TRUE(refuses([&] { model.update_weights_in_parts(next_part); }, "nonsense"));
  EXPECT_TRUE(refuses([&] { engine.step(); }, kQuery));
  model.update_weights("lm_head.weight", next.tensors.at("lm_head.weight"));
  EXPECT_TRUE(refuses([&] { bits_of(model); }, "stopped half-way"));
  model.update_weights(next.tensors);
  EXPECT_EQ(bits_of(model), bits_of(load(tiny_config(), next.tensors)));
}

TEST(WeightsInFiles, GiveTheSameBitsButCannotBeUpdated) {
  const fs::path folder = data_path("models/llama");
  Model model(folder, {.copy_weights = false});
  EXPECT_TRUE(model.info().layers_in_files);
  EXPECT_EQ(bits_of(model), bits_of(Model(folder)));
  EXPECT_TRUE(refuses([&] { model.update_weights(folder); }, "copy_weights"));
}

// The expected value is from the definition in docs/models.md, with Python's hashlib.
TEST(WeightsHash, FollowsItsDefinitionWhateverTheShards) {
  std::vector<std::uint8_t> bytes((1 << 22) + 2);
  std::iota(bytes.begin(), bytes.end(), 0);
  const NamedTensors one{{"b", TensorView::packed(bytes.data(), DType::bf16, {(1 << 21) + 1, 1})}};
  NamedTensors other{{"a", TensorView::packed(bytes.data(), DType::i32, {})},
                     {"c", TensorView::packed(bytes.data(), DType::e4m3, {0})}};
  const ScratchFolder scratch;
  save(one, scratch / "1");
  save(other, scratch / "2");
  std::ofstream(scratch / "model.safetensors.index.json") << R"({"weight_map": {"b": "1", "a": "2"}})";
  other.insert(*one.begin());
  const std::string expected = "65bd76ae33cb4af37e782faf8b3251f54c6faf791515e50ee87ca13e362603ad";
  EXPECT_EQ(checkpoint_sha256(stored_in(other)), expected);
  EXPECT_EQ(checkpoint_sha256(open_checkpoint(scratch / "")), expected);
}

TEST(WeightsHash, IsNeverStale) {
  const fs::path original = data_path("models/qwen3");
  const ScratchFolder scratch;
  const TensorFile stored(original / "model.safetensors");
  NamedTensors tensors = stored.tensors();
  const Tensor query = random_tensor(DType::bf16, tensors.at(kQuery).shape, 1, 0.1F);
  tensors[kQuery] = query;
  save(tensors, scratch / "whole/model.safetensors");
  save({{kQuery, query}}, scratch / "part/model.safetensors");
  fs::copy(original / "config.json", scratch / "whole");
  const Model fresh(scratch / "whole");

  Model model(original);
  const Model sharing = model;
  EXPECT_NE(model.weights_sha256(), fresh.weights_sha256());
  model.update_weights(scratch / "part");
  EXPECT_EQ(bits_of(sharing), bits_of(fresh));
  EXPECT_TRUE(refuses([&] { return sharing.weights_sha256(); }, "unknown"));
  model.update_weights(scratch / "whole");
  EXPECT_EQ(sharing.weights_sha256(), fresh.weights_sha256());

  model.update_weights(scratch / "whole");
  save({{kQuery, query}}, scratch / "whole/model.safetensors");
  EXPECT_TRUE(refuses([&] { return model.weights_sha256(); }, "overwritten"));
}

}  // namespace
}  // namespace samebits::testing
