// The shared backward kernel, using the platform's MMA or MFMA. A step has one fragment of queries.
//
// In a step's first phase, each wave finds its own keys' scores and adds to their gradients. The
// scores' gradients go through shared memory to the second, in which each wave has some of q's channels.
#include "../../platform/window.cuh"
#include "../shared_tile.cuh"
#include "attention_backward.cuh"

namespace twin8 {

using matrix::Accumulator;
using matrix::kLines;
using matrix::kRun;
using matrix::kSide;
using matrix::kSliceBytes;
using matrix::Operand;
using matrix::Pairs;
using matrix::Piece;
using tiles::kChunk;

constexpr int kDown = kTokens / kSide / WAVES;  // a wave's fragments of keys
constexpr int kOfChunk = kChunk / kSide;        // fragments

TWIN8_DEVICE int wave_index() { return uniform(thread_index() / kWave); }

// A lane has four columns of a fragment.
TWIN8_DEVICE int own_column(int i) { return matrix::own_run(i / kRun) + i % kRun; }
TWIN8_DEVICE float& in(Accumulator& acc, int line, int i) { return acc.at[line][i / kRun][i % kRun]; }

TWIN8_DEVICE void add_16_bit(Accumulator& acc, const Operand& lines, const Operand& runs) {
  TWIN8_UNROLL
  for (int mma = 0; mma < 2; ++mma) matrix::add_16_bit<INPUT::kIsBfloat>(acc, lines.pairs(mma), runs.pairs(mma));
}

// A matrix in shared memory.
template <int kRows, int kBytes>
struct Matrix {
  static constexpr int kSlices = kBytes / kSliceBytes;

  alignas(Piece) u8 chunk[(kBytes + tiles::kRowBytes - 1) / tiles::kRowBytes][kRows][tiles::kRowBytes];

  TWIN8_DEVICE u8* at(int row, int byte) {
    return chunk[byte / tiles::kRowBytes][row] +
           (byte % tiles::kRowBytes ^ piece_swizzle(row) * int(sizeof(Piece)));
  }

  template <int kElementBytes>
  TWIN8_DEVICE Operand read(int fragment, int slice) {
    return matrix::read_operand<kElementBytes>([&](int row, int piece) {
      return at(row, slice * kSliceBytes + piece * sizeof(Piece)) + fragment * kSide * tiles::kRowBytes;
    });
  }

  // A chunk of 16-bit channels as four operands whose K runs over the rows. Line r of operand f is
  // channel 4 r + f, so that one read serves all four: AMD has no read that transposes.
  TWIN8_DEVICE void read_transposed(int first_channel, Pairs (&operands)[kOfChunk]) {
    TWIN8_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      const int half = i % 2, line = i / 2, byte = 2 * (first_channel + kOfChunk * matrix::own_line(line));
      const Words<2> low = load_words<2>(at(own_column(2 * half), byte));
      const Words<2> high = load_words<2>(at(own_column(2 * half + 1), byte));
      TWIN8_UNROLL
      for (int word = 0; word < 2; ++word) {
        operands[2 * word].at[half][line] = pick_bytes<0, 1, 4, 5>(low.word[word], high.word[word]);
        operands[2 * word + 1].at[half][line] = pick_bytes<2, 3, 6, 7>(low.word[word], high.word[word]);
      }
    }
  }
};

struct Shared {
  Matrix<kKeyPart, 2 * kTokens> keys_by_channel;
  Matrix<kSide, 2 * kTokens> of_scores;
  Matrix<kSide, 2 * KEY_SIZE> q;
  Matrix<kSide, 2 * kValuePart> of_out;
  Matrix<kSide, VALUE_SIZE> codes;
  float terms[2][kSide];  // as in RowTerms
};

TWIN8_DEVICE Shared& memory() { return shared<Shared>(); }

// A thread's pieces of a step's rows, on their way to shared memory. Spare threads load too: behind a
// branch, a load would be waited for at once.
template <int kBytes>
class Share {
 public:
  template <class Fetch>
  TWIN8_DEVICE void fetch(Fetch piece_at) {
    each([&](int turn, int row, int byte) { pieces_[turn] = piece_at(row, byte); });
  }

