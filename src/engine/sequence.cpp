#include "engine/sequence.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include "numerics/formats.hpp"

namespace samebits {
namespace {

void add_top_tokens(const PassResults& draw, int count, std::vector<TopTokens>& lists) {
  if (count == 0) return;
  TopTokens& list = lists.emplace_back();
  for (int place = 0; place < count && draw.top_ids.as<Token>()[place] >= 0; ++place)
    list.emplace_back(draw.top_ids.as<Token>()[place], draw.top_logprobs.as<float>()[place]);
}

// Of a list that has an entry for each token, or none.
template <class T>
std::vector<T> last_of(const std::vector<T>& list, std::int64_t count) {
  return {list.end() - std::min(count, std::ssize(list)), list.end()};
}

}  // namespace

Sequence::Sequence(RequestId id, Request request, std::int64_t context_limit)
    : id_(id),
      request_(std::move(request)),
      tokens_(request_.prompt),
      prompt_length_(std::ssize(tokens_)),
      longest_(longest(request_, context_limit)),
      edits_(request_.sampling, request_.prompt) {
  tokens_.insert(tokens_.end(), request_.forced.begin(), request_.forced.end());
}

std::int64_t Sequence::longest(const Request& request, std::int64_t context_limit) {
  return std::min(std::ssize(request.prompt) - 1 + std::min(request.max_tokens, context_limit),
                  context_limit);
}

Piece Sequence::unseen(const Reach& reach, std::int64_t known, const std::vector<Token>& drafts) const {
  const auto token_at = [&](std::int64_t position) {
    if (position >= known) return drafts[position - known];
    return position >= 0 && position < std::ssize(tokens_) ? tokens_[position] : -1;
  };
  Piece piece{.drawn_by = residence.anticipated.drawn_by,
              .position = reach.cached,
              .pages = residence.pages,
              .sampling = &request_.sampling,
              .before = {token_at(reach.cached - 1), token_at(reach.cached - 2)},
              .state = residence.state,
              .settled_before = reach.settled,
              .settled_after = residence.saving.value_or(std::min(known, unmasked()))};
  while (piece.end() < known + std::ssize(drafts)) piece.tokens.push_back(token_at(piece.end()));
  return piece;
}

Piece Sequence::piece(std::int64_t count, const std::vector<Token>& drafts) const {
  Piece piece = unseen(residence.model, residence.model.cached + count, drafts);
  for (std::int64_t position = next_output(); position < piece.end(); ++position)
    piece.outputs.push_back(position + 1 < std::ssize(tokens_) ? tokens_[position + 1] : -1);
  return piece;
}

std::int64_t Sequence::unmasked() const {
  return request_.masks ? prompt_length_ - 1 + std::ssize(completion_.tokens) + std::ssize(masks_) : longest_;
}

void Sequence::collect_masks(const Ranks& ranks) {
  if (!request_.masks) return;
  std::vector<TokenMasks::Mask> arrived = request_.masks->take();
  arrived.resize(ranks.of_first(arrived.size()));
  for (TokenMasks::Mask& mask : arrived) {
    ranks.take_from_first(mask);
    masks_.push_back(std::move(mask));
    is_late_ = false;
  }
}

void Sequence::add_extras(const Piece& piece, std::int64_t first_output,
                          std::vector<ExtraDraw>& extras) const {
  const Sampling& sampling = request_.sampling;
  const bool adjusts = request_.masks || edits_.apply() || (sampling.min_p > 0 && sampling.temperature > 0);
  if (piece.outputs.empty() || (!adjusts && request_.top_logprobs == 0)) return;
  TokenEdits edits = edits_;
  std::size_t ahead = 0;  // Of the completion's next token.
  for (std::int64_t position = next_output(); position < std::min(piece.end(), unmasked()); ++position) {
    const std::int64_t output = position - next_output();
    ExtraDraw extra{.output = first_output + output, .top_tokens = request_.top_logprobs};
    if (adjusts && position >= prompt_length_ - 1) {
      if (ahead > 0) edits.count(piece.tokens[position - piece.position]);
      extra.adjustment = {.sampling = &sampling,
                          .position = position + 1,
                          .forced = piece.outputs[output],
                          .edits = edits.list(),
                          .mask = request_.masks ? &masks_[ahead] : nullptr};
      ++ahead;
    }
    if (extra.adjustment || extra.top_tokens > 0) extras.push_back(std::move(extra));
  }
}

void Sequence::anticipate(const Piece& piece, std::int64_t first_output) {
  const std::int64_t outputs = std::ssize(piece.outputs);
  const bool draws = outputs > 0 && piece.outputs.back() < 0;
  residence.model = {piece.end(), piece.settled_after};
  residence.anticipated = {outputs, draws ? first_output + outputs - 1 : -1};
  if (completion_.tokens.empty()) first_token_ = Clock::now();
}

std::int64_t Sequence::accept(const Piece& piece, const PassResults& results, std::int64_t layers) {
  const std::int64_t before = std::ssize(completion_.tokens);
  residence.anticipated = {};
  residence.model = {std::min(piece.end(), std::ssize(tokens_)), piece.settled_after};
  const std::int64_t drafted = piece.end() - residence.model.cached;
  const std::int64_t accepted_before = completion_.accepted_tokens;
  completion_.drafted_tokens += drafted;
  for (std::int64_t output = 0; output < std::ssize(piece.outputs) && !finish_; ++output) {
    if (next_output() == unmasked()) {
      residence.model.cached = next_output();
      is_late_ = true;
      break;
    }
    if (next_output() == residence.model.cached) {  // This row's input was a draft.
      if (piece.tokens[residence.model.cached - piece.position] != tokens_.back()) break;
      ++residence.model.cached;
      ++completion_.accepted_tokens;
    }
    const PassResults draw = results.part(0, 0, output, 1);
    if (next_output() < prompt_length_ - 1) {
      append_to_prompt(draw);
    } else {
      append(draw);
    }
  }
  acceptance.note(drafted, completion_.accepted_tokens - accepted_before);
  residence.drafter.cached = std::min(residence.drafter.cached, residence.model.cached);
  record(piece, results, layers);

  if (std::ssize(completion_.tokens) > before) {
    const Clock::time_point now = Clock::now();
    if (before == 0) first_token_ = now;
    completion_.prompt_seconds = std::chrono::duration<double>(first_token_ - submitted_).count();
    completion_.decode_seconds = std::chrono::duration<double>(now - first_token_).count();
  }
  return std::ssize(completion_.tokens) - before;
}

void Sequence::append_to_prompt(const PassResults& draw) {
  completion_.prompt_logprobs.push_back(draw.logprobs.as<float>()[0]);
  add_top_tokens(draw, request_.top_logprobs, completion_.prompt_top_logprobs);
}

void Sequence::append(const PassResults& draw) {
  const Token chosen = *draw.ids.as<Token>();
  const float* logprobs = draw.logprobs.as<float>();
  const bool is_forced = completion_.tokens.size() < request_.forced.size();
  if (is_forced) {
    completion_.choices.push_back(chosen);
  } else if (is_nan(logprobs[0]) || is_nan(logprobs[1])) {
    finish_ = Finish::invalid_logits;
    return;
  } else {
    tokens_.push_back(chosen);
  }
  completion_.tokens.push_back(tokens_[next_output() + 1]);
  completion_.logprobs.push_back(logprobs[0]);
  completion_.sampled_logprobs.push_back(logprobs[1]);
  add_top_tokens(draw, request_.top_logprobs, completion_.top_logprobs);
  edits_.count(completion_.tokens.back());
  if (request_.masks) masks_.pop_front();
  if (!is_forced && std::ranges::find(request_.stop_tokens, chosen) != request_.stop_tokens.end()) {
    finish_ = Finish::stop_token;
  } else if (std::ssize(completion_.tokens) == request_.max_tokens) {
    finish_ = Finish::max_tokens;
  } else if (next_output() == longest_) {
    finish_ = Finish::context_limit;
  }
}

void Sequence::record(const Piece& piece, const PassResults& results, std::int64_t layers) {
  const std::int64_t layer_bytes = results.trace.shape[1] / layers * static_cast<std::int64_t>(sizeof(float));
  for (std::int64_t position = std::max(recorded_, piece.position); position < residence.model.cached;
       ++position) {
    const std::int64_t row = position - piece.position;
    const auto append_row = [row](const TensorView& rows, std::vector<std::int32_t>& list) {
      const auto* ids = rows.as<std::int32_t>() + row * rows.shape[1];
      list.insert(list.end(), ids, ids + rows.shape[1]);
    };
    if (request_.record_experts) append_row(results.experts, completion_.experts);
    if (request_.record_blocks) append_row(results.blocks, completion_.blocks);
    if (layer_bytes == 0) continue;
    completion_.layer_hashes.resize(position * layers);
    for (std::int64_t layer = 0; layer < layers; ++layer) {
      const std::string_view residual(results.trace.as<char>() + (row * layers + layer) * layer_bytes,
                                      layer_bytes);
      completion_.layer_hashes.push_back(std::hash<std::string_view>()(residual) | 1);
    }
  }
  recorded_ = std::max(recorded_, residence.model.cached);
}

void Sequence::hash(std::span<const Logits> all) {
  for (std::int64_t row = 0;; ++row) {
    std::vector<Sequence*> sequences;
    std::vector<Sha256::Addition> additions;
    for (const auto& [sequence, rows] : all) {
      if (!sequence->request_.hash_logits || row >= rows.shape[0]) continue;
      const TensorView values = rows.slice(0, row, 1);
      sequences.push_back(sequence);
      additions.push_back({&sequence->hash_, {values.as<std::byte>(), values.span_bytes()}});
    }
    if (sequences.empty()) return;
    Sha256::add_each(additions);
    for (Sequence* sequence : sequences)
      sequence->completion_.running_hashes.push_back(sequence->hash_.digest());
  }
}

void Sequence::note_reuse(std::int64_t positions) {
  if (recorded_ == 0) completion_.reused_tokens = positions;
}

Progress Sequence::take_progress(std::int64_t count) {
  Progress progress{.id = id_,
                    .tokens = last_of(completion_.tokens, count),
                    .logprobs = last_of(completion_.logprobs, count),
                    .sampled_logprobs = last_of(completion_.sampled_logprobs, count),
                    .top_logprobs = last_of(completion_.top_logprobs, count)};
  if (count == std::ssize(completion_.tokens)) {
    progress.prompt_logprobs = completion_.prompt_logprobs;
    progress.prompt_top_logprobs = completion_.prompt_top_logprobs;
  }
  if (has_ended()) progress.completion = take_completion();
  return progress;
}

Completion Sequence::take_completion() {
  completion_.prompt_tokens = prompt_length_;
  completion_.positions = recorded_;
  completion_.finish = finish_.value_or(Finish::cancelled);
  if (request_.hash_logits) completion_.logits_sha256 = hash_.digest();
  return std::move(completion_);
}

}  // namespace samebits
