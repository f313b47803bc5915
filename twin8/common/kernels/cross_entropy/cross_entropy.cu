// Each row's loss, by an online softmax over one read of its logits. Parameter: INPUT.
#include "../../platform/softmax.cuh"
#include "logits.cuh"

namespace twin8 {

// Maximum compares bits as unsigned integers, so signed numbers go through it in that order.
TWIN8_DEVICE float largest_in_block(float value) {
  const u32 bits = to_bits(value), rank = bits & kSignBit ? ~bits : bits | kSignBit;
  const u32 top = to_bits(across_block<Maximum, void>(from_bits(rank)));
  return from_bits(top & kSignBit ? top ^ kSignBit : ~top);
}

// The log-sum-exp is peak + log(total). Adding them would round the log away beside a large peak.
struct Softmax {
  float peak, total;
};

TWIN8_DEVICE Softmax softmax_of(const Bits* logits, const Row& row) {
  const float edge = row.has_edge ? Logit::at(logits + row.start + row.edge)[0] : minus_infinity();
  // The lowest finite number, so that -Inf is never subtracted from -Inf. NaN and +Inf end up as a
  // total of NaN.
  float peak = from_bits(kSignBit | (kInfBits - 1)), total = 0.0f;
  for (int first = thread_index(); first < row.vectors; first += kVectorsPerStep) {
    Logits x[kInFlight];
    row.read(logits, first, x);
    float raised = peak, sums[kInFlight] = {};
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight * kWidth; ++i) {
      raised = larger_number(raised, x[i / kWidth][i % kWidth]);
    }
    TWIN8_UNROLL
    for (int i = 0; i < kInFlight * kWidth; ++i) {
      sums[i / kWidth] += exp_below(raised, x[i / kWidth][i % kWidth]);
    }
    total *= exp_below(raised, peak);
    peak = raised;
    TWIN8_UNROLL
    for (const float sum : sums) total += sum;
  }
  const float top = largest_in_block(larger_number(peak, edge));
  return {top, across_block<Sum, void>(total * exp_below(top, peak) + exp_below(top, edge))};
}

// With a `length`, the labels are sequences of that length, and each row takes the next one's.
// `targets` gets each row's column, or -1 if the row is ignored.
TWIN8_KERNEL(kThreads) cross_entropy(const Bits* logits, const i64* labels, float* losses,
                                     float* softmaxes, int* targets, int cols, u32 length,
                                     i64 ignore_index) {
  const u32 index = block_index();
  const bool is_last = length && (index + 1) % length == 0;
  const Row row(cols);
  await_earlier_kernels();
  start_next_kernel();

  const i64 label = is_last ? ignore_index : load<i64>(labels + index + (length != 0));
  // A label out of range keeps these, which makes the row's gradient NaN too.
  float loss = from_bits(kNanBits);
  Softmax softmax = {loss, loss};
  int target = 0;
  if (label == ignore_index) {
    loss = 0.0f, softmax = {0.0f, 0.0f}, target = -1;
  } else if (u64(label) < u64(cols)) {
    const float chosen = Logit::at(logits + row.start + label)[0];
    softmax = softmax_of(logits, row), target = label;
    loss = multiply_add(fast_log2(softmax.total), 0.69314718f, softmax.peak - chosen);
  }
  if (thread_index() == 0) {
    store(losses + index, loss);
    store(softmaxes + 2 * i64(index), softmax.peak);
    store(softmaxes + 2 * i64(index) + 1, softmax.total);
    store(targets + index, target);
  }
}

}  // namespace twin8