  TWIN8_DEVICE void write(Matrix<kSide, kBytes>& to) const {
    each([&](int turn, int row, int byte) {
      if (turn * kThreads + thread_index() < kSide * kAcross) store(to.at(row, byte), pieces_[turn]);
    });
  }

 private:
  static constexpr int kAcross = kBytes / sizeof(Piece), kTurns = (kSide * kAcross + kThreads - 1) / kThreads;

  template <class Use>
  TWIN8_DEVICE static void each(Use use) {
    TWIN8_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int index = (turn * kThreads + thread_index()) % (kSide * kAcross);
      use(turn, index / kAcross, index % kAcross * sizeof(Piece));
    }
  }

  Piece pieces_[kTurns];
};

// Brings each step's operands through registers to shared memory.
class Stream {
 public:
  TWIN8_DEVICE Stream(const Backward& b, const KeyTile& keys) : b_(b), keys_(keys), walk_(b.problem, keys) {
    fetch();
  }

  TWIN8_DEVICE void advance() {
    q_.write(memory().q), codes_.write(memory().codes);
    if constexpr (kHasValues) of_out_.write(memory().of_out);
    if (thread_index() < kTerms) store(&memory().terms[thread_index() / kSide][thread_index() % kSide], term_);
    fetch();
  }

 private:
  static constexpr int kTerms = 2 * kSide;

  TWIN8_DEVICE void fetch() {
    const Problem& p = b_.problem;
    const u32 head = walk_.head(p, keys_), tile = walk_.tile(p, keys_);
    const int token = keys_.queries.start + walk_.row, count = keys_.queries.length - walk_.row;
    const auto rows_of = [&](const InputRows& x, int first_channel) {
      return [=, window = Window(x.at(head, token), kOutside)](int row, int byte) {
        const int channel = first_channel + byte / 2;
        return window.piece_or_zero(row < count && channel < x.channels,
                                    2 * (row * u32(x.token_stride) + channel));
      };
    };
    q_.fetch(rows_of(p.q, 0));
    if constexpr (kHasValues) of_out_.fetch(rows_of(b_.of_out, FIRST_VALUE));
    const int top = walk_.row % kQueries, term = thread_index() % kTerms;
    codes_.fetch([&](int row, int byte) { return load_words<4>(b_.codes[tile].at(top + row, byte)); });
    const float* terms = reinterpret_cast<const float*>(b_.terms + tile) + term / kSide * kQueries;
    term_ = load<float>(terms + top + tiles::slot_of(term % kSide));

    Walk<kSide> next = walk_;  // past the end it loads the last step again
    next.advance(p);
    if (!next.has_ended()) walk_ = next;
    keep_order();
  }

  const Backward& b_;
  const KeyTile& keys_;
  Walk<kSide> walk_;
  Share<2 * KEY_SIZE> q_;
  Share<2 * kValuePart> of_out_;
  Share<VALUE_SIZE> codes_;
  float term_;
};

// A wave's keys and values, and their gradients.
class WaveKeys {
 public:
  TWIN8_DEVICE WaveKeys(const Problem& p, const KeyTile& keys) {
    const tiles::Keys& tile = p.tiles.keys[keys.index];
    each_key([&](int down, int line, int key) {
      value_scales_[down][line] = keys.value_scale(p, key);
      TWIN8_UNROLL
      for (int i = 0; i < 4 * kKeySlices; ++i) {
        k_[down][i / 4].of_line[line].word[i % 4] =
            load<u32>(tile.at(key, i / 4 * kSliceBytes + 2 * matrix::own_pair(i % 4)));
      }
      TWIN8_UNROLL
      for (int i = 0; i < 4 * kValueSlices; ++i) {
        const int channel = i / 4 * kSliceBytes + matrix::own_piece() * sizeof(Piece) + i % 4 * 4;
        v_[down][i / 4].of_line[line].word[i % 4] = tiles::value_word(p.tiles.values[keys.index], key, channel);
        keep_order();  // or all the bytes would be in registers at once
      }
    });
  }

