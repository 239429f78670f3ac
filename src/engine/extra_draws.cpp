#include "engine/extra_draws.hpp"

#include <algorithm>
#include <utility>

#include "core/portable.hpp"
#include "core/power_of_two.hpp"
#include "core/storage.hpp"
#include "ops/select/adjust/op.hpp"
#include "ops/select/top_logprobs/op.hpp"
#include "samebits/sampling.hpp"

namespace samebits {
namespace {

std::int64_t mask_words(std::int64_t vocabulary) { return ceil_div(vocabulary, 32); }

}  // namespace

// The three ops' arrays in one block of i32, the results last, so that one copy goes each way.
class ExtraDraws::Arrays {
 public:
  static std::int64_t words_for(const Sizes& sizes, std::int64_t vocabulary) {
    return 16 * sizes.adjusted + 3 * sizes.edits + sizes.masks * mask_words(vocabulary) +
           (3 + 2 * sizes.top_tokens) * sizes.rows;
  }

  Arrays(const TensorView& block, const Sizes& sizes, std::int64_t vocabulary) {
    std::int64_t words = 0;
    const auto next = [&](DType dtype, const Dims& shape) {
      const auto size = static_cast<std::int64_t>(size_of(dtype) / sizeof(std::int32_t));
      const std::int64_t first = std::exchange(words, words + shape.product() * size);
      return TensorView::packed(block.as<std::int32_t>() + first, dtype, shape, block.device);
    };
    const std::int64_t adjusted = sizes.adjusted;
    sample.seeds = next(DType::i64, {adjusted});  // First, for its alignment.
    sample.temperatures = adjust.temperatures = next(DType::f32, {adjusted});
    sample.top_k = next(DType::i32, {adjusted});
    sample.top_p = next(DType::f32, {adjusted});
    sample.positions = next(DType::i32, {adjusted});
    sample.scored = forced = next(DType::i32, {adjusted});
    adjust.edit_ranges = next(DType::i32, {adjusted, 2});
    adjust.edit_tokens = next(DType::i32, {sizes.edits});
    adjust.edit_counts = next(DType::i32, {sizes.edits});
    adjust.edit_biases = next(DType::f32, {sizes.edits});
    adjust.penalties = next(DType::f32, {adjusted, 3});
    adjust.mask_rows = next(DType::i32, {adjusted});
    adjust.masks = next(DType::i32, {sizes.masks, mask_words(vocabulary)});
    adjust.min_p = next(DType::f32, {adjusted});
    top.sources = next(DType::i32, {sizes.rows});
    adjust.sources = top.sources.slice(0, 0, adjusted);

    const std::int64_t first_result = words;
    top.scored = next(DType::i32, {sizes.rows});
    sample.ids = top.scored.slice(0, 0, adjusted);
    inputs = block.slice(0, 0, words);
    sample.logprobs = next(DType::f32, {adjusted, 2});
    top.scored_logprobs = next(DType::f32, {sizes.rows});
    top.ids = next(DType::i32, {sizes.rows, sizes.top_tokens});
    top.logprobs = next(DType::f32, {sizes.rows, sizes.top_tokens});
    results = block.slice(0, first_result, words - first_result);
  }

  // For a block on the host, and for each row in turn.
  void write(std::int64_t row, const ExtraDraw& extra) {
    top.sources.as<std::int32_t>()[row] = static_cast<std::int32_t>(extra.output);
    top.scored.as<Token>()[row] = -1;
    if (!extra.adjustment) return;
    const ExtraDraw::Adjustment& adjustment = *extra.adjustment;
    const Sampling& sampling = *adjustment.sampling;
    sample.seeds.as<std::uint64_t>()[row] = sampling.seed;
    sample.temperatures.as<float>()[row] = sampling.temperature;
    sample.top_k.as<std::int32_t>()[row] = sampling.top_k;
    sample.top_p.as<float>()[row] = sampling.top_p;
    sample.positions.as<std::int32_t>()[row] = static_cast<std::int32_t>(adjustment.position);
    forced.as<Token>()[row] = adjustment.forced;
    adjust.min_p.as<float>()[row] = sampling.min_p;
    adjust.penalties.as<float>()[3 * row] = sampling.repetition_penalty;
    adjust.penalties.as<float>()[3 * row + 1] = sampling.frequency_penalty;
    adjust.penalties.as<float>()[3 * row + 2] = sampling.presence_penalty;

    adjust.edit_ranges.as<std::int32_t>()[2 * row] = edits_;
    for (const TokenEdit& edit : adjustment.edits) {
      adjust.edit_tokens.as<Token>()[edits_] = edit.token;
      adjust.edit_counts.as<std::int32_t>()[edits_] = edit.count;
      adjust.edit_biases.as<float>()[edits_++] = edit.bias;
    }
    adjust.edit_ranges.as<std::int32_t>()[2 * row + 1] = edits_;

    adjust.mask_rows.as<std::int32_t>()[row] = adjustment.mask == nullptr ? -1 : masks_;
    if (adjustment.mask == nullptr) return;
    const std::int64_t words = adjust.masks.shape[1];
    const std::int64_t given = std::min(words, std::ssize(*adjustment.mask));
    std::uint32_t* mask = adjust.masks.as<std::uint32_t>() + words * masks_++;
    std::fill_n(std::copy_n(adjustment.mask->begin(), given, mask), words - given, 0);
  }

