#include "samebits/model.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/gpu.hpp"
#include "core/refuse.hpp"
#include "engine/runner.hpp"
#include "engine/weights_hash.hpp"
#include "models/decoder.hpp"

namespace samebits {
namespace {

using Clock = std::chrono::steady_clock;

// Logits are far wider than activations, so a long chunk's are made in pieces.
constexpr std::int64_t kMaxLogitRows = 256;

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

void check_input(const DecoderConfig& config, std::span<const Token> tokens, const RunOptions& options) {
  if (options.chunk < 1) refuse("chunk must be at least 1, not {}", options.chunk);
  if (tokens.empty()) refuse("the input has no tokens");
  if (std::ssize(tokens) > config.rope.positions) {
    refuse("the input has {} tokens, but the model's context limit is {}", tokens.size(),
           config.rope.positions);
  }
  for (std::size_t position = 0; position < tokens.size(); ++position) {
    if (tokens[position] >= 0 && tokens[position] < config.vocabulary) continue;
    refuse("token {} at position {} is outside the vocabulary of {}", tokens[position], position,
           config.vocabulary);
  }
}

// Calls body(first, count) on consecutive pieces of [0, total).
template <class Body>
void in_pieces(std::int64_t total, std::int64_t piece, const Body& body) {
  for (std::int64_t first = 0; first < total; first += piece) body(first, std::min(piece, total - first));
}

std::shared_ptr<Decoder> load(const std::filesystem::path& folder, const LoadOptions& options) {
  require_usable(options.device);
  return std::make_shared<Decoder>(folder, options);
}

}  // namespace

Model::Model(const std::filesystem::path& folder, const LoadOptions& options)
    : Model(load(folder, options)) {}

Model::Model(std::shared_ptr<Decoder> decoder)
    : decoder_(std::move(decoder)), hash_(std::make_shared<WeightsHash>()) {}

void Model::check_config(const std::filesystem::path& folder) { read_decoder_config(folder); }

ModelInfo Model::info() const {
  const DecoderConfig& config = decoder_->config();
  return {.architecture = config.architecture,
          .device = decoder_->device(),
          .dtype = decoder_->dtype(),
          .fp8 = decoder_->has_fp8_weights(),
          .exl3 = config.quantization.exl3,
          .vocabulary = config.vocabulary,
          .context_limit = config.rope.positions,
          .layers = config.layers,
          .sparse_layers = config.sparse_layers(),
          .experts_per_token = config.mixture.experts_per_token};
}

std::string Model::weights_sha256() const { return hash_->of(*decoder_); }

void Model::update_weights(const Weights& tensors) { decoder_->update(tensors); }

void Model::update_weights(std::string_view name, const TensorView& tensor) {
  decoder_->update({{std::string(name), tensor}});
}

void Model::update_weights(const std::filesystem::path& folder) {
  Checkpoint checkpoint(folder);
  decoder_->update(checkpoint.tensors(), [&](const TensorView& part) { checkpoint.evict(part); });
  checkpoint.evict_all();
  hash_->follow(*decoder_, std::move(checkpoint));
}

void Model::check_weights(const Weights& tensors) const { decoder_->plan_update(tensors); }

RunReport Model::logits(std::span<const Token> tokens, const std::function<void(const TensorView&)>& on_rows,
                        const RunOptions& options) const {
  check_input(decoder_->config(), tokens, options);
  const std::int64_t length = std::ssize(tokens);
  const std::int64_t chunk = std::min(options.chunk, length);
  Runner runner(*decoder_, {.tokens = length, .chunk = chunk, .logit_rows = std::min(chunk, kMaxLogitRows)},
                options.poll);
  in_pieces(length, chunk, [&](std::int64_t position, std::int64_t count) {
    const TensorView hidden = runner.append(tokens.subspan(position, count));
    in_pieces(count, kMaxLogitRows, [&](std::int64_t first, std::int64_t rows) {
      const TensorView piece = runner.logits(hidden.slice(0, first, rows));
      if (on_rows) on_rows(piece);
    });
  });
  return runner.finish();
}

Generation Model::generate(std::span<const Token> prompt, const GenerateOptions& settings,
                           const RunOptions& options) const {
  check_input(decoder_->config(), prompt, options);
  if (settings.max_tokens < 1) refuse("max_tokens must be at least 1, not {}", settings.max_tokens);
  const std::int64_t length = std::ssize(prompt);
  const std::int64_t chunk = std::min(options.chunk, length);
  // The last token is chosen but never fed back, so it needs no place in the context.
  const std::int64_t limit = std::min(settings.max_tokens, decoder_->config().rope.positions - length + 1);

  const Clock::time_point start = Clock::now();
  Runner runner(*decoder_, {.tokens = length + limit - 1, .chunk = chunk, .logit_rows = 1}, options.poll);
  TensorView hidden;
  in_pieces(length, chunk, [&](std::int64_t position, std::int64_t count) {
    hidden = runner.append(prompt.subspan(position, count)).slice(0, count - 1, 1);
  });
  Token token = runner.choose(hidden);
  const Clock::time_point first_token = Clock::now();

  Generation result{.finish = limit < settings.max_tokens ? Finish::context_limit : Finish::max_tokens};
  while (true) {
    result.tokens.push_back(token);
    if (settings.on_token) settings.on_token(token);
    if (std::ranges::find(settings.stop_tokens, token) != settings.stop_tokens.end()) {
      result.finish = Finish::stop_token;
      break;
    }
    if (std::ssize(result.tokens) == limit) break;
    token = runner.choose(runner.append({&token, 1}));
  }
  result.prompt_seconds = seconds_between(start, first_token);
  result.decode_seconds = seconds_between(first_token, Clock::now());
  result.report = runner.finish();
  return result;
}

}  // namespace samebits
