// How the forward pass adds up its steps, and writes its results. Parameter: OUTPUT.
#pragma once

#include "../vector.cuh"
#include "attention_softmax.cuh"

namespace twin8 {

constexpr u32 kFourOnes = Encoding::kFnuz ? 0x40404040 : 0x38383838;

// The softmax's denominators, and the units of the output accumulator. Those are the latest step's:
// its base, and its values' scale. The FMA that adds a step also rescales the accumulator.
class Totals {
 public:
  TWIN8_DEVICE void start_item() {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) base_[line] = kLowest, total_[line] = 0.0f, unit_[line] = 1.0f;
  }

  // Where scales differ, call this before `convert`. A step that is negligible beside the accumulator
  // is counted at a coarser scale. `acc(line, i)` is the lane's i-th accumulator.
  template <class Acc>
  TWIN8_DEVICE void limit(Units& next, Acc acc) {
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      float largest = 0.0f;
      TWIN8_UNROLL
      for (int i = 0; i < kChannels / 4; ++i) largest = larger_number(largest, magnitude(acc(line, i)));
      const float least = largest / kLargestSum * fast_exp2(base_[line] - next.base[line]) * unit_[line];
      next.scale[line] = next.scale[line] > 0.0f ? larger_number(next.scale[line], least) : unit_[line];
      unit_[line] = smaller(unit_[line], next.scale[line] * 0x1p120f);  // which keeps their ratio finite
    }
  }

  // Takes on a step's units, and gives the factor that brings the accumulator to them.
  TWIN8_DEVICE float convert(int line, const Units& next) {
    const float of_total = fast_exp2(base_[line] - next.base[line]);
    const float of_scale = unit_[line] * fast_reciprocal(next.scale[line]);
    total_[line] *= of_total, base_[line] = next.base[line], unit_[line] = next.scale[line];
    return of_total * of_scale;
  }

  TWIN8_DEVICE void spoil(int line) { total_[line] = from_bits(kNanBits); }

  // The total is of the rounded probabilities, so that the weights of v add up to one.
  TWIN8_DEVICE void add(int line, float of_step) { total_[line] += of_step; }

  // The epilogue. `row` is the wave's first.
  template <class Acc>
  TWIN8_DEVICE void write(const Attention& a, const Destination& to, int row, Acc acc) const {
    constexpr int kRun = tiles::kPieceChannels;
    TWIN8_UNROLL
    for (int line = 0; line < kLines; ++line) {
      const int own = in_one_register(row + matrix::own_line(line));  // or the mainloop would hold its offset
      const int first_channel = to.first_channel + matrix::own_piece() * kRun;
      const bool exists = own < to.rows, has_earlier = kIsPartial && a.earlier_lse && exists;
      const Merger merger(lse(line),
                          has_earlier ? load<float>(a.earlier_lse + to.first_entry + own) : minus_infinity(),
                          to.sink);
      if (exists && first_channel == 0) store(a.lse + to.first_entry + own, merger.lse);

      const float to_real =
          total_[line] == 0.0f ? 0.0f : fast_reciprocal(total_[line]) * merger.own_share * unit_[line];
      keep_within_range<OUTPUT>(line, to_real, acc);
      const i64 first = to.first_element + own * a.out.token_stride + first_channel;
      TWIN8_UNROLL
      for (int run = 0; run < kChannels / 4 / kRun; ++run) {
        const int on = 4 * run * kRun;
        const bool is_kept = exists && on < a.out.channels - first_channel;
        Vector<F32, kRun> earlier = {};
        if (has_earlier && is_kept) earlier = earlier.at(reinterpret_cast<const u32*>(a.earlier_out) + first + on);
        const auto result = Vector<OUTPUT, kRun>::of([&](int c) {
          const float real = acc(line, run * kRun + c) * to_real;
          return kIsPartial ? multiply_add(earlier[c], merger.earlier_share, real) : real;
        });
        if (is_kept) result.store_at(a.out.data + first + on);
      }
    }
  }

 private:
  static constexpr bool kIsPartial = sizeof(OUTPUT::Bits) == 4;  // only such results are merged
  static constexpr float kLargestExponent = Encoding::kFnuz ? 7.0f : 8.0f;  // that of a base's code
  static constexpr float kLargestSum = 0x1p60f;
  static constexpr float kLn2 = 0.69314718f;

  // Merges a row's result with an earlier one and a sink. What is absent has a log-sum-exp of -Inf.
  struct Merger {
    float lse, own_share, earlier_share;

    TWIN8_DEVICE Merger(float own, float earlier, float sink) {
      const float top = larger_number(larger_number(own, earlier), larger_number(sink, kLowest));
      const auto weight = [&](float of) { return fast_exp2((of - top) * kLog2E); };
      const float a = weight(own), b = weight(earlier), sum = a + b + weight(sink);
      const float to_share = sum == 0.0f ? 0.0f : fast_reciprocal(sum);
      lse = multiply_add(fast_log2(sum), kLn2, top);
      own_share = a * to_share, earlier_share = b * to_share;
    }
  };

  // The largest values of a 16-bit dtype round up in FP8, and must not come back as Inf.
  template <class Dtype, class Acc>
  TWIN8_DEVICE void keep_within_range(int line, float to_real, Acc acc) const {
    if constexpr (sizeof(typename Dtype::Bits) == 2) {
      constexpr float kLargest = Dtype::kIsBfloat ? 0x1.FEp127f : 65504.0f;
      if (!any_lane(unit_[line] > kLargest / tiles::kLargestCode)) return;
      const float bound = to_real > 0.0f ? kLargest * fast_reciprocal(to_real) : 0.0f;
      TWIN8_UNROLL
      for (int i = 0; i < kChannels / 4; ++i) acc(line, i) = clamp_number(acc(line, i), bound);
    }
  }

  TWIN8_DEVICE float lse(int line) const {
    return (base_[line] + (fast_log2(total_[line]) - kLargestExponent)) * kLn2;
  }

  float base_[kLines], total_[kLines], unit_[kLines];
};

}  // namespace twin8
