// Whole models, from a folder with config.json and safetensors weights. An Engine (engine.hpp) runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "samebits/attention.hpp"
#include "samebits/device.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

using Token = std::int32_t;

enum class Quant : std::uint8_t {
  as_stored,
  fp8,  // The 16-bit matrices of the layers become block FP8. Embeddings, routers and the head stay.
};

// Wrong arithmetic on purpose, to show that a check can fail.
enum class PlantedFault : std::uint8_t {
  none,
  // In a pass of several rows, layer `layers / 2` rounds its feed-forward output to 16 bits.
  batch_rounding,
  route_order,  // A token's routes are added in reverse. It needs a model with experts.
};

class Lockstep;

struct LoadOptions {
  Device device;
  Quant quant = Quant::as_stored;
  // Whether the CPU keeps the layers' weights in memory. Otherwise it reads each layer from its files for
  // each pass, which suits a prefill but not decoding. By default it keeps them if they fit in three quarters
  // of the free memory.
  std::optional<bool> copy_weights;
  PlantedFault fault = PlantedFault::none;
  std::function<void(std::size_t done_bytes, std::size_t total_bytes)> on_progress;
  CacheFormat cache = CacheFormat::sixteen_bit;  // Like `quant`, it changes the bits.
  bool draft_head = false;          // Loads the checkpoint's own (MTP), for EngineOptions::draft_head.
  std::shared_ptr<Lockstep> ranks;  // For the project's own programs: the processes that divide the model.
};

struct ModelInfo {
  std::string architecture;
  Device device;
  DType dtype = DType::bf16;  // Of activations, and of a cache of 16 bits.
  bool fp8 = false;           // Some weights are block FP8.
  bool exl3 = false;          // The checkpoint is EXL3.
  bool mxfp4 = false;         // Its experts are MXFP4.
  std::int64_t vocabulary = 0;
  std::int64_t context_limit = 0;
  std::int64_t layers = 0;
  std::int64_t sparse_layers = 0;  // Those with experts.
  std::int64_t experts_per_token = 0;
  std::int64_t indexed_layers = 0;  // Those with an indexer.
  std::int64_t blocks_per_token =
      0;                   // The most that each of them chooses. In latent attention a block is a token.
  bool recurrent = false;  // A sequence has state beside its pages.
  bool layers_in_files = false;  // Each is read for each pass: see LoadOptions::copy_weights.
  std::string config;            // What config.json means, as JSON: see docs/models.md.
};

class LoadedModel;

// Engines on several threads may use one model. Copies share its weights.
class Model {
 public:
  using Weights = std::map<std::string, TensorView, std::less<>>;  // By their names in a checkpoint.

  // Throws InvalidArgument, naming whatever is damaged or not supported.
  explicit Model(const std::filesystem::path& folder, const LoadOptions& options = {});
  // For the project's own programs.
  explicit Model(std::shared_ptr<LoadedModel> loaded);

  // Refuses an unsupported config.json, before any weights are at hand.
  static void check_config(const std::filesystem::path& folder);

  [[nodiscard]] ModelInfo info() const;

  // Identifies the checkpoint's tensors, however they are sharded: see docs/models.md. The first call reads
  // all of them. Throws InvalidArgument if the hash is unknown: after any update but one from a folder with
  // the loaded checkpoint's names, dtypes and shapes, or if the files were overwritten before that call.
  [[nodiscard]] std::string weights_sha256() const;
  // Rises with each update that writes anything.
  [[nodiscard]] std::uint64_t weights_version() const;

  // Overwrites weights in place, to the bits of a model loaded from a checkpoint that holds them. Tensors are
  // on the CPU or the model's GPU. F32, bf16 and f16 are rounded to the dtype that the model has, and then
  // quantized if the weight is FP8; e4m3 comes with its scales. It first waits for all work on the GPU, and
  // is complete on return. If it refuses a tensor, nothing was written. Meanwhile no other thread may
  // use the model, or step an engine on its GPU.
  void update_weights(const Weights& tensors);
  void update_weights(std::string_view name, const TensorView& tensor);
  // With all the tensors in a folder's safetensors files, which may be any of the model's. Refuses another
  // model's config.json.
  void update_weights(const std::filesystem::path& folder);
  // Each part is written before `next` is asked for another, until it gives none. If an update stops after it
  // has begun to write, engines refuse the model until a later one has written those weights again.
  void update_weights_in_parts(const std::function<std::optional<Weights>()>& next);
  // Throws if update_weights() would, and writes nothing.
  void check_weights(const Weights& tensors) const;

 private:
  friend class Engine;

  std::shared_ptr<LoadedModel> loaded_;
};

}  // namespace samebits
