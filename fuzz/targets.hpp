// What scripts/fuzz runs, and the tests replay: each C++ parser, with the properties of what it accepts.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/tuning_table.hpp"
#include "models/architecture.hpp"
#include "samebits/error.hpp"

namespace samebits::fuzz {

namespace fs = std::filesystem;

inline void require(bool holds, const std::string& property) {
  if (!holds) throw std::logic_error("it is not true that " + property);
}

// Kept from one input to the next, since making it takes longer than parsing.
class Folder {
 public:
  explicit Folder(const std::string& name)
      : path_(fs::temp_directory_path() / ("samebits-fuzz-" + name + "-" + std::to_string(getpid()))) {
    fs::create_directories(path_);
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] const fs::path& path() const { return path_; }
  void write(const char* name, std::string_view content) const {
    std::ofstream(path_ / name, std::ios::binary) << content;
  }

 private:
  fs::path path_;
};

// A first line that starts like a header is given its length, which mutations would rarely keep right.
inline std::string safetensors_file(std::string_view input) {
  if (!input.starts_with('{')) return std::string(input);
  const std::uint64_t length = std::min(input.find('\n'), input.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(input);
}

inline void parse_safetensors(std::string_view input) {
  static const Folder folder("safetensors");
  const std::string content = safetensors_file(input);
  folder.write("model.safetensors", content);
  std::size_t total = 0;
  for (const auto& [name, stored] : open_safetensors(folder.path() / "model.safetensors")) {
    const Tensor tensor = stored.read();
    const std::string_view bytes(tensor.as<char>(), stored.bytes());
    require(content.find(bytes) != std::string::npos, "a tensor's bytes are the file's");
    total += bytes.size();
  }
  require(total <= content.size(), "the tensors fit in the file");
}

inline void parse_shard_index(std::string_view input) {
  static const Folder folder("shard_index");
  folder.write("a", safetensors_file(R"({"x":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}})"));
  folder.write("b", safetensors_file(R"({"y":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}})"));
  folder.write("model.safetensors.index.json", input);
  const StoredTensors checkpoint = open_checkpoint(folder.path());
  require(checkpoint.contains("x") || checkpoint.contains("y"), "a shard was read");
}

inline void parse_config(std::string_view input) {
  static const Folder folder("config");
  folder.write("config.json", input);
  const Json meaning = read_model_config_in(folder.path()).meaning;
  const auto size = [&](const char* key) { return meaning.value(key, std::int64_t{0}); };
  const auto count = [&](const char* key) { return std::ssize(meaning.value(key, Json::array())); };
  const std::int64_t layers = size("num_hidden_layers");
  require(size("num_attention_heads") % size("num_key_value_heads") == 0, "the heads form groups");
  require(count("linear_attention_layers") <= layers, "the delta nets are among the layers");
  const bool is_all_sparse =
      meaning.contains("sparse_layers") ? count("sparse_layers") == layers : size("num_experts") > 0;
  require(size("intermediate_size") > 0 || is_all_sparse, "a dense layer has a width");
  require(size("num_experts_per_tok") <= size("num_experts"), "a token's experts exist");
  const std::int64_t rotary_size = meaning.value("rotary_dim", size("head_dim"));
  require(rotary_size > 0 && rotary_size <= size("head_dim"), "RoPE fits a head");
  require(std::isnormal(meaning["rms_norm_eps"].get<float>()), "epsilon is positive in f32");
}

inline void parse_tuning_table(std::string_view input) {
  const TuningTable table = TuningTable::parse(input, "table");
  const std::string text = table.text();
  const TuningKey key{.op = "gemm", .rows = 7, .sizes = {{{"n", 100}, {"k", 100}}}};
  const auto any = [](std::string_view /*variant*/) { return true; };
  require(!table.has_shape(key) || !table.find_nearest(key, any).empty(), "a shape has a nearest entry");
  try {
    require(TuningTable::parse(text, "its text").text() == text, "a table's text gives the same table");
  } catch (const InvalidArgument& refusal) {
    require(false, std::string("a table's text is read: ") + refusal.what());
  }
}

struct Target {
  std::string_view name;  // Also that of its folder in seeds/.
  void (*parse)(std::string_view input);
};

// False for a refusal in one short line. Any other failure, or a broken property, is thrown.
inline bool accepts(const Target& target, std::string_view input) {
  constexpr std::size_t kLongestRefusal = 1000;
  try {
    target.parse(input);
    return true;
  } catch (const InvalidArgument& refusal) {
    const std::string line = refusal.what();
    const auto is_control = [](unsigned char letter) { return letter < ' '; };
    require(line.size() <= kLongestRefusal && std::ranges::none_of(line, is_control),
            "this is one short line: " + line);
    return false;
  }
}

inline constexpr std::array<Target, 4> kTargets{{{"safetensors", parse_safetensors},
                                                 {"shard_index", parse_shard_index},
                                                 {"config", parse_config},
                                                 {"tuning_table", parse_tuning_table}}};

}  // namespace samebits::fuzz
