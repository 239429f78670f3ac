#include "engine/checks.hpp"

#include <cmath>
#include <limits>
#include <string_view>

#include "core/numerics_version.hpp"
#include "core/refuse.hpp"

namespace samebits {
namespace {

void check_range(std::string_view name, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value < least || value > most) refuse("{} must be from {} to {}, not {}", name, least, most, value);
}

void check_number(std::string_view name, float value, float least, float most) {
  if (std::isnan(value) || value < least || value > most)
    refuse("{} must be from {} to {}, not {}", name, least, most, value);
}

void check_sampling(const Sampling& sampling, std::int64_t vocabulary) {
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0)
    refuse("temperature must be finite and not negative, not {}", sampling.temperature);
  if (sampling.top_k < 0) refuse("top_k must not be negative, not {}", sampling.top_k);
  if (std::isnan(sampling.top_p) || sampling.top_p <= 0 || sampling.top_p > 1)
    refuse("top_p must be above 0 and at most 1, not {}", sampling.top_p);
  check_number("min_p", sampling.min_p, 0, 1);
  check_number("repetition_penalty", sampling.repetition_penalty, 0.01F, 100);
  check_number("presence_penalty", sampling.presence_penalty, -2, 2);
  check_number("frequency_penalty", sampling.frequency_penalty, -2, 2);
  for (const auto& [token, bias] : sampling.logit_bias) {
    if (token < 0 || token >= vocabulary)
      refuse("logit_bias names token {}, which is outside the vocabulary of {}", token, vocabulary);
    if (bias != -std::numeric_limits<float>::infinity()) check_number("logit_bias", bias, -100, 100);
  }
}

}  // namespace

EngineOptions checked_options(EngineOptions options, Device device) {
  check_numerics_version(options.numerics);
  if (options.max_streams != 0) check_range("max_streams", options.max_streams, 1, 512);
  check_range("chunk", options.chunk, 0, 1 << 24);
  check_range("cache_tokens", options.cache_tokens, 0, 1 << 30);
  check_range("page_size", options.page_size, 16, 4096);
  if (options.page_size % 16 != 0) refuse("page_size must be a multiple of 16, not {}", options.page_size);
  check_range("draft_tokens", options.draft_tokens, options.draft_model || options.draft_head ? 1 : 0, 16);
  if (options.draft_model && options.draft_head) refuse("draft_model and draft_head exclude each other");
  if (options.draft_model && options.draft_model->info().device != device) {
    refuse("the draft model is on {}, but the model is on {}", to_string(options.draft_model->info().device),
           to_string(device));
  }
  if (!std::isfinite(options.max_stall) || options.max_stall < 0)
    refuse("max_stall must be finite and not negative, not {}", options.max_stall);
  options.graphs = options.graphs.value_or(device.is_cuda());
  return options;
}

void check_request(const Request& request, const ModelSizes& sizes) {
  if (request.prompt.empty()) refuse("the input has no tokens");
  if (request.max_tokens < 1) refuse("max_tokens must be at least 1, not {}", request.max_tokens);
  const std::int64_t forced = std::ssize(request.forced);
  if (request.max_tokens < forced)
    refuse("max_tokens is {}, but {} tokens are forced", request.max_tokens, forced);
  // The last token needs no place in the context, unless another is to follow it.
  const std::int64_t given = std::ssize(request.prompt) + forced;
  if (given - (request.max_tokens == forced ? 1 : 0) > sizes.context_limit)
    refuse("the input has {} tokens, but the model's context limit is {}", given, sizes.context_limit);
  std::int64_t position = 0;
  for (const std::vector<Token>* tokens : {&request.prompt, &request.forced}) {
    for (const Token token : *tokens) {
      if (token < 0 || token >= sizes.vocabulary)
        refuse("token {} at position {} is outside the vocabulary of {}", token, position, sizes.vocabulary);
      ++position;
    }
  }
  check_sampling(request.sampling, sizes.vocabulary);
  check_range("top_logprobs", request.top_logprobs, 0, 20);
}

}  // namespace samebits
