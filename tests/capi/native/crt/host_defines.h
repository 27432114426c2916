// All that cuBLASLt's headers need of the real file, which only the compiler's wheel has.
#pragma once
#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
