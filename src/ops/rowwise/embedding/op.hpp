#pragma once

#include <span>

#include "core/variant.hpp"
#include "samebits/embedding.hpp"

namespace samebits {

std::span<const Variant<Embedding>> embedding_kernels();

}  // namespace samebits
