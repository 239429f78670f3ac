#include "engine/pass_arrays.hpp"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "core/portable.hpp"
#include "runtime/row_cache.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kLongestDecodingPiece = 17;  // A token and its drafts.

// The block is i32, and holds other types too.
template <class T>
void put(const TensorView& array, std::int64_t index, T value) {
  std::memcpy(array.as<std::byte>() + index * sizeof(T), &value, sizeof(T));
}

void put_index(const TensorView& array, std::int64_t index, std::int64_t value) {
  put(array, index, static_cast<std::int32_t>(value));
}

// Only full pages are shared, and such a page has the same place in every list.
bool reads_page_being_filled(const Pass& pass, std::int64_t page_size) {
  for (const Piece& writer : pass.pieces) {
    for (std::int64_t i = writer.position / page_size; i < writer.end() / page_size; ++i) {
      const auto reads = [&](const Piece& reader) {
        return (i + 1) * page_size <= reader.position && reader.pages[i] == writer.pages[i];
      };
      if (std::ranges::any_of(pass.pieces, reads)) return true;
    }
  }
  return false;
}

bool lie_by_segments(const Pass& pass, std::int64_t page_size, int ranks) {
  for (const Piece& piece : pass.pieces) {
    for (std::int64_t i = 1; i * page_size < piece.end(); ++i) {
      if (piece.pages[i] % ranks != rank_for_page(piece.pages[0], i * page_size, ranks)) return false;
    }
  }
  return true;
}

}  // namespace

PassShape PassShape::of(const Pass& pass, std::int64_t page_size, int ranks) {
  PassShape shape{.rows = pass.rows(),
                  .pieces = std::ssize(pass.pieces),
                  .constant_past = !reads_page_being_filled(pass, page_size),
                  .has_whole_segments = ranks > 1 && lie_by_segments(pass, page_size, ranks)};
  for (const Piece& piece : pass.pieces) {
    shape.outputs += std::ssize(piece.outputs);
    shape.context = std::max(shape.context, piece.end());
  }
  shape.gathers = shape.outputs < shape.rows;

  const auto prefill = std::ranges::find_if(
      pass.pieces, [](const Piece& piece) { return std::ssize(piece.tokens) > kLongestDecodingPiece; });
  if (prefill == pass.pieces.begin() || prefill == pass.pieces.end()) return shape;
  for (const Piece& piece : std::span(pass.pieces.begin(), prefill)) {
    ++shape.decoding_pieces;
    shape.decoding_rows += std::ssize(piece.tokens);
    shape.decoding_context = std::max(shape.decoding_context, piece.end());
  }
  for (const Piece& piece : std::span(prefill, pass.pieces.end()))
    shape.prefill_context = std::max(shape.prefill_context, piece.end());
  return shape;
}

