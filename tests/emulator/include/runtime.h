// What a kernel's shared object and the runtime library know of each other.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace emulator {

struct Kernel {
  void (*run_thread)(const char* parameters);
  char *shared_begin, *shared_end;  // Every `__shared__` variable.
  const unsigned *offsets, *sizes;  // Of the parameters. A size of zero ends the list.
};

struct Exchange {
  unsigned long long value;  // What the source lane offered, or poison if it took no part.
  unsigned votes;            // The lanes that offered anything but zero.
};

#pragma GCC visibility push(default)
// Waits for the block's live threads, and returns how many of them voted yes.
int barrier(bool vote);
// Waits for the live lanes in `mask`. Every warp-wide operation is one of these.
Exchange exchange(unsigned mask, unsigned long long offer, int source);
int lane();
void* dynamic_shared();
// See ptx_sm90.cuh. A thread that waits for another block of its cluster calls `let_cluster_run` between its tests.
void* dynamic_shared_of(int rank);
void let_cluster_run();
void cluster_arrive();
void cluster_wait();
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// See ptx.cuh. Zeros follow the `bytes` of a copy, and `is_bfloat16` stands for bfloat16 in place of float16.
void cp_async_16(void* destination, const void* source, int bytes);
void cp_async_commit_group();
void cp_async_wait_group(int pending);
void forget_copies(int threads);
void ldmatrix_x4(unsigned* pairs, const void* row, bool transposed);
void stmatrix_x4_trans(void* row, const unsigned* pairs);
void mma_m16n8k16(float* c, const unsigned* a, const unsigned* b, bool is_bfloat16);

// Here, not inline, because the runtime is built once and optimised.
float half_to_float(unsigned short bits);
unsigned short float_to_half(float value);
unsigned short float_to_bfloat16(float value);
#pragma GCC visibility pop

}  // namespace emulator
