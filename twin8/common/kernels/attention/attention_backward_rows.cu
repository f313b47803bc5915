// The backward pass's first kernel. A block has one tile of queries.
#include "../block.cuh"
#include "attention_gradients.cuh"

namespace twin8 {

TWIN8_KERNEL(kThreads)
attention_backward_rows(Backward b, InputRows out, const float* lse, const float* of_lse, const float* sinks,
                        float* of_sinks) {
  using namespace tiles;
  constexpr int kAcross = VALUE_SIZE / kPieceChannels, kDown = kThreads / kAcross, kTurns = kQueries / kDown;
  await_earlier_kernels();
  start_next_kernel();
  const Problem& p = b.problem;
  const u32 tile = block_index(), head = tile / p.queries.slots;
  const Slot slot(p.queries, tile % p.queries.slots, kQueries);
  if (!slot.count) return;

  const int channel = thread_index() % kAcross * kPieceChannels, top = thread_index() / kAcross;
  Words<4> gradients[kTurns], outputs[kTurns];
  float row_lse[kTurns];
  TWIN8_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = turn * kDown + top, token = slot.token() + row;
    gradients[turn] = piece_of(b.of_out, b.of_out.at(head, token), row < slot.count, channel);
    outputs[turn] = piece_of(out, out.at(head, token), row < slot.count, channel);
    row_lse[turn] = row < slot.count ? load<float>(lse + p.entry(head, token)) : 0.0f;
  }
  for (u32 byte = thread_index() * kPieceBytes; byte < sizeof(QuerySums::patches); byte += kThreads * kPieceBytes) {
    store(reinterpret_cast<u8*>(b.sums + tile) + byte, Words<4>{});
  }

  TWIN8_UNROLL
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = turn * kDown + top;
    const float scale = measured_scale(across_lanes<Maximum, kAcross>(amax_of(gradients[turn])));
    const float to_code = fast_reciprocal(scale);
    const auto codes = encode<kPieceChannels>([&](int c) { return value_in(gradients[turn], c) * to_code; });
    store(b.codes[tile].at(row, channel), codes);

    // The mean is of the rounded gradient, as the mainloop's terms are, so that their errors cancel.
    // The sink's gradient needs no such care.
    float rounded[2][4], mean = 0.0f, exact_mean = 0.0f;
    decode_word(codes.word[0], rounded[0]), decode_word(codes.word[1], rounded[1]);
    TWIN8_UNROLL
    for (int c = 0; c < kPieceChannels; ++c) {
      mean = multiply_add(rounded[c / 4][c % 4] * scale, value_in(outputs[turn], c), mean);
      exact_mean = multiply_add(value_in(gradients[turn], c), value_in(outputs[turn], c), exact_mean);
    }
    mean = across_lanes<Sum, kAcross>(mean);
    if (sinks) exact_mean = across_lanes<Sum, kAcross>(exact_mean);
    if (channel != 0) continue;

    float of_sink = 0.0f;
    if (row < slot.count) {
      const i64 entry = p.entry(head, slot.token() + row);
      const float given = of_lse ? load<float>(of_lse + entry) : 0.0f;
      const float sink = sinks ? load<float>(sinks + head % p.q.heads) : minus_infinity();
      const bool has_sink = sink != minus_infinity();
      const float share = fast_exp2((sink - row_lse[turn]) * kLog2E);
      store(of_sinks + entry, has_sink ? (given - exact_mean) * share : 0.0f);
      mean -= given, of_sink = has_sink ? -mean * share : 0.0f;
    }
    store(&b.sums[tile].of_scores[row], of_sink);
    RowTerms& terms = b.terms[tile];
    store(&terms.bias[slot_of(row)], -row_lse[turn] * kLog2E);
    store(&terms.mean[slot_of(row)], RowTerms::with_scale(mean, scale));
  }
}

}  // namespace twin8
