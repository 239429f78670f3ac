#include "checkpoint/checkpoint.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "checkpoint/json.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

namespace fs = std::filesystem;

// A dangling link counts, so that opening it gives the true cause.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

// The test is on the name alone: in the hub's cache, every file is a link to a place outside its folder.
bool stays_inside_folder(const std::string& name) {
  constexpr std::size_t kMaxLength = 255;
  if (name.empty() || name.size() > kMaxLength) return false;
  const fs::path path(name);
  return std::ranges::none_of(name, [](unsigned char letter) { return letter < ' '; }) &&
         path.is_relative() && std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& folder) {
  const fs::path single = folder / "model.safetensors";
  const fs::path index = folder / "model.safetensors.index.json";
  if (is_listed(single)) {
    add(single);
  } else if (is_listed(index)) {
    open_shards(index);
  } else {
    refuse(
        "{} has neither model.safetensors nor model.safetensors.index.json; other formats are not supported",
        folder.string());
  }
  // exllamav3 keeps an n-gram table in a file of its own, which the index need not list.
  const fs::path table = folder / "ngram_embedding.safetensors";
  const auto is_table = [&](const SafetensorsFile& file) {
    return file.path().lexically_normal() == table.lexically_normal();
  };
  if (is_listed(table) && std::ranges::none_of(files_, is_table)) add(table);
  tensors_ = untaken_;
}

Checkpoint::Checkpoint(NamedTensors tensors) : tensors_(std::move(tensors)), untaken_(tensors_) {
  for (const auto& [name, view] : tensors_) total_bytes_ += view.span_bytes();
}

void Checkpoint::open_shards(const fs::path& index) {
  const Json weight_map = std::move(read_json_object(index)["weight_map"]);
  if (!weight_map.is_object() || weight_map.empty()) refuse("{} has no weight_map", index.string());
  std::map<std::string, std::vector<std::string>> names_by_shard;
  for (const auto& [name, shard] : weight_map.get_ref<const Json::object_t&>()) {
    if (!shard.is_string() || !stays_inside_folder(shard.get<std::string>())) {
      refuse("{} names {}, which is not a file inside the model's folder", index.string(), brief(shard));
    }
    names_by_shard[shard.get<std::string>()].push_back(name);
  }
  for (const auto& [shard, names] : names_by_shard) {
    add(index.parent_path() / shard);
    for (const std::string& name : names) {
      if (files_.back().contains(name)) continue;
      refuse("{} puts tensor {} in {}, which lacks it", index.string(), brief(name), shard);
    }
  }
}

void Checkpoint::add(const fs::path& file) {
  for (const auto& [name, view] : files_.emplace_back(file, SafetensorsFile::Misaligned::leave).tensors()) {
    if (!untaken_.emplace(name, view).second) {
      refuse("tensor {} is in {} and in another shard", brief(name), file.string());
    }
    total_bytes_ += view.span_bytes();
  }
}

NamedTensors::const_iterator Checkpoint::find(std::string_view name) const {
  const auto found = untaken_.find(name);
  if (found == untaken_.end()) refuse("the checkpoint has no tensor {}", name);
  return found;
}

TensorView Checkpoint::remove(std::string_view name) {
  const auto found = find(name);
  const TensorView view = found->second;
  untaken_.erase(found);
  taken_bytes_ += view.span_bytes();
  return view;
}

TensorView Checkpoint::aligned(const TensorView& view) {
  if (is_aligned(view)) return view;
  realigned_.push_back(Tensor::copy_of(view, Device::cpu()));
  evict(view);
  return realigned_.back();
}

std::optional<TensorView> Checkpoint::take_if_present(std::string_view name) {
  if (!holds(name)) return std::nullopt;
  return remove(name);
}

TensorView Checkpoint::take(std::string_view name, const Dims& shape, std::span<const DType> dtypes) {
  return aligned(take_unaligned(name, shape, dtypes));
}

TensorView Checkpoint::take_unaligned(std::string_view name, const Dims& shape,
                                      std::span<const DType> dtypes) {
  const TensorView view = remove(name);
  if (std::ranges::find(dtypes, view.dtype) == dtypes.end()) {
    std::string supported;
    for (const DType dtype : dtypes)
      supported.append(supported.empty() ? "" : " or ").append(to_string(dtype));
    refuse("tensor {} is {}, but must be {}", name, to_string(view.dtype), supported);
  }
  if (view.shape != shape) {
    refuse("tensor {} has shape {}, but config.json implies {}", name, to_string(view.shape),
           to_string(shape));
  }
  return view;
}

void Checkpoint::refuse_untaken() const {
  if (untaken_.empty()) return;
  refuse("the checkpoint has tensors that its architecture does not use: {}{}",
         brief(untaken_.begin()->first),
         untaken_.size() > 1 ? fmt::format(" and {} more", untaken_.size() - 1) : "");
}

void Checkpoint::evict(const TensorView& tensor) const {
  for (const SafetensorsFile& file : files_) file.evict(tensor);
}

void Checkpoint::evict_all() const {
  for (const SafetensorsFile& file : files_) file.evict_all();
}

void Checkpoint::refuse_changed_files() const {
  for (const SafetensorsFile& file : files_) file.refuse_changed();
}

}  // namespace samebits
