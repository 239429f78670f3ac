#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace samebits::testing {

// The safetensors files in tests/data/FOLDER whose names start with `prefix`, and any further ones in
// $SAMEBITS_VECTORS/FOLDER. Throws if a folder is missing, or if there is no such file.
std::vector<std::filesystem::path> vector_files(const std::string& folder, const std::string& prefix);

}  // namespace samebits::testing
