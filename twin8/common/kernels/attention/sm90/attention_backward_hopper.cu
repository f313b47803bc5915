// Attention's backward pass on Hopper. Parameters: STAGES and SHARED_BYTES.
//
// A producer warpgroup fills a ring of stages, each with a tile of queries. Two consumer warpgroups
// have 64 keys each. q's gradient needs the score gradients of both, so it is found a step late: the
// warpgroups then need not keep in step, and one's WGMMAs run while the other has its exponentials.
#include "../attention_backward.cuh"
#include "attention_wgmma.cuh"
#include "../../../platform/sm90/ring.cuh"

namespace twin8 {
namespace sm90 {

constexpr int kCopiers = kWarpgroupWaves * kWave;
constexpr int kWgmmaK = 16;  // in 16 bits

struct Note {
  Edge edge;
  u32 is_edge, tile;
};

struct Shared {
  alignas(1024) tiles::Keys keys;
  tiles::Chunks<kTokens, VALUE_SIZE> values;  // by token
  tiles::Chunks<kTokens, 2 * kQueries> of_scores[2];
  u32 ones[kWgmmaK * kBoxBytes / 4];
  tiles::Chunks<kQueries, 2 * KEY_SIZE> q[STAGES];
  tiles::Chunks<kQueries, 2 * kValuePart> of_out[STAGES];
  GradientCodes codes[STAGES];
  RowTerms terms[STAGES];
  QuerySums::Patch of_q[kWaves];
  Note notes[STAGES];
  Barrier full[STAGES], free[STAGES], has_keys;
  Barrier handed_over;  // every wave has written a step's score gradients, and has used the step's before

