#include "checkpoint/checkpoint.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"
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

// The names of the tensors in each.
std::map<std::string, std::vector<std::string>> read_shards(const fs::path& index) {
  const Json weight_map = std::move(read_json_object(index)["weight_map"]);
  if (!weight_map.is_object() || weight_map.empty()) refuse("{} has no weight_map", index.string());
  std::map<std::string, std::vector<std::string>> names_by_shard;
  for (const auto& [name, shard] : weight_map.get_ref<const Json::object_t&>()) {
    if (!shard.is_string() || !stays_inside_folder(shard.get<std::string>())) {
      refuse("{} names {}, which is not a file inside the model's folder", index.string(), brief(shard));
    }
    names_by_shard[shard.get<std::string>()].push_back(name);
  }
  return names_by_shard;
}

}  // namespace

std::vector<std::string> shard_names(const fs::path& index) {
  std::vector<std::string> names;
  for (const auto& [shard, tensors] : read_shards(index)) names.push_back(shard);
  return names;
}

StoredTensors open_checkpoint(const fs::path& folder) {
  const fs::path index = folder / "model.safetensors.index.json";
  std::map<std::string, std::vector<std::string>> shards;
  if (const char* single = "model.safetensors"; is_listed(folder / single)) {
    shards[single];
  } else if (is_listed(index)) {
    shards = read_shards(index);
  } else {
    refuse(
        "{} has neither model.safetensors nor model.safetensors.index.json; other formats are not supported",
        folder.string());
  }
  // exllamav3 keeps an n-gram table in a file of its own, which the index need not list.
  if (const char* table = "ngram_embedding.safetensors"; is_listed(folder / table)) shards[table];

  StoredTensors all;
  for (const auto& [shard, names] : shards) {
    StoredTensors tensors = open_safetensors(folder / shard);
    const auto lacking =
        std::ranges::find_if(names, [&](const std::string& name) { return !tensors.contains(name); });
    if (lacking != names.end())
      refuse("{} puts tensor {} in {}, which lacks it", index.string(), brief(*lacking), shard);
    all.merge(tensors);
    if (!tensors.empty())
      refuse("tensor {} is in {} and in another shard", brief(tensors.begin()->first),
             (folder / shard).string());
  }
  return all;
}

std::set<const File*> files_of(const StoredTensors& tensors) {
  std::set<const File*> files;
  for (const auto& [name, tensor] : tensors) files.insert(tensor.file());
  files.erase(nullptr);
  return files;
}

const StoredTensor& CheckpointReader::peek(std::string_view name) const {
  if (!holds(name)) refuse("the checkpoint has no tensor {}", name);
  return tensors_.find(name)->second;
}

const StoredTensor& CheckpointReader::take(std::string_view name, const Dims& shape,
                                           std::span<const DType> dtypes) {
  const StoredTensor& tensor = peek(name);
  if (std::ranges::find(dtypes, tensor.dtype()) == dtypes.end()) {
    std::string supported;
    for (const DType dtype : dtypes)
      supported.append(supported.empty() ? "" : " or ").append(to_string(dtype));
    refuse("tensor {} is {}, but must be {}", name, to_string(tensor.dtype()), supported);
  }
  if (tensor.shape() != shape) {
    refuse("tensor {} has shape {}, but config.json implies {}", name, to_string(tensor.shape()),
           to_string(shape));
  }
  skip(name);
  return tensor;
}

void CheckpointReader::skip(std::string_view name) {
  const auto found = tensors_.find(name);
  if (found != tensors_.end() && taken_.insert(found->first).second) taken_bytes_ += found->second.bytes();
}

std::vector<std::string> CheckpointReader::untaken(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto next = tensors_.lower_bound(prefix); next != tensors_.end() && next->first.starts_with(prefix);
       ++next) {
    if (!taken_.contains(next->first)) names.push_back(next->first);
  }
  return names;
}

void CheckpointReader::finish() const {
  for (const File* file : files_of(tensors_)) file->refuse_changed();
  const std::vector<std::string> names = untaken();
  if (names.empty()) return;
  refuse("the checkpoint has tensors that its architecture does not use: {}{}", brief(names.front()),
         names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : "");
}

}  // namespace samebits
