#include "engine/layer_runner.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/portable.hpp"
#include "core/power_of_two.hpp"
#include "engine/hooks.hpp"
#include "samebits/embedding.hpp"

namespace samebits {

LayerRunner::LayerRunner(const Decoder& decoder, const Layout& layout, const Settings& settings,
                         Stream stream)
    : decoder_(decoder),
      layout_(layout),
      settings_(settings),
      stream_(stream),
      execute_(decoder.device(), stream, settings.numerics, decoder.ranks()),
      graphs_(decoder.device(), stream),
      cache_(layout, decoder.device(), settings.largest_cache),
      arrays_(DType::i32, {array_words(settings.largest_cache.pages)}, decoder.device()),
      storage_(decoder.device()),
      gathered_(storage_.aligned_rows(decoder.dtype(), {settings.capacity.outputs, decoder.sizes().hidden})),
      logits_(DType::f32,
              {settings.capacity.outputs, Storage::aligned_columns(DType::f32, decoder.sizes().vocabulary)},
              decoder.device()) {
  execute_.add(polling(settings.poll));
}

// Requests that share a prefix each list its pages.
std::int64_t LayerRunner::array_words(std::int64_t pages) const {
  const std::int64_t in_context = ceil_div(decoder_.sizes().context_limit, settings_.largest_cache.page_size);
  return PassArrays::words_before_pages(settings_.capacity) +
         settings_.capacity.pieces * std::min(pages, in_context);
}

void LayerRunner::grow_cache(const CacheShape& shape) {
  synchronize(decoder_.device(), stream_);  // Tables that a pass in flight reads are written anew.
  arrays_.grow_to(array_words(shape.pages));
  cache_.grow(shape);
}

void LayerRunner::copy_in_cache(std::span<const CacheCopy> copies) const {
  for (const auto& [of, from, to] : copies)
    of == CacheCopy::Of::page ? cache_.copy_page(from, to, stream_) : cache_.copy_state(from, to, stream_);
}

void LayerRunner::make_room(const PassShape& shape, bool wants_blocks) {
  constexpr std::int64_t kLeastRows = 512;  // So that a growing batch keeps its graphs.
  if (shape.outputs > 0) logits_.grow_to(std::min(power_of_two(shape.outputs), settings_.capacity.outputs));
  if (activations_ && activations_->rows() >= shape.rows && (keeps_blocks_ || !wants_blocks)) return;
  synchronize(decoder_.device(), stream_);  // A pass in flight uses them.
  graphs_.clear();
  activations_.reset();  // First, since both may not fit.
  keeps_blocks_ |= wants_blocks;
  activations_ = std::make_unique<Activations>(
      layout_, decoder_.sizes(), decoder_.dtype(), decoder_.device(),
      std::min(power_of_two(std::max(shape.rows, kLeastRows)), settings_.capacity.rows), keeps_blocks_);
}

LayerRunner::Uploaded LayerRunner::upload(const Pass& pass, const TokenFeed& feed, bool may_be_graphed,
                                          Staging& staging) {
  const PassShape used = PassShape::of(pass, settings_.largest_cache.page_size,
                                       cache_.division() == Division::pages ? execute_.ranks() : 1);
  const bool graphed = may_be_graphed && std::ranges::all_of(pass.pieces, [this](const Piece& piece) {
                         return std::ssize(piece.tokens) <= settings_.longest_graphed_piece;
                       });
  const PassShape shape = graphed ? GraphCache::padded(used, settings_.capacity) : used;
  make_room(shape, pass.wants_blocks);

  const TensorView staged = staging.arrays.view(DType::i32, {arrays_.rows()});
  const std::int64_t words = PassArrays(staged, shape).write(pass, settings_.largest_cache.page_size);
  queue_copy(staged.slice(0, 0, words), arrays_.view().slice(0, 0, words), stream_);
  Uploaded uploaded{used, shape, graphed, PassArrays(arrays_.view(), shape)};
  feed.queue(uploaded.arrays.batch.ids, stream_);
  if (looks_tokens_up()) upload_looked_up(pass, shape.rows, staging.looked_up);
  return uploaded;
}

void LayerRunner::upload_looked_up(const Pass& pass, std::int64_t rows, HostBuffer& buffer) {
  std::vector<std::array<Token, 3>> contexts;
  for (const Piece& piece : pass.pieces) {
    std::array<Token, 3> context{piece.before[0], piece.before[1]};
    for (const Token token : piece.tokens) contexts.push_back(context = {token, context[0], context[1]});
  }
  contexts.resize(rows, {-1, -1, -1});
  const TensorView target = activations_->buffer(kLookedUp).slice(0, 0, rows);
  const TensorView staged = buffer.view(target.dtype, target.shape);
  decoder_.look_up(TensorView::packed(contexts.data(), DType::i32, {rows, 3}), staged);
  queue_copy(staged, target, stream_);
}

void LayerRunner::run(const Uploaded& pass, const std::function<void(Forward&)>& layers) {
  if (std::exchange(graphed_workspace_bytes_, execute_.workspace_bytes()) != execute_.workspace_bytes())
    graphs_.clear();
  const auto body = [&] {
    Forward forward(execute_, pass.arrays.batch, cache_, *activations_);
    layers(forward);
  };
  pass.graphed ? graphs_.run(pass.shape, body) : body();
}

TensorView LayerRunner::gather(const TensorView& all, const TensorView& rows) {
  const TensorView gathered = gathered_.slice(0, 0, rows.shape[0]);
  execute_(Embedding{.ids = rows, .table = all, .out = gathered});
  return gathered;
}

void LayerRunner::blank_unwanted(VocabularyParts parts, std::int64_t rows) {
  constexpr std::uint8_t kVeryLow = 0xFE;  // In each byte of an f32, -1.7e38.
  if (std::exchange(last_parts_, parts).wanted != parts.wanted) blank_rows_ = 0;
  if (parts.wanted.all() || rows <= blank_rows_) return;
  const TensorView all = logits(rows);
  execute_.fill(
      TensorView::packed(all.data, DType::u8, {static_cast<std::int64_t>(all.span_bytes())}, all.device),
      kVeryLow);
  blank_rows_ = rows;
}

void LayerRunner::draw(const Uploaded& pass, const TensorView& hidden, Sample sample,
                       VocabularyParts wanted) {
  blank_unwanted(wanted, hidden.shape[0]);
  const TensorView made = decoder_.logits(Forward(execute_, pass.arrays.batch, cache_, *activations_), hidden,
                                          logits(hidden.shape[0]), wanted);
  sample.logits = made.slice(1, 0, std::min(made.shape[1], settings_.drawn_vocabulary));
  execute_(sample);
}

TensorView LayerRunner::logits(std::int64_t outputs) const {
  return logits_.view().slice(0, 0, outputs).slice(1, 0, decoder_.sizes().vocabulary);
}

std::size_t LayerRunner::bytes_for_rows() const {
  return (activations_ ? activations_->bytes() : 0) + execute_.workspace_bytes();
}

void LayerRunner::add_to(EngineStats& stats) const {
  stats.graph_captures += graphs_.captures();
  stats.graph_replays += graphs_.replays();
  stats.cache_bytes += cache_.bytes();
  stats.working_bytes += storage_.bytes() + bytes_for_rows() + arrays_.bytes() + logits_.bytes();
  for (const auto& [op, variant] : execute_.variants()) {
    std::vector<std::string>& listed = stats.variants[std::string(op)];
    if (std::ranges::find(listed, variant) == listed.end()) listed.emplace_back(variant);
  }
}

}  // namespace samebits