  TWIN8_DEVICE void set_up() {
    const int thread = thread_index();
    if (thread < STAGES) full[thread].set_up(kCopiers + 1), free[thread].set_up(kWaves * kWave);
    if (thread == 0) has_keys.set_up(1 + kWaves), handed_over.set_up(kWaves);
    fence_for_tma();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

TWIN8_DEVICE Shared& memory() { return dynamic_shared<Shared>(); }

TWIN8_DEVICE void produce(const Backward& b, const KeyTile& keys) {
  const Problem& p = b.problem;
  Shared& to = memory();
  const bool leads = thread_index() % kCopiers == 0;
  if (leads) {
    to.has_keys.arrive_and_expect(sizeof(to.keys));
    tma_load_bulk(to.keys, p.tiles.keys[keys.index], to.has_keys);
  }
  Cursor cursor;
  for (Walk<kQueries> walk(p, keys); !walk.has_ended(); walk.advance(p), cursor.step()) {
    const u32 stage = cursor.stage, head = walk.head(p, keys), tile = walk.tile(p, keys);
    const Edge edge(keys, walk.row);
    to.free[stage].wait(cursor.phase ^ 1);
    if (leads) {
      to.notes[stage] = {edge, edge.hides_any(kQueries), tile};
      to.full[stage].arrive_and_expect(sizeof(GradientCodes) + sizeof(RowTerms));
      tma_load_bulk(to.codes[stage], b.codes[tile], to.full[stage]);
      tma_load_bulk(to.terms[stage], b.terms[tile], to.full[stage]);
    }
    const int token = keys.queries.start + walk.row;
    copy_rows<kCopiers>(to.q[stage], p.q, head, token, edge.rows, 0);
    if constexpr (kHasValues) copy_rows<kCopiers>(to.of_out[stage], b.of_out, head, token, edge.rows, FIRST_VALUE);
    await_copies();
    fence_for_tma();
    to.full[stage].arrive();
  }
}

// One wave's keys, and their gradients.
class Consumer {
 public:
  TWIN8_DEVICE Consumer(const Backward& b, const KeyTile& keys, int wave) : b_(b), wave_(wave) {
    const Problem& p = b.problem;
    TWIN8_UNROLL
    for (int line = 0; line < 2; ++line) value_scales_[line] = keys.value_scale(p, key(line));
    // A GEMM in FP8 cannot transpose its operands.
    const int token = thread_index() % kTokens;
    TWIN8_UNROLL
    for (int first = 0; first < VALUE_SIZE; first += 2 * tiles::kPieceBytes) {
      const int channel = first + thread_index() / kTokens * tiles::kPieceBytes;
      Words<4> piece;
      TWIN8_UNROLL
      for (int i = 0; i < 4; ++i) {
        piece.word[i] = tiles::value_word(p.tiles.values[keys.index], token, channel + 4 * i);
      }
      store(memory_.values.at(token, channel), piece);
    }
    for (u32 i = thread_index(); i < sizeof(Shared::ones) / 4; i += kWaves * kWave) memory_.ones[i] = kTwoOnes;
    fence_for_tma();
    memory_.has_keys.arrive_as_wave();
    memory_.has_keys.wait(0);
  }

  TWIN8_DEVICE void run(int steps) {
    u32 previous_tile = 0;
    if (warpgroup() == 1) pass_turn(1);
    for (int step = 0; step < steps; ++step, cursor_.step()) {
      memory_.full[cursor_.stage].wait(cursor_.phase);
      const Note& note = memory_.notes[cursor_.stage];
      const bool is_edge = note.is_edge;
      await_turn(warpgroup());
      start_scores();
      pass_turn(warpgroup());
      const u32 seen = from_lane(is_edge, 0) ? seen_by_lane(note.edge) : kAllSeen;
      find_weights(seen);
      start_value_gradients();
      find_score_gradients(seen);
      hand_over(step);
      // The first step's product is of nothing, and is dropped. A branch would serialize the WGMMAs.
      start_query_gradients(step - 1);
      start_key_gradients();
      tma_store_wait();
      __syncwarp();
      wgmma_wait<1>();
      stage_query_gradients();
      fence_for_tma();
      memory_.handed_over.arrive_as_wave();
      add_query_gradients(previous_tile, step > 0);
      previous_tile = note.tile;
      wgmma_wait<0>();
      of_k_.fence_registers(), of_v_.fence_registers();
      memory_.free[cursor_.stage].arrive();  // every lane, since each has read the note
    }
    if (warpgroup() == 0) await_turn(0);
    memory_.handed_over.wait((steps - 1) & 1);
    start_query_gradients(steps - 1);
    tma_store_wait();
    __syncwarp();
    wgmma_wait<0>();
    stage_query_gradients();
    fence_for_tma();
    add_query_gradients(previous_tile, steps > 0);
    tma_store_wait();
  }

  TWIN8_DEVICE void write(const KeyTile& keys, const OutputRows& of_k, const OutputRows& of_v) {
    if constexpr (kHasKeys) write(of_k_, keys, of_k, FIRST_KEY, b_.problem.scale);
    if constexpr (kHasValues) write(of_v_, keys, of_v, FIRST_VALUE, 1.0f);
  }

 private:
  static constexpr int kSlices = kQueries / kWgmmaK, kOwnQueries = kQueries / 4;
  static constexpr int kChunkBytes = kQueries * kBoxBytes;
  static constexpr int kFirstChunk = kHasKeys ? FIRST_KEY / tiles::kChunk : 0;
  static constexpr u32 kAllSeen = ~0u;
  // For q's gradient, the warpgroups have a chunk of channels each, or else half of the keys each.
  static constexpr bool kSplitsChannels = kKeyPart > tiles::kChunk;

  struct Terms {
    Words<4> of_slice[kSlices];

    TWIN8_DEVICE float operator[](int i) const { return from_bits(of_slice[i / 4].word[i % 4]); }
  };

  TWIN8_DEVICE int warpgroup() const { return wave_ / kWarpgroupWaves; }
  TWIN8_DEVICE int key(int line) const { return wave_ * kWgmmaRows / kWarpgroupWaves + Fragment::own_line(line); }
  TWIN8_DEVICE int own_chunk() const { return kFirstChunk + kSplitsChannels * warpgroup(); }

  TWIN8_DEVICE void start_scores() {
    wgmma_fence();
    scores_.start_product<false>(memory_.keys, warpgroup() * kWgmmaRows, memory_.q[cursor_.stage]);
    wgmma_commit();
    products_.start_product<true>(memory_.values, warpgroup() * kWgmmaRows, memory_.codes[cursor_.stage]);
    wgmma_commit();
  }

  // A bit for each of a lane's scores, the first line's in the low half.
  TWIN8_DEVICE u32 seen_by_lane(const Edge edge) const {
    const auto before = [](int query) {
      query = larger(smaller(query, kQueries), 0);
      return (1u << (query / 8 * 2 + larger(smaller(query % 8 - Fragment::own_run(0), 2), 0))) - 1;
    };
    const auto of_line = [&](int line) { return before(edge.end(key(line))) & ~before(edge.top(key(line))); };
    return of_line(0) | of_line(1) << kOwnQueries;
  }

  // Beside WGMMAs that read shared memory a load is slow, so these start long before their use.
  TWIN8_DEVICE static Terms own_terms(const float (&of_rows)[kQueries]) {
    Terms terms;
    TWIN8_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      terms.of_slice[slice] = load_words<4>(of_rows + slice * kWgmmaK + lane() % 4 * 4);
    }
    return terms;
  }

  // `value(line, i)` gives each of a lane's elements. Hidden ones become zeros, even if they were NaN.
  template <class Value>
  TWIN8_DEVICE static void make_operand(Held (&operand)[kSlices], u32 seen, Value value) {
    TWIN8_UNROLL
    for (int n = 0; n < kOwnQueries; ++n) {
      const int line = n % 2, i = n - line;
      operand[i / 4][i / 2 % 2][line] = INPUT::pair(value(line, i), value(line, i + 1));
    }
    if (any_lane(seen != kAllSeen)) {
      TWIN8_UNROLL
      for (int n = 0; n < kOwnQueries; ++n) {
        const int line = n % 2, i = n - line;
        const u32 bits = seen >> (line * kOwnQueries + i);
        operand[i / 4][i / 2 % 2][line] &= (bits & 1 ? 0xFFFFu : 0) | (bits & 2 ? 0xFFFF0000u : 0);
      }
    }
    TWIN8_UNROLL
    for (Held& each : operand) fence_operand(each);
  }

  TWIN8_DEVICE void find_weights(u32 seen) {
    const Terms biases = own_terms(memory_.terms[cursor_.stage].bias);
    wgmma_wait<1>();
    scores_.fence_registers();
    make_operand(weights_, seen,
                 [&](int line, int i) { return probability_of(b_.problem, scores_(line, i), biases[i]); });
    means_ = own_terms(memory_.terms[cursor_.stage].mean);
  }

  TWIN8_DEVICE void find_score_gradients(u32 seen) {
    wgmma_wait<1>();
    products_.fence_registers();
    make_operand(of_scores_, seen, [&](int line, int i) {
      return score_gradient(scores_(line, i), products_(line, i), value_scales_[line], means_[i]);
    });
  }

  TWIN8_DEVICE void hand_over(int step) {
    memory_.handed_over.wait((step - 1) & 1);
    const int row = wave_ * kWgmmaRows / kWarpgroupWaves + lane() % 16;
    TWIN8_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      const Held& own = of_scores_[slice];
      u8* place = memory_.of_scores[step & 1].chunk[0] +
                  tiles::swizzled(row, (2 * slice + lane() / 16) * tiles::kPieceBytes);
      stmatrix_x4(place, {own[0][0], own[0][1], own[1][0], own[1][1]});
    }
  }

