#include "engine/sequence.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include "numerics/formats.hpp"

namespace samebits {

Sequence::Sequence(RequestId id, Request request, std::int64_t context_limit)
    : id_(id),
      request_(std::move(request)),
      tokens_(request_.prompt),
      prompt_length_(std::ssize(tokens_)),
      longest_(longest(request_, context_limit)) {
  tokens_.insert(tokens_.end(), request_.forced.begin(), request_.forced.end());
}

std::int64_t Sequence::longest(const Request& request, std::int64_t context_limit) {
  return std::min(std::ssize(request.prompt) - 1 + std::min(request.max_tokens, context_limit),
                  context_limit);
}

Piece Sequence::unseen(const Reach& reach, std::int64_t known, const std::vector<Token>& drafts) const {
  const auto token_at = [&](std::int64_t position) {
    return position < 0 ? -1 : (position < known ? tokens_[position] : drafts[position - known]);
  };
  Piece piece{.position = reach.cached,
              .pages = residence.pages,
              .sampling = request_.sampling,
              .before = {token_at(reach.cached - 1), token_at(reach.cached - 2)},
              .state = residence.state,
              .settled_before = reach.settled,
              .settled_after = known};
  while (piece.end() < known + std::ssize(drafts)) piece.tokens.push_back(token_at(piece.end()));
  return piece;
}

Piece Sequence::piece(std::int64_t count, const std::vector<Token>& drafts) const {
  Piece piece = unseen(residence.model, residence.model.cached + count, drafts);
  for (std::int64_t position = next_output(); position < piece.end(); ++position)
    piece.outputs.push_back(position + 1 < std::ssize(tokens_) ? tokens_[position + 1] : -1);
  return piece;
}

std::vector<Token> Sequence::accept(const Piece& piece, const PassResults& results, std::int64_t layers) {
  const std::int64_t before = std::ssize(completion_.tokens);
  residence.model = {piece.settled_after, piece.settled_after};
  completion_.drafted_tokens += piece.end() - residence.model.cached;
  for (std::int64_t output = 0; output < std::ssize(piece.outputs) && !finish_; ++output) {
    if (next_output() == residence.model.cached) {  // This row's input was a draft.
      if (piece.tokens[residence.model.cached - piece.position] != tokens_.back()) break;
      ++residence.model.cached;
      ++completion_.accepted_tokens;
    }
    append(results.ids.as<Token>()[output], results.logprobs.as<float>() + 2 * output);
  }
  residence.drafter.cached = std::min(residence.drafter.cached, residence.model.cached);
  record(piece, results, layers);

  if (std::ssize(completion_.tokens) > before) {
    const double seconds = std::chrono::duration<double>(Clock::now() - submitted_).count();
    if (before == 0) completion_.prompt_seconds = seconds;
    completion_.decode_seconds = seconds - completion_.prompt_seconds;
  }
  return {completion_.tokens.begin() + before, completion_.tokens.end()};
}

void Sequence::append(Token chosen, const float* logprobs) {
  const bool is_forced = completion_.tokens.size() < request_.forced.size();
  if (is_forced) {
    completion_.choices.push_back(chosen);
  } else if (is_nan(logprobs[0])) {
    finish_ = Finish::invalid_logits;
    return;
  } else {
    tokens_.push_back(chosen);
  }
  completion_.tokens.push_back(tokens_[next_output() + 1]);
  completion_.logprobs.push_back(logprobs[0]);
  completion_.sampled_logprobs.push_back(logprobs[1]);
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

Completion Sequence::take_completion() {
  completion_.finish = finish_.value_or(Finish::cancelled);
  if (request_.hash_logits) completion_.logits_sha256 = hash_.digest();
  return std::move(completion_);
}

}  // namespace samebits
