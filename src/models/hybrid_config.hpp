// The options that only hybrid models have. `decoder` already has its sizes, heads and RoPE.
#pragma once

#include <vector>

#include "checkpoint/config.hpp"
#include "models/decoder_config.hpp"

namespace samebits {

// Which layers are delta nets, and their sizes. layer_types may call the others any of `attention_names`.
void take_hybrid_layers(Config& config, DecoderConfig& decoder, const std::vector<Json>& attention_names);

void take_indexer(Config& config, DecoderConfig& decoder);
void take_hyper_connections(Config& config, DecoderConfig& decoder);
void take_ngrams(Config& config, DecoderConfig& decoder);

}  // namespace samebits