  // Ones stand in for the next chunk of the keys, so that the GEMM also sums the score gradients.
  TWIN8_DEVICE void start_query_gradients(int step) {
    const int skipped = kSplitsChannels ? 0 : warpgroup() * kWgmmaRows * kBoxBytes;
    const u8* keys = memory_.keys.chunk[0] + own_chunk() * sizeof(tiles::Keys::chunk[0]) + skipped;
    const u64 a = transposed_descriptor(memory_.of_scores[step & 1].chunk[0] + skipped, 0);
    const u64 b = transposed_descriptor(keys, shared_address(memory_.ones) - shared_address(keys));
    wgmma_fence();
    TWIN8_UNROLL
    for (int first = 0; kHasKeys && first < (kSplitsChannels ? kTokens : kWgmmaRows); first += kWgmmaK) {
      const int bytes = first * kBoxBytes;
      of_q_.add_16_bit<true>(advanced(a, bytes), advanced(b, bytes - (bytes << 16)), first > 0);
    }
    wgmma_commit();
  }

  template <bool kExists, int N>
  TWIN8_DEVICE static void start_gradients(Sums<N>& sums, const Held (&operand)[kSlices], const u8* chunks) {
    const u64 rows = transposed_descriptor(chunks, kChunkBytes);
    wgmma_fence();
    TWIN8_UNROLL
    for (int i = 0; kExists && i < kSlices; ++i) {
      sums.add_16_bit(operand[i], advanced(rows, i * kWgmmaK * kBoxBytes));
    }
    wgmma_commit();
  }

