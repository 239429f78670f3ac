#include "layers/decoder.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "samebits/dense.hpp"
#include "samebits/embedding.hpp"

namespace samebits {
namespace {

// transformers loads a model from the weights of its base class, and a text model from those of its wrapper.
std::vector<std::string> possible_roots(const ModelConfig& config) {
  if (config.multimodal) return {"model.", "model.language_model.", "language_model.", ""};
  return {"model.", ""};
}

std::string find_root(const ModelConfig& config, const StoredTensors& checkpoint) {
  const CheckpointReader reader(checkpoint);
  for (const std::string& root : possible_roots(config)) {
    if (!reader.untaken(root + "layers.0.").empty()) return root;
  }
  return possible_roots(config).front();
}

// Of two tied tensors, a checkpoint may have kept either.
std::string find_embeddings(const ModelConfig& config, const StoredTensors& checkpoint,
                            const std::string& root) {
  const CheckpointReader reader(checkpoint);
  const ModuleNames& names = config.blueprint.names;
  const bool only_head =
      reader.untaken(root + names.embeddings + ".").empty() && reader.holds(names.head + ".weight");
  return config.tied_head && only_head ? names.head : root + names.embeddings;
}

}  // namespace

void embed_into_residual(const Forward& pass, const TensorView& table) {
  pass.execute(Embedding{.ids = pass.batch.ids, .table = table, .out = pass.residual});
}

Decoder::Decoder(ModelConfig config, StoredTensors checkpoint, const Options& options)
    : ranks_(*options.ranks),
      config_(std::move(config)),
      checkpoint_(std::move(checkpoint)),
      root_(find_root(config_, checkpoint_)),
      embeddings_(find_embeddings(config_, checkpoint_, root_)),
      formats_(config_.scheme, Formats::dtype_of_embeddings(CheckpointReader(checkpoint_), embeddings_),
               options.quantizes),
      layout_(options.cache),
      storage_(options.device),
      draft_layout_(options.cache) {
  load(options);
}

void Decoder::load(const Options& options) {
  CheckpointReader reader(checkpoint_);
  std::size_t total_bytes = 0;
  for (const auto& [name, tensor] : checkpoint_) total_bytes += tensor.bytes();
  const auto report = [&] {
    if (options.on_progress) options.on_progress(reader.taken_bytes(), total_bytes);
  };
  Writer writer(device(), options.is_dry);
  const WeightLoader weights{reader,  formats_,      {storage_, writer, slots_, report},
                             layout_, formats_used_, ranks_};

  // A trainer may have loaded another class than the one that saved the checkpoint.
  for (const std::string& other : possible_roots(config_)) slots_.add_prefix_alias(other, root_);
  weights.ignore(root_ + "rotary_emb.inv_freq");
  std::vector<std::string> unused = config_.blueprint.names.unused;
  if (config_.multimodal)
    unused.insert(unused.end(), {"model.visual.", "model.language_model.visual.", "visual."});
  for (const std::string& prefix : unused)
    std::ranges::for_each(reader.untaken(prefix), [&](const auto& name) { weights.ignore(name); });

  load_embeddings_and_head(weights);
  logits_work_ = layout_.total_work();
  for (std::int64_t index = 0; index < sizes().layers; ++index) {
    LoadedLayer loaded = load_layer(weights, index);
    for (const auto& step : loaded.layer.steps) {
      if (LookUp own = step->look_up()) look_ups_.push_back(std::move(own));
    }
    layer_bytes_ += loaded.weights.bytes();
    layers_.push_back(std::move(loaded));
    if (weight_bytes() > options.budget) layers_.clear();
  }
  before_head_ = config_.blueprint.before_head({weights, sizes(), root_});
  layout_.work("layers", {.per_pass = static_cast<double>(sizes().layers) * Work::kLayerSeconds});
  load_draft_head(weights, options.draft_head);
  reader.finish();
  synchronize(device());
  report();
}

// As in transformers and exllamav3, a stored head that is not the embeddings counts even if the config ties
// them.
void Decoder::load_embeddings_and_head(const WeightLoader& weights) {
  const std::string table_name = embeddings_name();
  const ModuleNames& names = config_.blueprint.names;
  const std::string head_name = names.head + ".weight";
  head_ = weights.table(embeddings_, sizes().vocabulary, sizes().hidden);
  table_ = *head_.plain_matrix();
  const bool is_copy = config_.tied_head && weights.checkpoint.holds(head_name) &&
                       same_values(checkpoint_.at(table_name), checkpoint_.at(head_name), dtype());
  if (is_copy) weights.checkpoint.skip(head_name);
  const auto head_from = [this](const WeightLoader& loader, const std::string& module) {
    head_ =
        loader.linear({{.name = module, .outputs = sizes().vocabulary, .as_stored = true}}, sizes().hidden);
  };
  if (!config_.tied_head || weights.holds(names.head)) return head_from(weights, names.head);
  if (ranks_.size() > 1) {  // A rank's share of the table is placed once more.
    CheckpointReader again(checkpoint_);
    return head_from({again, formats_, weights.placer, layout_, formats_used_, ranks_}, embeddings_);
  }
  layout_.work(names.head, {.per_pass = Work::reading(table_.span_bytes())});
  for (const std::string& name : {head_name, root_ + names.embeddings + ".weight"})
    slots_.add_alias(name, table_name);
}

// Only the first of several heads is used. What a head repeats of the model, such as its embeddings, is not.
void Decoder::load_draft_head(const WeightLoader& shared, bool is_wanted) {
  const Blueprint& blueprint = config_.blueprint;
  std::vector<std::string> modules;
  if (blueprint.names.draft_heads.empty()) {
    for (std::int64_t index = sizes().layers; shared.checkpoint.holds(layer_module(index) + "enorm.weight");
         ++index)
      modules.push_back(layer_module(index));
  } else if (blueprint.draft_head && !shared.checkpoint.untaken(blueprint.names.draft_heads).empty()) {
    modules.push_back(blueprint.names.draft_heads);
  }

  if (is_wanted) {
    if (modules.empty()) refuse("the checkpoint has no draft head (MTP)");
    std::set<std::string_view> formats_used;  // They are no part of what the model computes.
    const WeightLoader weights{shared.checkpoint, formats_,     shared.placer,
                               draft_layout_,     formats_used, ranks_};
    draft_head_ =
        blueprint.draft_head({weights, sizes(), modules.front() + blueprint.names.first_draft_head});
    draft_layout_.work("layers", logits_work_ + Work{.per_pass = Work::kLayerSeconds});
  }
  for (const std::string& module : modules)
    std::ranges::for_each(shared.checkpoint.untaken(module), [&](const auto& name) { shared.ignore(name); });
}

std::string Decoder::layer_module(std::int64_t index) const {
  return fmt::format("{}layers.{}.", root_, index);
}

Decoder::LoadedLayer Decoder::load_layer(const WeightLoader& shared, std::int64_t index) const {
  Storage storage(device(), true);
  const Placer& placer = shared.placer;
  const WeightLoader weights{shared.checkpoint,
                             formats_,
                             {storage, placer.writer, placer.slots, placer.after_write},
                             shared.layout,
                             shared.formats_used,
                             ranks_};
  Layer layer = config_.blueprint.layer({weights, sizes(), layer_module(index)}, index);
  return {std::move(storage), std::move(layer)};
}

// It shares nothing that it writes, since several threads may be at it.
Decoder::LoadedLayer Decoder::load_layer_again(std::int64_t index) const {
  CheckpointReader reader(checkpoint_);
  Storage unused(device());
  Writer writer(device());
  Slots slots;
  Layout layout = layout_;
  std::set<std::string_view> formats_used;
  return load_layer({reader, formats_, {unused, writer, slots}, layout, formats_used, ranks_}, index);
}

void Decoder::look_up(const TensorView& contexts, const TensorView& looked_up) const {
  for (const LookUp& one : look_ups_) one(contexts, looked_up);
}

TensorView Decoder::forward(Forward& pass) const {
  config_.blueprint.embed(pass, table_);
  for (std::int64_t index = 0; index < sizes().layers; ++index) {
    const auto run_steps = [&](const LoadedLayer& loaded) {
      for (const auto& step : loaded.layer.steps) step->run(pass);
    };
    keeps_layers() ? run_steps(layers_[index]) : run_steps(load_layer_again(index));
    pass.end_layer(index);
  }
  before_head_->run(pass, pass.input(pass.normed, {.plain = true}));
  pass.joined();
  return pass.normed;
}

TensorView Decoder::logits(const Forward& pass, const TensorView& hidden, const TensorView& out,
                           VocabularyParts parts) const {
  const TensorView* matrix = head_.plain_matrix();
  if (matrix == nullptr || parts.wanted.all()) {
    head_.apply(pass, hidden, out);
    return out;
  }
  const auto edge = [&](std::size_t part) {
    return std::min(static_cast<std::int64_t>(part) * VocabularyParts::size(sizes().vocabulary),
                    sizes().vocabulary);
  };
  std::size_t end = 0;
  for (std::size_t first = 0; (parts.wanted >> first).any(); first = end) {
    while (end < VocabularyParts::kCount && parts.wanted[end] == parts.wanted[first]) ++end;
    if (!parts.wanted[first]) continue;
    const std::int64_t count = edge(end) - edge(first);
    pass.execute(DenseGemm{.a = hidden,
                           .b = matrix->slice(0, edge(first), count),
                           .out = out.slice(1, edge(first), count),
                           .constant_weights = true});
  }
  return out.slice(1, 0, edge(end));
}

void Decoder::forward_draft_head(Forward& pass, bool only_caches) const {
  pass.only_caches = only_caches;
  pass.execute(Embedding{.ids = pass.batch.ids, .table = table_, .out = pass.normed});
  draft_head_.join->run(pass);
  for (const auto& step : draft_head_.layer.steps) {
    step->run(pass);
    if (only_caches) return;
  }
  draft_head_.last->run(pass, pass.input(pass.normed, {.plain = true}));
}

}  // namespace samebits
