// Element n is start + n * step. Exact: the type that this is worked out in.
#include "generate.cuh"

KERNEL(THREADS) arange(T* out, Exact start, Exact step, const Layout layout) {
  pdl_wait();
  const Index first = thread_index() * VEC;
  Pack<Wide<T>, VEC> values;
#pragma unroll
  for (int i = 0; i < VEC; ++i) values[i] = Wide<T>(start + Exact(first + i) * step);
  layout.write(out, first, values);
}
