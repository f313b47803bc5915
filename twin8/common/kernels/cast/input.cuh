// Reading a strided tensor in chunks of neighbouring columns.
// Parameters: INPUT, LOAD_BYTES, ROW_DIMS; SEAMS, if the rows continue in that many other tensors;
// GATHERED, if a list says which of the tensor's rows they are.
#pragma once

#include "../dtypes.cuh"

namespace twin8 {

using Element = INPUT::Bits;
constexpr int kChunkWords = LOAD_BYTES / 4;
using Chunk = Words<kChunkWords>;
constexpr int kChunkElements = LOAD_BYTES / sizeof(Element);
constexpr int kWordElements = 4 / sizeof(Element);

// A chunk's worth of real values.
struct Values {
  float at[kChunkElements];
};

TWIN8_DEVICE Values values_of(const Chunk& chunk) {
  Values values;
  TWIN8_UNROLL
  for (int i = 0; i < kChunkElements; ++i) {
    values.at[i] = INPUT::value(chunk.word[i / kWordElements], i % kWordElements);
  }
  return values;
}

TWIN8_DEVICE float raise_peak(float peak, const Values& values) {
  TWIN8_UNROLL
  for (int i = 0; i < kChunkElements; ++i) peak = raise_peak(peak, values.at[i]);
  return peak;
}

// A tensor seen as a matrix. Strides count elements.
struct View {
  struct Dim {
    i64 size;
    i64 stride;
  };

  i64 rows;
  i64 aligned;             // columns are adjacent, and every row starts at a multiple of LOAD_BYTES
  Dim dims[1 + ROW_DIMS];  // the columns, then what the rows are made of, innermost first
#if defined(SEAMS)
  struct Seam {
    i64 row;              // the first that lies in this tensor
    const Element* data;  // with the same strides
  };
  Seam seams[SEAMS];
#endif
#if defined(GATHERED)
  const u32* sources;
  i64 last_source;
#endif

  TWIN8_DEVICE i64 cols() const { return dims[0].size; }

  TWIN8_DEVICE const Element* row_start(const Element* x, u64 row) const {
    if constexpr (ROW_DIMS == 0) return x;
#if defined(SEAMS)
    TWIN8_UNROLL
    for (const Seam& seam : seams) x = i64(row) >= seam.row ? seam.data - seam.row * dims[1].stride : x;
#endif
#if defined(GATHERED)
    row = smaller(load<u32>(sources + row), u32(last_source));
#endif
    i64 offset = 0;
    TWIN8_UNROLL
    for (int d = 1; d < ROW_DIMS; ++d) {
      offset += row % dims[d].size * dims[d].stride;
      row /= dims[d].size;
    }
    return x + (offset + row * dims[ROW_DIMS].stride);
  }

  TWIN8_DEVICE u64 chunk_count() const { return rows * ceil_div(cols(), kChunkElements); }

  // Assigns chunks to threads in order. A span is N chunks for each of kThreads threads, and chunks
  // past the end repeat the last. Returns whether all of this thread's chunks are whole.
  template <int kThreads, int N>
  TWIN8_DEVICE bool place_chunks(u64 span, i64 (&row)[N], i64 (&col)[N]) const {
    const u64 row_chunks = ceil_div(cols(), kChunkElements);
    bool whole = true;
    TWIN8_UNROLL
    for (int i = 0; i < N; ++i) {
      const u64 index = smaller((span * N + i) * kThreads + thread_index(), chunk_count() - 1);
      row[i] = ROW_DIMS == 0 ? 0 : index / row_chunks;
      col[i] = (index - row[i] * row_chunks) * kChunkElements;
      whole &= col[i] + kChunkElements <= cols();
    }
    return whole;
  }

  template <int N>
  TWIN8_DEVICE void load_aligned(Chunk (&chunks)[N], const Element* x, const i64 (&row)[N],
                                 const i64 (&col)[N]) const {
    TWIN8_UNROLL
    for (int i = 0; i < N; ++i) {
      chunks[i] = load_words<kChunkWords>(row_start(x, row[i]) + col[i]);
    }
  }

  // Loads N chunks. Unless they are `whole`, they may pass the end of their row, and then repeat
  // its last element. That changes no maximum, and needs no branch that would delay the later
  // loads.
  template <int N>
  TWIN8_DEVICE void load_chunks(Chunk (&chunks)[N], const Element* x, const i64 (&row)[N],
                                const i64 (&col)[N], bool whole) const {
    if (whole && aligned) return load_aligned(chunks, x, row, col);
    if (whole && dims[0].stride == 1) {
      gather(chunks, x, row, [&](int chunk, int i) { return col[chunk] + i; });
    } else {
      gather(chunks, x, row, [&](int chunk, int i) {
        return smaller(col[chunk] + i, cols() - 1) * dims[0].stride;
      });
    }
  }

 private:
  template <int N, class OffsetInRow>
  TWIN8_DEVICE void gather(Chunk (&chunks)[N], const Element* x, const i64 (&row)[N],
                           OffsetInRow offset) const {
    TWIN8_UNROLL
    for (int chunk = 0; chunk < N; ++chunk) {
      const Element* first = row_start(x, row[chunk]);
      chunks[chunk] = {};
      TWIN8_UNROLL
      for (int i = 0; i < kChunkElements; ++i) {
        const u32 bits = load<Element>(first + offset(chunk, i));
        chunks[chunk].word[i / kWordElements] |= bits << 8 * sizeof(Element) * (i % kWordElements);
      }
    }
  }
};

}  // namespace twin8
