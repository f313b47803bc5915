// The maths functions of CUDA and HIP, for a user's kernel on the host. The C library computes
// them. Its header stays out, since it declares names such as y1 that a kernel may want.
#pragma once

#undef __log2f

#define TWIN8_UNARY(name)             \
  extern "C" double name(double);     \
  extern "C" float name##f(float);    \
  inline float name(float x) { return name##f(x); }
#define TWIN8_BINARY(name)                                                      \
  extern "C" double name(double, double);                                       \
  extern "C" float name##f(float, float);                                       \
  inline float name(float x, float y) { return name##f(x, y); }                 \
  template <class X, class Y>                                                   \
  auto name(X x, Y y) { return name(decltype(x + y + 0.0f)(x), decltype(x + y + 0.0f)(y)); }

TWIN8_UNARY(sqrt) TWIN8_UNARY(cbrt) TWIN8_UNARY(exp) TWIN8_UNARY(exp2)
TWIN8_UNARY(exp10) TWIN8_UNARY(expm1) TWIN8_UNARY(log) TWIN8_UNARY(log2)
TWIN8_UNARY(log10) TWIN8_UNARY(log1p) TWIN8_UNARY(sin) TWIN8_UNARY(cos)
TWIN8_UNARY(tan) TWIN8_UNARY(asin) TWIN8_UNARY(acos) TWIN8_UNARY(atan)
TWIN8_UNARY(sinh) TWIN8_UNARY(cosh) TWIN8_UNARY(tanh) TWIN8_UNARY(asinh)
TWIN8_UNARY(acosh) TWIN8_UNARY(atanh) TWIN8_UNARY(erf) TWIN8_UNARY(erfc)
TWIN8_UNARY(tgamma) TWIN8_UNARY(lgamma) TWIN8_UNARY(fabs) TWIN8_UNARY(floor)
TWIN8_UNARY(ceil) TWIN8_UNARY(trunc) TWIN8_UNARY(round) TWIN8_UNARY(rint)
TWIN8_UNARY(nearbyint) TWIN8_UNARY(logb)
TWIN8_BINARY(pow) TWIN8_BINARY(fmin) TWIN8_BINARY(fmax) TWIN8_BINARY(fmod)
TWIN8_BINARY(atan2) TWIN8_BINARY(hypot) TWIN8_BINARY(copysign) TWIN8_BINARY(remainder)
TWIN8_BINARY(fdim) TWIN8_BINARY(nextafter)

extern "C" {
double fma(double, double, double), ldexp(double, int);
float fmaf(float, float, float), ldexpf(float, int), scalbnf(float, int);
long lrintf(float), lroundf(float);
long long llrintf(float), llroundf(float);
int ilogbf(float);
}

inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline float rsqrtf(float x) { return 1 / sqrt(double(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float sinpif(float x) { return sin(M_PI * fmod(double(x), 2.0)); }
inline float cospif(float x) { return cos(M_PI * fmod(double(x), 2.0)); }
inline float normcdff(float x) { return erfc(-x / sqrt(2.0)) / 2; }
inline float fdividef(float x, float y) { return x / y; }

// The results pass through here, so that their stores are checked.
inline void sincosf(float x, float* sine, float* cosine) { *sine = sinf(x), *cosine = cosf(x); }
inline float frexpf(float x, int* exponent) {
  int found;
  const float fraction = __builtin_frexp(x, &found);
  return *exponent = found, fraction;
}
inline float modff(float x, float* whole) {
  *whole = truncf(x);
  return copysignf(__builtin_isinf(x) ? 0.0f : x - truncf(x), x);
}

template <class T> bool isnan(T x) { return __builtin_isnan(+x); }
template <class T> bool isinf(T x) { return __builtin_isinf(+x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(+x); }
template <class T> bool signbit(T x) { return __builtin_signbit(+x); }
template <class T> auto abs(T x) { return x <= 0 ? 0 - x : +x; }

// As fmin and fmax do, these drop a NaN.
template <class X, class Y> auto min(X x, Y y) { return y < x || x != x ? +y : +x; }
template <class X, class Y> auto max(X x, Y y) { return y > x || x != x ? +y : +x; }

// A GPU's fast forms are less exact than these.
#define TWIN8_FAST(name) inline float __##name(float x) { return name(x); }
TWIN8_FAST(expf) TWIN8_FAST(exp10f) TWIN8_FAST(logf) TWIN8_FAST(log2f)
TWIN8_FAST(log10f) TWIN8_FAST(sinf) TWIN8_FAST(cosf) TWIN8_FAST(tanf)
inline float __powf(float x, float y) { return powf(x, y); }
inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }

inline int __float2int_rn(float x) { return x != x ? 0 : fmin(fmax(rint(double(x)), INT_MIN), INT_MAX); }
inline float __int2float_rn(int x) { return x; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
