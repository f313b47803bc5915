// Types and helpers that every platform shares.
#pragma once

namespace twin8 {
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
}  // namespace twin8

#define TWIN8_DEVICE __attribute__((device, always_inline)) inline
#define TWIN8_UNROLL _Pragma("unroll")
#define TWIN8_PRAGMA(text) _Pragma(#text)
#define TWIN8_UNROLL_BY(count) TWIN8_PRAGMA(unroll count)
#define TWIN8_ROLLED _Pragma("unroll 1")

namespace twin8 {

// N 32-bit words that move in one instruction.
template <int N>
struct alignas(4 * N) Words {
  u32 word[N];
};

template <class T>
TWIN8_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
TWIN8_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}

TWIN8_DEVICE u64 ceil_div(u64 a, u64 b) { return (a + b - 1) / b; }

}  // namespace twin8
