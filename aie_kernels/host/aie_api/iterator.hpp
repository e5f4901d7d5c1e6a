// Iterators over the vectors of an array.
#pragma once

#include "vector.hpp"

namespace aie {

namespace host {

// What `*it` gives. It reads as a vector, and assigning to it stores. A named copy is a plain vector.
template <class T, unsigned N> class Place : public vector<T, N> {
  T *pointer;

public:
  AIE_INLINE explicit Place(T *p) : vector<T, N>(load_v<N>(p)), pointer(p) {}
  Place(const Place &) = default;

  AIE_INLINE void operator=(const vector<T, N> &v) && {
    refund(kLoads, steps(v.bits(), kMemoryBits));
    store_v(pointer, v);
  }
  AIE_INLINE void operator=(const Place &v) && { static_cast<Place &&>(*this) = vector<T, N>(v); }
  AIE_INLINE void operator=(const vector<T, N> &v) & { vector<T, N>::operator=(v); }
  AIE_INLINE void operator=(const Place &v) & { vector<T, N>::operator=(v); }
};

template <class T, unsigned N> class Iterator {
  static constexpr int kStep = N * kBits<__remove_const(T)> / 8 / sizeof(T);
  T *pointer;

public:
  AIE_INLINE explicit Iterator(T *p) : pointer(p) {}

  AIE_INLINE auto operator*() const {
    if constexpr (__is_const(T))
      return load_v<N>(pointer);
    else
      return Place<T, N>(pointer);
  }
  AIE_INLINE auto operator[](int offset) const { return *(*this + offset); }
  AIE_INLINE Iterator operator+(int offset) const { return Iterator(pointer + offset * kStep); }
  AIE_INLINE Iterator operator-(int offset) const { return *this + -offset; }
  AIE_INLINE Iterator &operator+=(int offset) { return *this = *this + offset; }
  AIE_INLINE Iterator &operator-=(int offset) { return *this += -offset; }
  AIE_INLINE Iterator &operator++() { return *this += 1; }
  AIE_INLINE Iterator operator++(int) { return ++*this - 1; }
  bool operator==(const Iterator &) const = default;
};

} // namespace host

template <unsigned N, class T> AIE_INLINE auto begin_vector(T *base) { return host::Iterator<T, N>(base); }
template <unsigned N, class T> AIE_INLINE auto cbegin_vector(const T *base) { return begin_vector<N>(base); }
template <unsigned N, class T> AIE_INLINE auto begin_restrict_vector(T *base) {
  return begin_vector<N>(base);
}
template <unsigned N, class T> AIE_INLINE auto cbegin_restrict_vector(const T *base) {
  return begin_vector<N>(base);
}

} // namespace aie