PassArrays::PassArrays(const TensorView& block, const PassShape& shape) {
  std::int64_t words = 0;
  const auto next = [&](std::int64_t count, DType dtype = DType::i32) {
    const auto size = static_cast<std::int64_t>(size_of(dtype) / sizeof(std::int32_t));
    return TensorView::packed(block.as<std::int32_t>() + std::exchange(words, words + count * size), dtype,
                              {count}, block.device);
  };
  sample.seeds = next(shape.outputs, DType::i64);  // First, for its alignment.
  sample.temperatures = next(shape.outputs, DType::f32);
  sample.top_k = next(shape.outputs);
  sample.top_p = next(shape.outputs, DType::f32);
  sample.positions = next(shape.outputs);
  sample.scored = next(shape.outputs);
  output_rows = next(shape.outputs);
  batch.ids = next(shape.rows);
  batch.positions = next(shape.rows);
  batch.slots = next(shape.rows);
  batch.requests = next(shape.rows);
  batch.states = next(shape.pieces);
  batch.settled_before = next(shape.pieces);
  batch.settled_after = next(shape.pieces);
  batch.qo_indptr = next(shape.pieces + 1);
  batch.kv_indptr = next(shape.pieces + 1);
  batch.kv_last_page_len = next(shape.pieces);
  continued_rows = next(shape.pieces);
  const auto add_group = [&](std::int64_t first_row, std::int64_t rows, std::int64_t first_piece,
                             const TensorView& qo_indptr, std::int64_t context) {
    const std::int64_t pieces = qo_indptr.elements() - 1;
    batch.groups.push_back({first_row, rows, qo_indptr, batch.kv_indptr.slice(0, first_piece, pieces + 1),
                            batch.kv_last_page_len.slice(0, first_piece, pieces), context});
  };
  if (shape.decoding_pieces == 0) {
    add_group(0, shape.rows, 0, batch.qo_indptr, shape.context);
  } else {
    add_group(0, shape.decoding_rows, 0, batch.qo_indptr.slice(0, 0, shape.decoding_pieces + 1),
              shape.decoding_context);
    add_group(shape.decoding_rows, shape.rows - shape.decoding_rows, shape.decoding_pieces,
              next(shape.pieces - shape.decoding_pieces + 1), shape.prefill_context);
  }
  batch.kv_indices = block.slice(0, words, block.elements() - words);
  batch.max_kv_length = shape.context;
  batch.constant_past = shape.constant_past;
  batch.has_whole_segments = shape.has_whole_segments;
}

std::int64_t PassArrays::write(const Pass& pass, std::int64_t page_size) const {
  // With every bit set, a row is padding and an output is greedy.
  const std::int64_t words = batch.kv_indices.as<std::int32_t>() - sample.seeds.as<std::int32_t>();
  std::memset(sample.seeds.data, 0xFF, words * sizeof(std::int32_t));

  std::int64_t row = 0;
  std::int64_t output = 0;
  std::int64_t listed = 0;
  std::int64_t index = 0;
  for (const Piece& piece : pass.pieces) {
    put_index(batch.qo_indptr, index, row);
    put_index(batch.kv_indptr, index, listed);
    const std::int64_t pages = ceil_div(piece.end(), page_size);
    put(batch.states, index, piece.state);
    put_index(continued_rows, index, piece.continues);
    put_index(batch.settled_before, index, piece.settled_before);
    put_index(batch.settled_after, index, piece.settled_after);
    put_index(batch.kv_last_page_len, index, piece.end() - (pages - 1) * page_size);
    std::copy_n(piece.pages.begin(), pages,
                batch.kv_indices.as<Page>() + std::exchange(listed, listed + pages));

    const std::int64_t first_output = piece.end() - std::ssize(piece.outputs);
    for (std::int64_t position = piece.position; position < piece.end(); ++position, ++row) {
      put(batch.ids, row, piece.tokens[position - piece.position]);
      put_index(batch.requests, row, index);
      put_index(batch.positions, row, position);
      put_index(batch.slots, row, piece.pages[position / page_size] * page_size + position % page_size);
      if (position < first_output) continue;
      put(sample.seeds, output, piece.sampling->seed);
      put(sample.temperatures, output, piece.sampling->temperature);
      put(sample.top_k, output, piece.sampling->top_k);
      put(sample.top_p, output, piece.sampling->top_p);
      put_index(sample.positions, output, position + pass.draws_ahead);
      put(*sample.scored, output, piece.outputs[position - first_output]);
      put_index(output_rows, output++, row);
    }
    ++index;
  }
  for (; index < batch.qo_indptr.elements(); ++index) {
    put_index(batch.qo_indptr, index, row);
    put_index(batch.kv_indptr, index, listed);
  }
  const RequestGroup& last = batch.groups.back();
  const std::int64_t skipped = batch.qo_indptr.elements() - last.qo_indptr.elements();
  for (index = 0; index < last.qo_indptr.elements(); ++index)
    put_index(last.qo_indptr, index, batch.qo_indptr.as<std::int32_t>()[skipped + index] - last.first_row);
  return words + listed;
}

}  // namespace samebits