  // These three lack their logits.
  AdjustLogits adjust;
  Sample sample;
  TopLogprobs top;
  TensorView forced;
  TensorView inputs;
  TensorView results;

 private:
  // Written so far.
  std::int32_t edits_ = 0;
  std::int32_t masks_ = 0;
};

ExtraDraws::ExtraDraws(Device device, Stream stream, std::int64_t most_outputs, std::int64_t vocabulary)
    : device_(device),
      stream_(stream),
      most_outputs_(most_outputs),
      vocabulary_(vocabulary),
      adjusted_(DType::f32, {most_outputs, Storage::aligned_columns(DType::f32, vocabulary)}, device) {}

void ExtraDraws::queue(Executor& execute, const TensorView& logits, const std::vector<ExtraDraw>& extras,
                       Queued& queued, std::span<const Token*> drawn) {
  Sizes sizes{.rows = std::ssize(extras)};
  for (const ExtraDraw& extra : extras) {
    sizes.top_tokens = std::max<std::int64_t>(sizes.top_tokens, extra.top_tokens);
    if (!extra.adjustment) continue;
    ++sizes.adjusted;
    sizes.edits += std::ssize(extra.adjustment->edits);
    sizes.masks += extra.adjustment->mask == nullptr ? 0 : 1;
  }
  // Growing waits for the GPU, so it happens in few steps.
  const std::int64_t words = power_of_two(Arrays::words_for(sizes, vocabulary_));
  if (words > block_words_) {
    synchronize(device_, stream_);
    block_ = Tensor(DType::i32, {words}, device_);
    block_words_ = words;
  }
  queued.block = queued.buffer.view(DType::i32, {block_words_});

  Arrays on_host(queued.block, sizes, vocabulary_);
  std::int64_t adjusted_row = 0;
  std::int64_t other_row = sizes.adjusted;
  for (const ExtraDraw& extra : extras) on_host.write(extra.adjustment ? adjusted_row++ : other_row++, extra);

  Arrays arrays(block_, sizes, vocabulary_);
  queue_copy(on_host.inputs, arrays.inputs, stream_);
  arrays.adjust.logits = arrays.top.logits = logits;
  if (sizes.adjusted > 0) {
    adjusted_.grow_to(std::min(power_of_two(sizes.adjusted), most_outputs_));
    arrays.adjust.out = arrays.sample.logits =
        adjusted_.view().slice(0, 0, sizes.adjusted).slice(1, 0, vocabulary_);
    execute(arrays.adjust);
    execute(arrays.sample);
  }
  execute(arrays.top);
  queue_copy(arrays.results, on_host.results, stream_);
  queued.sizes = sizes;
  for (std::int64_t row = 0; row < sizes.adjusted; ++row)
    drawn[on_host.top.sources.as<std::int32_t>()[row]] = arrays.sample.ids.as<Token>() + row;
}

PassResults ExtraDraws::merged_into(PassResults results, const Queued& queued) {
  const Sizes& sizes = queued.sizes;
  const std::int64_t outputs = results.ids.elements();
  const std::int64_t k = sizes.top_tokens;
  top_ids_.resize(outputs * k);
  top_logprobs_.resize(outputs * k);
  results.top_ids = TensorView::packed(top_ids_.data(), DType::i32, {outputs, k});
  results.top_logprobs = TensorView::packed(top_logprobs_.data(), DType::f32, {outputs, k});
  if (sizes.rows == 0) return results;

  const Arrays arrays(queued.block, sizes, vocabulary_);
  for (std::int64_t row = 0; row < sizes.rows; ++row) {
    const std::int64_t output = arrays.top.sources.as<std::int32_t>()[row];
    std::copy_n(arrays.top.ids.as<Token>() + row * k, k, top_ids_.begin() + output * k);
    std::copy_n(arrays.top.logprobs.as<float>() + row * k, k, top_logprobs_.begin() + output * k);
    if (row >= sizes.adjusted) continue;
    float* logprobs = results.logprobs.as<float>() + 2 * output;
    results.ids.as<Token>()[output] = arrays.sample.ids.as<Token>()[row];
    // The plain draw has already scored a forced token.
    if (arrays.forced.as<Token>()[row] < 0) logprobs[0] = arrays.top.scored_logprobs.as<float>()[row];
    logprobs[1] = arrays.sample.logprobs.as<float>()[2 * row + 1];
  }
  return results;
}

}  // namespace samebits
