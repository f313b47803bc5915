// What kernels commonly take from the C library's headers, which the run-time compilers lack.
#pragma once

typedef decltype(sizeof(0)) size_t;
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
#if defined(__HIPCC_RTC__)
// Its releases differ on whether these two exist, and on whether they are long or long long.
#define int64_t twin8_int64_t
#define uint64_t twin8_uint64_t
#endif
typedef long long int64_t;
typedef unsigned long long uint64_t;

#if !defined(INFINITY)
#define INFINITY __builtin_bit_cast(float, 0x7F800000)
#endif
#if !defined(NAN)
#define NAN __builtin_bit_cast(float, 0x7FC00000)
#endif
#if !defined(FLT_MAX)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#endif
#if !defined(INT_MAX)
#define INT_MAX 2147483647
#endif
#if !defined(INT_MIN)
#define INT_MIN (-INT_MAX - 1)
#endif
#if !defined(UINT_MAX)
#define UINT_MAX 4294967295u
#endif
#if !defined(M_PI)
#define M_PI 3.14159265358979323846
#endif
