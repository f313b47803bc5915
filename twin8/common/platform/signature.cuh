// Has the compiler describe a kernel's parameters in a table, which the host finds in the code
// object. The source is therefore the only place that gives their order, types and layout.
// backends/signature.py writes the table's rows, and reads them.
#pragma once

#define TWIN8_CONSTANT __attribute__((device)) constexpr
#if defined(__CUDACC_RTC__)
// NVRTC has no offsetof without a header. This is what that macro stands for there.
#define TWIN8_OFFSET(type, member) unsigned(__INTADDR__(&static_cast<type*>(nullptr)->member))
#else
#define TWIN8_OFFSET(type, member) __builtin_offsetof(type, member)
#endif

namespace twin8::signature {

// `Kind` in backends/signature.py.
enum Kind : unsigned {
  kOther, kBool, kSigned, kUnsigned, kFloat, kPointer, kBfloat, kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz
};

struct Row {
  unsigned offset, size, alignment;  // an array's size is that of one element
  unsigned count;                    // of an array's elements, or 0
  unsigned kind;
  unsigned pointee_kind, pointee_size;
  unsigned has_more_fields;  // than the host names
};

template <class T, bool = __is_enum(T)>
struct Number {
  static constexpr unsigned kKind = kOther, kSize = 0;
};
template <class T>
struct Number<T, true> : Number<__underlying_type(T)> {};

#define TWIN8_NUMBER(type, kind)                                   \
  template <>                                                      \
  struct Number<type> {                                            \
    static constexpr unsigned kKind = kind, kSize = sizeof(type);  \
  };
#define TWIN8_INTEGERS(type) TWIN8_NUMBER(signed type, kSigned) TWIN8_NUMBER(unsigned type, kUnsigned)
TWIN8_NUMBER(bool, kBool)
TWIN8_NUMBER(char, kSigned)
TWIN8_NUMBER(float, kFloat)
TWIN8_NUMBER(double, kFloat)
TWIN8_INTEGERS(char)
TWIN8_INTEGERS(short)
TWIN8_INTEGERS(int)
TWIN8_INTEGERS(long)
TWIN8_INTEGERS(long long)

template <class T>
struct Bare {
  using Type = T;
  static constexpr unsigned kCount = 0;
};
template <class T>
struct Bare<volatile T> : Bare<T> {};
template <class T>
struct Bare<const T> : Bare<T> {};
template <class T>
struct Bare<const volatile T> : Bare<const T> {};

template <class T>
struct Array : Bare<T> {};
template <class T, decltype(sizeof(0)) N>
struct Array<T[N]> : Bare<T> {
  static constexpr unsigned kCount = N;
};

template <class T>
using Element = typename Array<T>::Type;

template <class T>
struct Pointee : Number<T> {
  using Of = Number<void>;
};
template <class T>
struct Pointee<T*> {
  using Of = Number<typename Bare<T>::Type>;
  static constexpr unsigned kKind = kPointer;
};

template <class T>
TWIN8_CONSTANT Row row(unsigned offset, unsigned has_more_fields) {
  using P = Pointee<Element<T>>;
  return {offset,       sizeof(Element<T>), alignof(Element<T>), Array<T>::kCount, P::kKind,
          P::Of::kKind, P::Of::kSize,       has_more_fields};
}

template <int kIndex, class First, class... Rest>
struct At : At<kIndex - 1, Rest...> {};
template <class First, class... Rest>
struct At<0, First, Rest...> {
  using Type = First;
};

template <class Function>
struct Parameters;
template <class... Types>
struct Parameters<void(Types...)> {
  static constexpr int kCount = sizeof...(Types);
  template <int kIndex>
  using Type = typename At<kIndex, Types..., void>::Type;

  struct Table {
    Row rows[kCount + 1];
  };
  // For a user's kernel, whose parameters the host does not know beforehand.
  static TWIN8_CONSTANT Table table(Row head) { return {{head, row<Types>(0, 0)...}}; }
};
template <class... Types>
struct Parameters<void(Types...) noexcept> : Parameters<void(Types...)> {};

}  // namespace twin8::signature
