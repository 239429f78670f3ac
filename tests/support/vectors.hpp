#pragma once

#include <filesystem>
#include <string>
#include <vector>

#define SKIP_WITHOUT_FURTHER_VECTORS() \
  if (samebits::testing::further_vectors().empty()) GTEST_SKIP() << "SAMEBITS_VECTORS is not set"

namespace samebits::testing {

// $SAMEBITS_VECTORS, which holds the vectors that are too large for the repository. Empty if it is not set.
std::filesystem::path further_vectors();

// The safetensors files in tests/data/FOLDER whose names start with `prefix`, and any further ones in
// $SAMEBITS_VECTORS/FOLDER. Throws if a folder is missing, or if there is no such file.
std::vector<std::filesystem::path> vector_files(const std::string& folder, const std::string& prefix);

}  // namespace samebits::testing
