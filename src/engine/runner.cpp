#include "engine/runner.hpp"

#include <fmt/core.h>

#include <numeric>
#include <vector>

#include "numerics/formats.hpp"
#include "samebits/error.hpp"
#include "samebits/sampling.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kArraysPerToken = 3;     // ids, positions and slots
constexpr std::int64_t kEntriesPerRequest = 5;  // Two indptr pairs, and the last page's length.

TensorView view_of(std::span<const std::int32_t> values) {
  return TensorView::packed(values.data(), DType::i32, {std::ssize(values)});
}

}  // namespace

Runner::Runner(const Decoder& decoder, const Capacity& capacity, const std::function<void()>& poll)
    : decoder_(decoder),
      execute_(decoder.device(), nullptr, poll),
      cache_(decoder, ceil_div(capacity.tokens, 64), 64),
      storage_(decoder.device()),
      activations_(decoder.make_activations(storage_, capacity.chunk)),
      page_table_(storage_.packed(DType::i32, {ceil_div(capacity.tokens, 64)})),
      indices_(storage_.packed(DType::i32, {kArraysPerToken * capacity.chunk + kEntriesPerRequest})),
      logits_(storage_.aligned_rows(DType::f32, capacity.logit_rows, decoder.config().vocabulary)),
      choice_(storage_.packed(DType::i32, {1})),
      host_logits_(DType::f32, logits_.shape) {
  // The sequence has the cache to itself and takes the pages in order, so a token's slot is its position.
  std::vector<std::int32_t> pages(ceil_div(capacity.tokens, 64));
  std::iota(pages.begin(), pages.end(), 0);
  copy(view_of(pages), page_table_);
}

Batch Runner::upload(std::span<const Token> tokens) {
  const auto rows = static_cast<std::int32_t>(tokens.size());
  std::vector<std::int32_t> positions(rows);
  std::iota(positions.begin(), positions.end(), static_cast<std::int32_t>(length_));
  length_ += rows;
  const auto pages = static_cast<std::int32_t>(ceil_div(length_, std::int64_t{64}));
  const auto last_page_length = static_cast<std::int32_t>(length_ - (pages - 1) * std::int64_t{64});

  // One copy carries all the arrays.
  std::vector<std::int32_t> staged;
  const auto stage = [&](std::span<const std::int32_t> values) {
    const TensorView place = indices_.slice(0, std::ssize(staged), std::ssize(values));
    staged.insert(staged.end(), values.begin(), values.end());
    return place;
  };
  const Batch batch{.ids = stage(tokens),
                    .positions = stage(positions),
                    .slots = stage(positions),
                    .qo_indptr = stage(std::array{0, rows}),
                    .kv_indptr = stage(std::array{0, pages}),
                    .kv_indices = page_table_,
                    .kv_last_page_len = stage(std::array{last_page_length}),
                    .max_kv_length = length_};
  copy(view_of(staged), indices_.slice(0, 0, std::ssize(staged)));
  return batch;
}

TensorView Runner::append(std::span<const Token> tokens) {
  return decoder_.forward(execute_, upload(tokens), cache_.state(), activations_);
}

TensorView Runner::logits(const TensorView& hidden) {
  const TensorView on_device = logits_.slice(0, 0, hidden.shape[0]);
  const TensorView on_host = host_logits_.view().slice(0, 0, hidden.shape[0]);
  decoder_.logits(execute_, hidden, on_device, activations_);
  copy(on_device, on_host);
  hash_.add({on_host.as<std::byte>(), on_host.span_bytes()});
  return on_host;
}

Token Runner::choose(const TensorView& hidden) {
  const TensorView row = logits(hidden);
  execute_(GreedyChoice{.logits = logits_.slice(0, 0, 1), .ids = choice_});
  Token token = 0;
  copy(choice_, TensorView::packed(&token, DType::i32, {1}));
  if (is_nan(row.as<float>()[token])) {
    throw Error(
        fmt::format("the logits at position {} are all NaN: a weight is NaN, or activations overflow {}",
                    length_ - 1, to_string(decoder_.dtype())));
  }
  return token;
}

RunReport Runner::finish() {
  RunReport report{.logits_sha256 = hash_.finish()};
  for (const auto& [op, variant] : execute_.variants())
    report.variants[std::string(op)].emplace_back(variant);
  return report;
}

}  // namespace samebits