  TWIN8_DEVICE void add_step(const Problem& p, const Edge& edge) {
    Accumulator scores[kDown] = {}, products[kDown] = {};
    TWIN8_UNROLL
    for (int slice = 0; slice < kKeySlices; ++slice) {
      const Operand q = memory().q.read<2>(0, slice);
      TWIN8_UNROLL
      for (int down = 0; down < kDown; ++down) add_16_bit(scores[down], k_[down][slice], q);
    }
    TWIN8_UNROLL
    for (int slice = 0; slice < kValueSlices; ++slice) {
      const Operand codes = memory().codes.read<1>(0, slice);
      TWIN8_UNROLL
      for (int down = 0; down < kDown; ++down) matrix::add_fp8<3, 3>(products[down], v_[down][slice], codes);
    }

    TWIN8_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float bias = load<float>(&memory().terms[0][own_column(i)]);
      const float mean = load<float>(&memory().terms[1][own_column(i)]);
      each_key([&](int down, int line, int) {
        float &score = in(scores[down], line, i), &product = in(products[down], line, i);
        const float probability = probability_of(p, score, bias);
        product = score_gradient(score, product, value_scales_[down][line], mean), score = probability;
      });
    }
    if (edge.hides_any(kSide)) {
      each_key([&](int down, int line, int key) {
        TWIN8_UNROLL
        for (int i = 0; i < 4; ++i) {
          const bool is_seen = own_column(i) >= edge.top(key) && own_column(i) < edge.end(key);
          if (!is_seen) in(scores[down], line, i) = in(products[down], line, i) = 0.0f;
        }
      });
    }

    Pairs weights[kDown], of_scores[kDown];
    each_key([&](int down, int line, int key) {
      TWIN8_UNROLL
      for (int i = 0; i < 4; i += 2) {
        weights[down].at[i / 2][line] = INPUT::pair(in(scores[down], line, i), in(scores[down], line, i + 1));
        const u32 pair = INPUT::pair(in(products[down], line, i), in(products[down], line, i + 1));
        of_scores[down].at[i / 2][line] = pair;
        store<u16>(memory().of_scores.at(own_column(i), 2 * key), pair);
        store<u16>(memory().of_scores.at(own_column(i + 1), 2 * key), pair >> 16);
      }
    });
    if constexpr (kHasValues) add_products(of_v_, weights, memory().of_out, 0);
    if constexpr (kHasKeys) add_products(of_k_, of_scores, memory().q, FIRST_KEY);
  }

  TWIN8_DEVICE void write(const Problem& p, const KeyTile& keys, const OutputRows& of_k, const OutputRows& of_v) {
    if constexpr (kHasKeys) write(of_k_, keys, of_k, FIRST_KEY, p.scale);
    if constexpr (kHasValues) write(of_v_, keys, of_v, FIRST_VALUE, 1.0f);
  }

 private:
  static constexpr int kKeySlices = 2 * KEY_SIZE / kSliceBytes, kValueSlices = VALUE_SIZE / kSliceBytes;

  template <class Use>
  TWIN8_DEVICE static void each_key(Use use) {
    TWIN8_UNROLL
    for (int i = 0; i < kDown * kLines; ++i) {
      const int down = i / kLines, line = i % kLines;
      use(down, line, (wave_index() * kDown + down) * kSide + matrix::own_line(line));
    }
  }

  template <int kChunks, class Rows>
  TWIN8_DEVICE static void add_products(Accumulator (&sums)[kChunks][kDown][kOfChunk], const Pairs (&own)[kDown],
                                        Rows& rows, int first_channel) {
    TWIN8_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Pairs operands[kOfChunk];
      rows.read_transposed(first_channel + chunk * kChunk, operands);
      TWIN8_UNROLL
      for (int i = 0; i < kDown * kOfChunk; ++i) {
        matrix::add_16_bit<INPUT::kIsBfloat>(sums[chunk][i % kDown][i / kDown], own[i % kDown],
                                             operands[i / kDown]);
      }
    }
  }

  template <int kChunks>
  TWIN8_DEVICE static void write(Accumulator (&sums)[kChunks][kDown][kOfChunk], const KeyTile& keys,
                                 OutputRows to, int first_channel, float factor) {
    each_key([&](int down, int line, int key) {
      TWIN8_UNROLL
      for (int n = 0; n < 2 * kChunks; ++n) {
        const int chunk = n / 2, i = n % 2 * 2;
        const int channel = first_channel + chunk * kChunk + kOfChunk * own_column(i);
        write_gradient<2 * kOfChunk>(to, keys, key, channel, [&](int c) {
          return in(sums[chunk][down][c % kOfChunk], line, i + c / kOfChunk) * factor;
        });
      }
    });
  }

  Operand k_[kDown][kKeySlices], v_[kDown][kValueSlices];
  float value_scales_[kDown][kLines];
  Accumulator of_k_[kKeyPart / kChunk][kDown][kOfChunk] = {}, of_v_[kValuePart / kChunk][kDown][kOfChunk] = {};
};

