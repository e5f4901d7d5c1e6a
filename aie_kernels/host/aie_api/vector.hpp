// aie::vector, and the calls that make, load and store one.
#pragma once

#include "lanes.hpp"

namespace aie {

template <class T, unsigned N> class vector {
  using lane = typename host::Element<T>::lane;
  static constexpr bool kBf16 = __is_same(T, bfloat16);
  static_assert(N * host::kBits<T> >= 128 && N * host::kBits<T> <= 2048, "a vector has 128 to 2048 bits");

public:
  using value_type = T;
  static constexpr unsigned size() { return N; }
  static constexpr unsigned bits() { return N * host::kBits<T>; }

  vector() = default;

  template <class U> AIE_INLINE auto cast_to() const {
    using Result = vector<U, bits() / host::kBits<U>>;
    if constexpr (__is_same(T, U))
      return *this;
    else
      return Result(__builtin_bit_cast(typename Result::Lanes, lanes_), origin_);
  }

  template <unsigned M> AIE_INLINE vector<T, M> extract(unsigned index) const {
    vector<T, M> result(host::part<host::kLength<typename vector<T, M>::Lanes>>(lanes_, index), origin_);
    if constexpr (kBf16)
      result.floats_ = host::part<M>(floats_, index);
    return result;
  }

  template <unsigned M> AIE_INLINE vector &insert(unsigned index, const vector<T, M> &piece) {
    host::count_moves(piece.bits());
    return *this = vector(host::replaced(lanes_, index, piece.lanes_));
  }

  AIE_INLINE T get(unsigned index) const
    requires host::Real<T>
  {
    host::count(host::kSlotM, 1);
    return __builtin_bit_cast(T, lane(lanes_[index]));
  }
  AIE_INLINE const T operator[](unsigned index) const { return get(index); }

  template <unsigned M>
  AIE_INLINE vector<T, M> grow_replicate() const
    requires(M >= N && !host::Nibble<T>)
  {
    host::count_moves(512);
    vector<T, M> result(host::permute<M, [](unsigned i) { return i % N; }>(lanes_, lanes_));
    if constexpr (kBf16)
      result.floats_ = host::permute<M, [](unsigned i) { return i % N; }>(floats_, floats_);
    return result;
  }

  // To the next wider integer. The low nibble of a byte is the even lane.
  AIE_INLINE auto unpack() const {
    using Wider = typename host::Element<T>::wider;
    host::count(host::kSlotB, host::steps(2 * bits(), 512));
    if constexpr (host::Nibble<T>) {
      const auto fields = host::reinterpret<Wider>(host::nibbles(lanes_));
      return vector<Wider, N>(host::kSigned<T> ? (fields ^ 8) - 8 : fields);
    } else {
      return vector<Wider, N>(host::convert<Wider>(lanes_));
    }
  }

  // To the next narrower integer, by the saturation mode.
  AIE_INLINE auto pack() const {
    using Narrower = typename host::Element<T>::narrower;
    host::count(host::kSlotS, host::steps(bits() / 2, host::kMemoryBits));
    const auto limited = host::saturate<Narrower>(lanes_);
    if constexpr (host::Nibble<Narrower>) {
      const auto pairs = host::reinterpret<uint16>(limited) & 0x0f0f;
      return vector<Narrower, N>(host::convert<uint8>(pairs | pairs >> 4), host::Origin::narrowed);
    } else {
      return vector<Narrower, N>(host::convert<Narrower>(limited), host::Origin::narrowed);
    }
  }

  // The rest is for the host library, and is not part of aie_api.
  using Lanes = host::lanes<lane, bits() / 8 / sizeof(lane)>;

  AIE_INLINE explicit vector(Lanes lanes, host::Origin origin = host::Origin::computed)
      : lanes_(lanes), origin_(origin) {
    if constexpr (kBf16)
      floats_ = host::widen(lanes, origin);
  }

  // The lanes as numbers, and back. For bf16 they are floats, whose low halves must be zero.
  AIE_INLINE auto values() const {
    if constexpr (kBf16)
      return floats_;
    else
      return lanes_;
  }
  template <class V> AIE_INLINE static vector from_values(V values) {
    if constexpr (kBf16) {
      vector result(host::convert<uint16>(host::reinterpret<uint32>(values) >> 16));
      result.floats_ = values;
      return result;
    } else {
      return vector(values);
    }
  }

  Lanes lanes_;
  // A bf16 vector holds its values twice, as bits and as floats. The optimiser drops whichever is not used,
  // so a value that is made as a float and used as one is never narrowed.
  host::lanes<float, kBf16 ? N : 1> floats_;
  host::Origin origin_;
#if IRON_SIM || IRON_SIZING
  mutable bool is_spread_ = false; // it has been an operand of a bf16 mmul
#endif
};

template <unsigned N, class T> AIE_INLINE vector<T, N> load_v(const T *pointer) {
  typename vector<T, N>::Lanes lanes;
  host::access(pointer, sizeof lanes, false);
  __builtin_memcpy(&lanes, static_cast<const void *>(pointer), sizeof lanes);
  return vector<T, N>(lanes, host::Origin::loaded);
}

template <class T, unsigned N> AIE_INLINE T *store_v(T *pointer, const vector<T, N> &v) {
  const auto lanes = v.lanes_;
  // A narrowing or a move out of an accumulator fuses with the store.
  if (v.origin_ == host::Origin::narrowed)
    host::refund(host::kSlotS, host::steps(v.bits(), host::kMemoryBits));
  if (v.origin_ == host::Origin::shifted)
    host::refund(host::kSlotS, host::steps(N, 32));
  if (v.origin_ == host::Origin::accumulator)
    host::refund(host::kSlotM, host::steps(v.bits(), 512));
  host::access(pointer, sizeof lanes, true);
  if constexpr (!IRON_SIZING) // with no store, the host's own vector code falls away
    __builtin_memcpy(static_cast<void *>(pointer), &lanes, sizeof lanes);
  return pointer;
}

namespace host {

// A scalar operand. It is not counted: kernels pass only values that stay the same through a loop.
template <class T, unsigned N> AIE_INLINE vector<T, N> constant(T value) {
  using Lanes = typename vector<T, N>::Lanes;
  return vector<T, N>(Lanes(__builtin_bit_cast(typename Element<T>::lane, value)), Origin::constant);
}

template <class T> struct Identity {
  using type = T;
};

} // namespace host

template <class T, unsigned N>
__attribute__((always_inline)) inline vector<T, N> broadcast(typename host::Identity<T>::type value) {
  const auto bits = __builtin_bit_cast(typename host::Element<T>::lane, value);
  auto result = host::constant<T, N>(value);
  if constexpr (__is_same(T, bfloat16))
    result.floats_ = float(value);
  if (!__builtin_constant_p(bits)) {
    host::count_moves(512);
    result.origin_ = host::Origin::broadcast;
  }
  return result;
}

template <class T, unsigned N> AIE_INLINE vector<T, N> zeros() { return host::constant<T, N>(T(0)); }

template <class T, unsigned N>
AIE_INLINE vector<T, 2 * N> concat(const vector<T, N> &a, const vector<T, N> &b) {
  const bool same = a.origin_ == b.origin_ && a.origin_ != host::Origin::broadcast;
  return vector<T, 2 * N>(host::join(a.lanes_, b.lanes_), same ? a.origin_ : host::Origin::computed);
}

template <class T, unsigned N>
AIE_INLINE vector<T, 4 * N> concat(const vector<T, N> &a, const vector<T, N> &b, const vector<T, N> &c,
                                   const vector<T, N> &d) {
  return concat(concat(a, b), concat(c, d));
}

} // namespace aie
