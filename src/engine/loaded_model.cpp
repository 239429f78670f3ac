#include "engine/loaded_model.hpp"

#include <set>
#include <utility>

#include "core/free_memory.hpp"
#include "core/gpu.hpp"
#include "core/refuse.hpp"
#include "engine/checkpoint_hash.hpp"
#include "engine/weight_room.hpp"
#include "models/architecture.hpp"

#if SAMEBITS_HAS_CUDA
#include "core/cuda_check.hpp"
#endif

namespace samebits {
namespace {

Decoder::Options decoder_options(const LoadOptions& options, const Ranks& ranks) {
  Decoder::Options result{.device = options.device,
                          .quantizes = options.quant == Quant::fp8,
                          .cache = options.cache,
                          .draft_head = options.draft_head,
                          .on_progress =
                              [&ranks, report = options.on_progress](std::size_t done, std::size_t total) {
                                ranks.require_alive();
                                if (report) report(done, total);
                              },
                          .ranks = &ranks};
  if (options.device.is_cuda() || options.copy_weights == true) return result;
  result.budget = options.copy_weights == false ? 0 : ranks.obtainable_bytes(options.device) / 4 * 3;
  return result;
}

// A CPU can read its layers from the files instead.
Decoder load_decoder(ModelConfig config, StoredTensors checkpoint, const Decoder::Options& options) {
  if (options.device.is_cuda()) require_room(config, checkpoint, options, obtainable_bytes(options.device));
  return {std::move(config), std::move(checkpoint), options};
}

// Engines, and whoever made the new tensors, have streams that the default one does not wait for.
void wait_for_all_streams(Device device) {
  if (!device.is_cuda()) return;
  const CurrentDevice current(device);
#if SAMEBITS_HAS_CUDA
  cuda_check(cudaDeviceSynchronize(), "waiting for the GPU");
#endif
}

// Its weights may be stored in another way, but would be wrong under other options.
void require_same_model(Json ours, const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / "config.json")) return;
  Json theirs = read_model_config_in(folder).meaning;
  for (const auto& change : Json::diff(ours, theirs)) {
    const std::string path = change["path"];
    const std::string key = path.substr(1, path.find('/', 1) - 1);
    if (key == "scale_fmt") continue;
    refuse("the config.json in {} is another model's: {} is {}, not {}", folder.string(), key,
           brief(theirs[key]), brief(ours[key]));
  }
}

}  // namespace

LoadedModel::LoadedModel(ModelConfig config, StoredTensors checkpoint, const LoadOptions& options)
    : lockstep_(options.ranks ? options.ranks : std::make_shared<Lockstep>()),
      decoder_(load_decoder(std::move(config), std::move(checkpoint),
                            decoder_options(options, lockstep_->ranks()))),
      fault_(options.fault) {
  if (fault_ == PlantedFault::route_order && decoder_.layout().find(kChosenExperts) == nullptr)
    refuse("the planted fault route_order needs a model with experts");
}

LoadedModel::~LoadedModel() { lockstep_->drop(id_); }

std::shared_ptr<LoadedModel> LoadedModel::load(const std::filesystem::path& folder,
                                               const LoadOptions& options) {
  std::shared_ptr<LoadedModel> model;
  const auto load_share = [&] {
    require_usable(options.device);
    ModelConfig config = read_model_config_in(folder);  // Before the weights, whose refusals say less.
    model = std::make_shared<LoadedModel>(std::move(config), open_checkpoint(folder), options);
  };
  if (!options.ranks) {
    load_share();
    return model;
  }
  const Ranks& ranks = options.ranks->ranks();
  const Lockstep::Id id = options.ranks->load(folder, options, [&] {
    ranks.agree_on("configs", [&] {
      load_share();
      return model->decoder().config().meaning.dump();
    });
    // Hashing reads all of the files, and on one machine they are the same files.
    if (!ranks.membership().on_one_machine)
      ranks.agree_on("weights", [&] { return model->weights_sha256(); });
  });
  model->id_ = id;
  return model;
}

void LoadedModel::require_whole() const {
  if (stranded_.empty()) return;
  refuse(
      "an update of the weights stopped half-way: the model runs again after one that includes all that it "
      "wrote, "
      "such as {}",
      stranded_.begin()->second);
}

std::string LoadedModel::weights_sha256() {
  const std::scoped_lock lock(hash_mutex_);
  if (weights_version_ != hashed_version_)
    refuse("the weights' hash is unknown, since they were updated in place: save them, and load that folder");
  if (hash_.empty()) hash_ = checkpoint_sha256(replacement_ ? *replacement_ : decoder_.checkpoint());
  return hash_;
}

Update LoadedModel::plan(const StoredTensors& tensors) const {
  if (decoder_.ranks().size() > 1)
    refuse("the weights of a model on several ranks cannot be updated in place");
  if (!decoder_.keeps_layers())
    refuse(
        "the model's layers are read from its files as they run: an update needs copy_weights, and memory "
        "for them");
  wait_for_all_streams(decoder_.device());
  Update update(tensors, decoder_.device(), decoder_.dtype());
  decoder_.slots().plan(update);
  return update;
}

void LoadedModel::check_update(const StoredTensors& tensors) const { static_cast<void>(plan(tensors)); }

void LoadedModel::update(const Parts& next) {
  Writer writer(decoder_.device());
  std::set<const void*> written;
  while (const std::optional<StoredTensors> tensors = next()) {
    const Update planned = plan(*tensors);
    for (const auto& [name, write] : planned.writes()) writer.reserve(write);
    for (const auto& [name, write] : planned.writes()) {
      if (written.empty()) ++weights_version_;
      if (write.is_main) {
        written.insert(write.target.data);
        stranded_[write.target.data] = name;
      }
      writer.write(write);
    }
    synchronize(decoder_.device());
  }
  for (const void* weight : written) stranded_.erase(weight);
}

void LoadedModel::update(const StoredTensors& tensors) {
  std::optional<StoredTensors> only = tensors;
  update([&] { return std::exchange(only, std::nullopt); });
}

void LoadedModel::update_from(const std::filesystem::path& folder) {
  require_same_model(decoder_.config().meaning, folder);
  StoredTensors checkpoint = open_checkpoint(folder);
  update(checkpoint);
  if (!loads_alike(checkpoint)) return;
  const std::scoped_lock lock(hash_mutex_);
  replacement_ = std::move(checkpoint);
  hashed_version_ = weights_version_;
  hash_.clear();
}

// Whether it is certain that loading `other` would give the weights that an update from it gives.
bool LoadedModel::loads_alike(const StoredTensors& other) const {
  const auto as_loaded = [this](const StoredTensors& tensors) {
    const auto table = tensors.find(decoder_.embeddings_name());
    const bool is_rounded = table != tensors.end() && table->second.dtype() == DType::f32;
    std::map<std::string_view, DType> dtypes;
    for (const auto& [name, tensor] : tensors) {
      if (decoder_.slots().is_unused(name)) continue;
      dtypes[name] = is_rounded && tensor.dtype() == DType::f32 ? DType::bf16 : tensor.dtype();
    }
    return dtypes;
  };
  return as_loaded(other) == as_loaded(decoder_.checkpoint());
}

}  // namespace samebits
