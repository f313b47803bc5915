// The forward pass's online softmax, from a step's scores to its probabilities in FP8. Parameter:
// SOFTCAP.
#pragma once

#include "../../platform/softmax.cuh"
#include "attention_steps.cuh"

namespace twin8 {

using matrix::kLines;

// What a step's product counts in, for each of a lane's rows. Exponents are in base 2.
struct Units {
  float base[kLines];   // the probabilities are relative to it; NaN if the step spoils the row
  float scale[kLines];  // of the values; where scales differ, 0 if the row takes nothing from the step
};

constexpr float kLowest = -3e38f;

// Turns a lane's scores into probabilities. `score(line, i)` is that of the tile's token `key(i)`.
class Softmax {
 public:
  static constexpr int kScores = kTokens / 4;

  TWIN8_DEVICE void start_item() {
    TWIN8_UNROLL
    for (float& each : peak_) each = kLowest;
  }

  // Caps and masks the scores. `row` is the wave's first. Without any flag, the step is not read.
  template <class Score, class Key>
  TWIN8_DEVICE static void mask(const Problem& p, const Step& step, u32 flags, int row, Score score, Key key) {
    if constexpr (SOFTCAP) {
      const float to_tanh = p.scale / p.softcap;
      for_each_score([&](int line, int i) { score(line, i) = fast_tanh(score(line, i) * to_tanh); });
    }
    // The keys' distances from a lane's first are constants.
    const auto own = [&](int line) { return row + matrix::own_line(line) - key(0); };
    if (flags & (Step::kHidesLateKeys | Step::kHidesEarlyKeys)) {
      const int first = step.first, last = step.last, end = step.count - 1 - key(0);
      if (flags & Step::kHidesLateKeys) {
        hide(score, [&](int line, int i) { return key(i) - key(0) > smaller(own(line) + last, end); });
      }
      if (flags & Step::kHidesEarlyKeys) {
        hide(score, [&](int line, int i) { return key(i) - key(0) < own(line) + first; });
      }
    }
  }

  // A step's base is its own largest score, which gives its probabilities all of FP8's range.
  template <class Score, class Key>
  TWIN8_DEVICE Units find_units(const Problem& p, const Step& step, u32 flags, Score score, Key key) {
    Units units;
    float largest_base = 0.0f;
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const float top = largest_of(line, score) * p.exponent_factor;
      peak_[line] = larger_number(peak_[line], top);
      units.base[line] = larger_number(top, peak_[line] - kDeepestBase), units.scale[line] = step.scale;
      bias_[line] = multiply_add(units.base[line], -kBinade, kCodeOfBase);
      largest_base += magnitude(units.base[line]);
    }
    if (any_lane(largest_base > kHuge) || flags & (Step::kIsMixed | Step::kScalesDiffer)) {
      // Other tokens leave only now, so that each is rounded as if the tile had one scale.
      if (flags & Step::kIsMixed) keep_own_tokens(step, score, key);
      TWIN8_UNROLL
      for (int line = 0; line < kLines; ++line) {
        const float largest = largest_of(line, score), top = largest * p.exponent_factor;
        if (magnitude(units.base[line]) > kHuge) subtract_exactly(line, largest, top - units.base[line], score);
        if (flags & Step::kScalesDiffer && !(top - units.base[line] > kLeastExponent)) units.scale[line] = 0.0f;
        if (top > (is_nan(step.scale) ? minus_infinity() : 0x1.FFFFFEp127f)) {
          units.base[line] = from_bits(kNanBits);
        }
      }
    }
    return units;
  }

  // The FP8 codes of four probabilities, from the line's score `first` on.
  //
  // A code is nearly linear in its value's logarithm, so it is found by one FMA, with no exponential.
  // That is at most 3% off, which adds little to the rounding's own error.
  template <class Score>
  TWIN8_DEVICE u32 codes(const Problem& p, int line, int first, Score score) const {
    const auto code = [&](int i) {
      return multiply_add(score(line, first + i), p.exponent_factor * kBinade, bias_[line]);
    };
    return whole_bytes({code(0), code(1), code(2), code(3)});
  }

 private:
  // A step that contributes less than this has a higher base, so that rescaling the accumulator to it
  // cannot overflow.
  static constexpr float kDeepestBase = 24.0f;
  static constexpr float kLeastExponent = -16.0f;  // anything less is a code of zero
  static constexpr float kHuge = 0x1p13f;
  // The base has the code 0x78. The fraction makes the others right on average.
  static constexpr float kBinade = 8 * kByteStep, kCodeOfBase = (0x78 - 0.458f) * kByteStep;

  template <class Use>
  TWIN8_DEVICE static void for_each_score(Use use) {
    TWIN8_UNROLL
    for (int i = 0; i < kLines * kScores; ++i) use(i % kLines, i / kLines);
  }

  template <class Score, class Test>
  TWIN8_DEVICE static void hide(Score score, Test is_hidden) {
    for_each_score(
        [&](int line, int i) { score(line, i) = is_hidden(line, i) ? minus_infinity() : score(line, i); });
  }

  // Uses two dependency chains, to hide the latency of each maximum.
  template <class Score>
  TWIN8_DEVICE static float largest_of(int line, Score score) {
    float chains[2] = {score(line, 0), score(line, 1)};
    TWIN8_UNROLL
    for (int i = 2; i < kScores; ++i) chains[i % 2] = larger_number(chains[i % 2], score(line, i));
    return largest_in_line(larger_number(chains[0], chains[1]));
  }

  template <class Score, class Key>
  TWIN8_DEVICE static void keep_own_tokens(const Step& step, Score score, Key key) {
    const u64 own[] = {step.members[0] >> key(0), step.members[1] >> key(0)};
    hide(score, [&](int, int i) { return !(own[2 * i / kScores] >> (key(i) - key(0)) % 64 & 1); });
  }

  // With a huge base, the bias's rounding error could push probabilities out of FP8's range.
  template <class Score>
  TWIN8_DEVICE void subtract_exactly(int line, float largest, float its_exponent, Score score) {
    bias_[line] = multiply_add(its_exponent, kBinade, kCodeOfBase);
    TWIN8_UNROLL
    for (int i = 0; i < kScores; ++i) score(line, i) -= larger_number(largest, kLowest);
  }

  float peak_[kLines], bias_[kLines];
};

}  // namespace twin8
