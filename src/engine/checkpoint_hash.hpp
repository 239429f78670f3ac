#pragma once

#include <string>

#include "checkpoint/stored_tensor.hpp"

namespace samebits {

// As docs/models.md defines it. Receipts store it, so it must never change.
std::string checkpoint_sha256(const StoredTensors& checkpoint);

}  // namespace samebits