TWIN8_DEVICE void transpose_keys(const tiles::Keys& tile) {
  for (int i = thread_index(); i < kTokens * kKeyPart / tiles::kPieceChannels; i += kThreads) {
    const int key = i % kTokens, channel = i / kTokens * tiles::kPieceChannels;
    const Piece piece = load_words<4>(tile.at(key, 2 * (FIRST_KEY + channel)));
    TWIN8_UNROLL
    for (int c = 0; c < tiles::kPieceChannels; ++c) {
      store<u16>(memory().keys_by_channel.at(channel + c, 2 * key), piece.word[c / 2] >> c % 2 * 16);
    }
  }
}

// The second phase. The accumulators' lines are channels, so that a wave's atomics cover whole groups.
TWIN8_DEVICE void add_to_queries(QuerySums& sums, int top) {
  constexpr int kFragments = kKeyPart / kSide, kOfWave = (kFragments + WAVES - 1) / WAVES;
  const int first = wave_index() * kOfWave;
  if (kFragments < WAVES && first >= kFragments) return;
  Accumulator of_q[kOfWave] = {}, totals = {};
  Operand ones;
  TWIN8_UNROLL
  for (Piece& each : ones.of_line) each = {kTwoOnes, kTwoOnes, kTwoOnes, kTwoOnes};
  // The waves share the summing of the scores' gradients.
  constexpr int kSlices = 2 * kTokens / kSliceBytes;
  const bool sums_scores = FIRST_KEY == 0 && (WAVES <= kSlices || wave_index() < kSlices);
  if (sums_scores) add_16_bit(totals, ones, memory().of_scores.read<2>(0, wave_index()));
  TWIN8_UNROLL
  for (int slice = 0; slice < kSlices; ++slice) {
    const Operand of_scores = memory().of_scores.read<2>(0, slice);
    TWIN8_UNROLL
    for (int f = 0; f < kOfWave; ++f) {
      add_16_bit(of_q[f], memory().keys_by_channel.read<2>(first + f, slice), of_scores);
    }
  }
  TWIN8_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int row = top + own_column(i);
    TWIN8_UNROLL
    for (int n = 0; n < kOfWave * kLines; ++n) {
      const int f = n / kLines, line = n % kLines;
      atomic_add(sums.group(row, FIRST_KEY / kSide + first + f) + tiles::slot_of(matrix::own_line(line)),
                 in(of_q[f], line, i));
    }
  }
  if (const int i = matrix::own_line(0); sums_scores && i < 4) {
    float total = in(totals, 0, 0);
    TWIN8_UNROLL
    for (int other = 1; other < 4; ++other) total = i == other ? in(totals, 0, other) : total;
    atomic_add(&sums.of_scores[top + own_column(i)], total);
  }
}

TWIN8_KERNEL(kThreads) attention_backward(Backward b, OutputRows of_k, OutputRows of_v, u32 heads_together) {
  await_earlier_kernels();
  start_next_kernel();
  const Problem& p = b.problem;
  const KeyTile keys(p, heads_together);
  if (!keys.count) return;

  WaveKeys wave(p, keys);
  if (Walk<kSide> walk(p, keys); !walk.has_ended()) {
    Stream stream(b, keys);
    if constexpr (kHasKeys) transpose_keys(p.tiles.keys[keys.index]);
    stream.advance();
    TWIN8_ROLLED
    for (; !walk.has_ended(); walk.advance(p)) {
      block_barrier();
      wave.add_step(p, Edge(keys, walk.row));
      block_barrier();
      stream.advance();
      if constexpr (kHasKeys) add_to_queries(b.sums[walk.tile(p, keys)], walk.row % kQueries);
    }
  }
  wave.write(p, keys, of_k, of_v);
}

}  // namespace twin8
