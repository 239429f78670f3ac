// What an engine hooks into its passes.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "layers/decoder.hpp"
#include "samebits/model.hpp"

namespace samebits {

std::unique_ptr<Hook> polling(std::function<void()> poll);

// Copies the residual after each layer to `trace`, f32 [rows, layers * its width].
std::unique_ptr<Hook> tracing(const TensorView& trace);

// Any fault but none, for passes of up to `rows`. Its buffers lie in `storage`.
std::unique_ptr<Hook> planting(PlantedFault fault, const Decoder& decoder, Storage& storage,
                               std::int64_t rows);

}  // namespace samebits
