#pragma once

#include <filesystem>
#include <string_view>

#include "checkpoint/stored_tensor.hpp"

namespace samebits {

// As a header spells it: "BF16".
std::string_view safetensors_name(DType dtype);

// Reads a safetensors file's header, and checks all of it against the file's size. Throws InvalidArgument,
// naming the file and the cause.
StoredTensors open_safetensors(const std::filesystem::path& path);

// One of the tensors of the file at `path`. Refuses a name that it lacks.
const StoredTensor& tensor_in(const StoredTensors& tensors, std::string_view name,
                              const std::filesystem::path& path);

}  // namespace samebits