  TWIN8_DEVICE void start_value_gradients() {
    start_gradients<kHasValues>(of_v_, weights_, memory_.of_out[cursor_.stage].chunk[0]);
  }

  TWIN8_DEVICE void start_key_gradients() {
    start_gradients<kHasKeys>(of_k_, of_scores_, memory_.q[cursor_.stage].chunk[kFirstChunk]);
  }

  TWIN8_DEVICE void stage_query_gradients() {
    if constexpr (!kHasKeys) return;
    of_q_.fence_registers();
    QuerySums::Patch& patch = memory_.of_q[wave_];
    TWIN8_UNROLL
    for (int n = 0; n < 2 * QuerySums::kGroups; ++n) {
      const int line = n % 2, group = n / 2;
      store(&patch.of_q[group][Fragment::own_line(line)][lane() % 4 * 4],
            packed<F32, 4>([&](int i) { return of_q_(line, 4 * group + i); }));
    }
  }

  // TMA adds them. Atomics from registers would hold up the loads from shared memory.
  TWIN8_DEVICE void add_query_gradients(u32 tile, bool exists) {
    __syncwarp();
    if (!kHasKeys || !exists) return;
    QuerySums& sums = b_.sums[tile];
    if (is_elected()) tma_add_bulk(sums.patches[wave_ % kWarpgroupWaves][own_chunk()], memory_.of_q[wave_]);
    if (const int line = lane() % 4; own_chunk() == 0 && line < 2) {
      constexpr int kOfOnes = tiles::kChunk / 4;
      atomic_add(&sums.of_scores[key(0) % kWgmmaRows + 8 * line], line ? of_q_(1, kOfOnes) : of_q_(0, kOfOnes));
    }
  }

  template <int N>
  TWIN8_DEVICE void write(Sums<N>& sums, const KeyTile& keys, const OutputRows& to, int first_channel,
                          float factor) const {
    TWIN8_UNROLL
    for (int n = 0; n < N / 4; ++n) {
      const int line = n / (N / 8), run = n % (N / 8);
      write_gradient<2>(to, keys, key(line), first_channel + Fragment::own_run(run),
                        [&](int c) { return sums(line, 2 * run + c) * factor; });
    }
  }

  const Backward& b_;
  int wave_;
  Shared& memory_ = held_in_a_register(memory());
  Cursor cursor_;
  float value_scales_[2];
  Terms means_;
  Sums<kQueries> scores_, products_;
  Held weights_[kSlices], of_scores_[kSlices];
  Sums<tiles::kChunk + 8> of_q_;
  Sums<kKeyPart> of_k_ = {};
  Sums<kValuePart> of_v_ = {};
};

}  // namespace sm90

TWIN8_KERNEL(sm90::kThreads)
attention_backward_hopper(const __grid_constant__ Backward b, OutputRows of_k, OutputRows of_v,
                          u32 heads_together) {
  using namespace sm90;
  const int wave = wave_index();
  memory().set_up();
  block_barrier();
  await_earlier_kernels();
  start_next_kernel();
  const KeyTile keys(b.problem, heads_together);
  if (!keys.count) return;

  if (wave >= kWaves) {
    setmaxnreg_dec<24>();
    produce(b, keys);
  } else {
    setmaxnreg_inc<240>();
    Consumer consumer(b, keys, wave);
    consumer.run(from_lane(Walk<kQueries>(b.problem, keys).steps(b.problem), 0));
    consumer.write(keys, of_k, of_v);
  }
}

}  // namespace twin8
