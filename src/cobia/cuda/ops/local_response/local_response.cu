// Local response normalisation across channels, as in AlexNet, or with GRADIENT its gradient. A thread takes RUN
// channels at one position.
//
// T: the element type. BEFORE, AFTER: a window's reach. RANK, AXIS: the coordinates, and which counts runs.
// IN_REGISTERS: the windows are short, and all that a thread needs of them stays in registers.
// VEC: channels in one access. FAST_POW: the hardware's logarithm is exact enough, and the base is positive.
#include "common.cuh"

using Acc = Wide<T>;
constexpr int X = 0, DY = 1, OUT = 1 + GRADIENT;

struct Params {
  T* data[2 + GRADIENT];
  double k, alpha, beta;  // Alpha is already divided by the window's size.
  Index count, channels;
  Divisor sizes[RANK];
  Index strides[2 + GRADIENT][RANK], steps[2 + GRADIENT];  // The latter are from one channel to the next.
};

// Values at -LOW to RUN + HIGH, from a thread's first channel: worked out once if IN_REGISTERS, else at each use.
template <int LOW, int HIGH, class Function>
INLINE auto tabulate(Function value) {
  if constexpr (IN_REGISTERS) {
    Pack<Acc, LOW + RUN + HIGH> values;
#pragma unroll
    for (int i = -LOW; i < RUN + HIGH; ++i) values[LOW + i] = value(i);
    return [=](int i) { return values[LOW + i]; };
  } else {
    return value;
  }
}

template <int LOW, int HIGH, class Function>
INLINE Acc window_sum(int centre, Function term) {
  Acc sum = term(centre - LOW);
  if constexpr (IN_REGISTERS) {
#pragma unroll
    for (int i = 1 - LOW; i <= HIGH; ++i) sum += term(centre + i);
  } else {
#pragma unroll 1
    for (int i = 1 - LOW; i <= HIGH; ++i) sum += term(centre + i);
  }
  return sum;
}

// The same for an array, which is zero beyond its channels.
template <int I, int LOW, int HIGH>
INLINE auto channels_of(const Params& p, const Pack<Index, RANK>& at) {
  const T* source = p.data[I] + dot(at, p.strides[I]);
  const Index first = at[AXIS] * RUN, channels = p.channels, step = p.steps[I];
  if constexpr (VEC == 1) {
    return tabulate<LOW, HIGH>(
        [=](int i) { return widen(within(first + i, channels) ? source[i * step] : T{}); });
  } else {
    constexpr int LEAD = (LOW + VEC - 1) / VEC * VEC, COUNT = (LEAD + RUN + HIGH + VEC - 1) / VEC;
    Pack<Vector<T, VEC>, COUNT> vectors = {};
#pragma unroll
    for (int v = 0; v < COUNT; ++v) {
      if (within(first + v * VEC - LEAD, channels)) vectors[v] = fetch<VEC>(source + (v * VEC - LEAD));
    }
    return tabulate<LOW, HIGH>([&](int i) { return vectors[(LEAD + i) / VEC].get((LEAD + i) % VEC); });
  }
}

INLINE Acc power(Acc base, Acc exponent) {
  if constexpr (FAST_POW) return exp2_approx(exponent * __log2f(base));
  else return pow(base, exponent);
}

template <bool BACKWARD>
INLINE Pack<Acc, RUN> compute(const Params& p, const Pack<Index, RANK>& at) {
  // The gradient needs the power's base for each channel whose window holds one of the thread's.
  constexpr int LOW = BACKWARD ? AFTER : 0, HIGH = BACKWARD ? BEFORE : 0;
  const Acc k = p.k, alpha = p.alpha, beta = p.beta;
  const auto x = channels_of<X, LOW + BEFORE, HIGH + AFTER>(p, at);
  const auto base = tabulate<LOW, HIGH>([&](int i) {
    return k + alpha * window_sum<BEFORE, AFTER>(i, [&](int j) { return x(j) * x(j); });
  });
  Pack<Acc, RUN> results;
  if constexpr (BACKWARD) {
    const auto dy = channels_of<DY, LOW, HIGH>(p, at);
    const auto direct = tabulate<LOW, HIGH>([&](int i) { return dy(i) * power(base(i), -beta); });
    const auto cross_term = tabulate<LOW, HIGH>([&](int i) {
      const Acc product = direct(i) * x(i);
      const Acc quotient = FAST_POW ? __fdividef(product, base(i)) : product / base(i);
      return within(at[AXIS] * RUN + i, p.channels) ? quotient : 0;  // A base out there may be zero.
    });
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      results[i] = direct(i) - 2 * alpha * beta * x(i) * window_sum<LOW, HIGH>(i, cross_term);
    }
  } else {
#pragma unroll
    for (int i = 0; i < RUN; ++i) results[i] = x(i) * power(base(i), -beta);
  }
  return results;
}

KERNEL(THREADS) local_response(const Params p) {
  pdl_wait();
  if (thread_index() >= p.count) return;
  const auto at = unravel(thread_index(), p.sizes);
  const auto results = compute<GRADIENT>(p, at);
  T* out = p.data[OUT] + dot(at, p.strides[OUT]);
#pragma unroll
  for (int i = 0; i < RUN; i += VEC) {
    if (at[AXIS] * RUN + i >= p.channels) return;
    store<VEC>(out + i * (VEC > 1 ? 1 : p.steps[OUT]), results.values + i);
  }
}
