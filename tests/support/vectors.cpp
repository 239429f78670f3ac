#include "support/vectors.hpp"

#include <cstdlib>
#include <stdexcept>

#include "support/tensors.hpp"

namespace samebits::testing {

std::filesystem::path further_vectors() {
  const char* root = std::getenv("SAMEBITS_VECTORS");  // NOLINT(concurrency-mt-unsafe)
  return root == nullptr ? "" : root;
}

std::vector<std::filesystem::path> vector_files(const std::string& folder, const std::string& prefix) {
  namespace fs = std::filesystem;
  std::vector<fs::path> files;
  const auto add_from = [&](const fs::path& directory, bool further) {
    for (const fs::path& path : fs::directory_iterator(directory)) {
      if (path.extension() != ".safetensors" || !path.filename().string().starts_with(prefix)) continue;
      if (!further || !fs::exists(data_path(folder) / path.filename())) files.push_back(path);
    }
  };
  add_from(data_path(folder), false);
  if (!further_vectors().empty()) add_from(further_vectors() / folder, true);
  if (files.empty()) throw std::runtime_error("no vectors match " + folder + "/" + prefix + "*");
  return files;
}

}  // namespace samebits::testing
