// Makes one tile of keys and values a block: it copies the keys, and rounds the values to FP8.
//
// A token's rounded values depend on no other token, since a mask may hide any of the others. Each is
// rounded at its own scale, to steps coarse enough that a scale 2^7 times as large holds them exactly.
// Tokens within that range of one another then share a scale.
#include "../block.cuh"
#include "attention_problem.cuh"

namespace twin8 {
namespace tiles {

struct Made {
  Keys* keys;
  Values* values;
  Scales* scales;
};

// Once `history` holds a maximum, this scale replaces the measured ones.
struct Delayed {
  const float *scale, *history;
};

constexpr u32 kBinade = 1 << 23, kSharedRange = 8 * kBinade;  // as differences of a float's bits

struct Shared {
  Values values;  // they are transposed through here
  float key_amax[kTokens], own_scale[kTokens], scale[kTokens];
  float factors[kTokens][2];  // to a token's own scale, and from that to its shared one
};

TWIN8_DEVICE Shared& memory() { return shared<Shared>(); }

// Lanes write rows that lie eight channels apart, which this spreads over the banks.
TWIN8_DEVICE u8* staged(int place) { return memory().values.chunk[0] + (place ^ (place >> 12 & 3) << 4); }

// Four tokens by eight channels: four loads, which give a word of codes for each channel.
struct Patch {
  static constexpr int kSlots = 4, kAcross = VALUE_SIZE / kPieceChannels;
  static constexpr int kOfThread = kTokens / kSlots * kAcross / kThreads;

  Words<4> pieces[kSlots];

  TWIN8_DEVICE static int channel() { return thread_index() % kAcross * kPieceChannels; }
  TWIN8_DEVICE static int slot(int turn) { return (turn * kThreads + thread_index()) / kAcross * kSlots; }
  TWIN8_DEVICE static int token(int turn, int i) { return column_in(slot(turn) + i); }
};

TWIN8_DEVICE Words<4> or_zeros(bool is_kept, Words<4> piece) {
  TWIN8_UNROLL
  for (u32& word : piece.word) word = is_kept ? word : 0;
  return piece;
}

// A piece that is not finite becomes zeros: in the backward pass, a hidden key is multiplied by 0.
TWIN8_DEVICE void copy_keys(const InputRows& k, const Element* first, int count, Keys& to) {
  constexpr int kAcross = kChunk / kPieceChannels, kDown = kThreads / kAcross;
  TWIN8_UNROLL
  for (int turn = 0; turn < kTokens / kDown; ++turn) {
    const int token = turn * kDown + thread_index() / kAcross, channel = thread_index() % kAcross * kPieceChannels;
    Words<4> pieces[kKeyChunks];
    TWIN8_UNROLL
    for (int i = 0; i < kKeyChunks; ++i) {
      pieces[i] = piece_of(k, first + token * k.token_stride, token < count, i * kChunk + channel);
    }
    float amax = 0.0f;
    TWIN8_UNROLL
    for (int i = 0; i < kKeyChunks; ++i) {
      const float of_piece = amax_of(pieces[i]);
      store(to.at(token, (i * kChunk + channel) * sizeof(Element)),
            or_zeros(to_bits(of_piece) < kInfBits, pieces[i]));
      amax = Maximum::of(amax, of_piece);
    }
    amax = across_lanes<Maximum, kAcross>(amax);
    if (channel == 0) store(&memory().key_amax[token], amax);
  }
}

// The largest and the least of the scales that pass the test, as bits. A whole wave calls it.
template <class Test>
TWIN8_DEVICE Words<2> ends_of(const float (&scales)[kTokens], Test counts) {
  u32 largest = 0, not_least = 0;
  TWIN8_UNROLL
  for (int first = 0; first < kTokens; first += kWave) {
    const u32 bits = load<u32>(&scales[first + thread_index() % kWave]);
    if (counts(bits)) largest = larger(largest, bits), not_least = larger(not_least, ~bits);
  }
  largest = wave_max(largest);
  return {largest, smaller(~wave_max(not_least), largest)};
}

TWIN8_DEVICE bool is_a_scale(u32 bits) { return bits != 0 && bits < kInfBits; }

TWIN8_DEVICE bool any_token_has(u32 own_scale) {
  bool has = false;
  TWIN8_ROLLED
  for (int first = 0; first < kTokens; first += 4) {
    TWIN8_UNROLL
    for (const u32 bits : load_words<4>(&memory().own_scale[first]).word) has |= bits == own_scale;
  }
  return has;
}

// If one scale cannot serve the whole tile, its tokens are parted where none has a binade. An outlier
// then leaves the others together.
TWIN8_DEVICE u32 shared_scale(u32 own) {
  const Words<2> ends = ends_of(memory().own_scale, is_a_scale);
  if (!is_a_scale(own)) return own;
  if (ends.word[0] - ends.word[1] < kSharedRange) return ends.word[0];
  u32 top = own;
  while (any_token_has(top + kBinade)) top += kBinade;
  return top - (top - own) / kSharedRange * kSharedRange;
}

// Brings a token's values within the codes.
TWIN8_DEVICE void scale_values(const Words<4>& piece, int token, bool is_delayed,
                               float (&scaled)[kPieceChannels]) {
  const Words<2> factors = load_words<2>(memory().factors[token]);
  const float to_own = from_bits(factors.word[0]), to_shared = from_bits(factors.word[1]);
  // Its last place is a token's finest step, so adding it rounds to a count of those.
  const float counter = is_delayed ? 0.0f : 0x1.8p23f * kLargestCode / (448 * 4);
  const Words<4> finite = or_zeros(to_own != 0.0f, piece);
  TWIN8_UNROLL
  for (int c = 0; c < kPieceChannels; ++c) {
    scaled[c] = (multiply_add(value_in(finite, c), to_own, counter) - counter) * to_shared;
    if constexpr (!kNativeFp8Saturates) scaled[c] = clamp_number(scaled[c], kLargestCode);
  }
}

}  // namespace tiles

TWIN8_KERNEL(kThreads)
attention_round(InputRows k, InputRows v, Sequences sequences, tiles::Made made, tiles::Delayed delayed) {
  using namespace tiles;
  await_earlier_kernels();
  start_next_kernel();
  const u32 tile = block_index(), head = tile / sequences.slots;
  const Slot slot(sequences, tile % sequences.slots, kTokens);
  const int count = sequences.is_gap(slot.sequence) ? 0 : slot.count, thread = thread_index();
  const bool is_delayed = delayed.history && load<float>(delayed.history) > 0.0f;

  Patch patches[Patch::kOfThread];
  const Element* values = v.at(head, slot.token());
  TWIN8_UNROLL
  for (int n = 0; n < Patch::kOfThread * Patch::kSlots; ++n) {
    const int turn = n / Patch::kSlots, i = n % Patch::kSlots, token = Patch::token(turn, i);
    patches[turn].pieces[i] = piece_of(v, values + token * v.token_stride, token < count, Patch::channel());
  }
  copy_keys(k, k.at(head, slot.token()), count, made.keys[tile]);
  TWIN8_UNROLL
  for (int n = 0; n < Patch::kOfThread * Patch::kSlots; ++n) {
    const int turn = n / Patch::kSlots, i = n % Patch::kSlots;
    const float amax = across_lanes<Maximum, Patch::kAcross>(amax_of(patches[turn].pieces[i]));
    if (Patch::channel() == 0) store(&memory().own_scale[Patch::token(turn, i)], measured_scale(amax));
  }
  block_barrier();

  if (thread < kTokens) {
    float own = load<float>(&memory().own_scale[thread]);
    if (is_delayed && !is_nan(own)) own = load<float>(delayed.scale) * (448.0f / kLargestCode);
    if (load<u32>(&memory().key_amax[thread]) >= kInfBits) own = from_bits(kNanBits);
    store(&memory().own_scale[thread], thread < count ? own : 0.0f);
  }
  block_barrier();
  if (thread < kTokens) {
    const float own = load<float>(&memory().own_scale[thread]), scale = from_bits(shared_scale(to_bits(own)));
    const bool has_values = is_a_scale(to_bits(own));
    store(memory().factors[thread],
          packed<F32, 2>([&](int i) { return has_values ? (i ? own / scale : 1.0f / own) : 0.0f; }));
    store(&memory().scale[thread], scale);
    store(&made.scales[tile].of_token[thread], scale);
  }
  block_barrier();
  if (thread < kWave) {
    const Words<2> ends = ends_of(memory().scale, [](u32 bits) { return bits != 0; });
    if (thread == 0) store(&made.scales[tile].largest, Words<4>{ends.word[0], ends.word[1]});
  }

  TWIN8_UNROLL
  for (int turn = 0; turn < Patch::kOfThread; ++turn) {
    float scaled[Patch::kSlots][kPieceChannels];
    TWIN8_UNROLL
    for (int i = 0; i < Patch::kSlots; ++i) {
      scale_values(patches[turn].pieces[i], Patch::token(turn, i), is_delayed, scaled[i]);
    }
    TWIN8_UNROLL
    for (int c = 0; c < kPieceChannels; ++c) {
      store(staged(swizzled(row_of(Patch::channel() + c), Patch::slot(turn))),
            encode<Patch::kSlots>([&](int i) { return scaled[i][c]; }));
    }
  }
  block_barrier();
  TWIN8_UNROLL
  for (int first = 0; first < int(sizeof(Values)); first += kThreads * kPieceBytes) {
    const int place = first + thread * kPieceBytes;
    store(made.values[tile].chunk[0] + place, load_words<4>(staged(place)));
  }
}

}  // namespace twin8
