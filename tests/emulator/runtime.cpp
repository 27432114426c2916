// Runs a grid on the calling thread: one block at a time, one fiber for each CUDA thread.
// The blocks of a cluster take turns, each until all its threads wait for another block.
// All state is global. The caller makes launches take turns.

#include "include/runtime.h"

#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
// Saves the callee-saved registers and stores the stack pointer in `from`, then resumes `to`.
__attribute__((visibility("hidden"))) void switch_fiber(void** from, void* to);
}

// swapcontext would make a system call at each switch.
#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(
  .pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(
  .pushsection .text
  .balign 4
switch_fiber:
  sub sp, sp, 160
  stp x19, x20, [sp];      stp x21, x22, [sp, 16];  stp x23, x24, [sp, 32]
  stp x25, x26, [sp, 48];  stp x27, x28, [sp, 64];  stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96];    stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp];      ldp x21, x22, [sp, 16];  ldp x23, x24, [sp, 32]
  ldp x25, x26, [sp, 48];  ldp x27, x28, [sp, 64];  ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96];    ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret
  .popsection
)");
#else
#error "The emulator runs on x86-64 and AArch64."
#endif

namespace emulator {
namespace {

constexpr int MAX_THREADS = 1024, MAX_CLUSTER = 8;
constexpr int MOST_TURNS = 1000;  // Of a block. More are taken for a deadlock.
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t SHARED_BYTES = 256 << 10;
constexpr size_t FENCE_BYTES = 64 << 10;  // A whole number of pages on every system.
constexpr int POISON = 0xff;

struct Thread {
  void* context;
  char* stack;  // Null until it starts.
  uint3 index;
  unsigned mask;  // With `offer` and `source`, the arguments of the exchange that it waits at.
  unsigned long long offer;
  int source;
  Exchange result;
  int cluster_arrivals;
};

struct Warp {
  unsigned alive, waiting;
};

template <class T> struct Pile {
  T items[MAX_THREADS];
  int size;

  void push(T item) { items[size++] = item; }
  T pop() { return items[--size]; }
  T top() const { return items[size - 1]; }
};

const Kernel* kernel;
alignas(64) char parameters[32 << 10];
void* host;
char message[1024];

struct Block {
  char *stacks, *shared_end, *shared;
  Thread threads[MAX_THREADS];
  Warp warps[MAX_THREADS / 32];
  int alive, arrived, votes, barrier_votes;
  // Last in, first out: a warp runs as far ahead of the others as it may, which shows up a missing barrier.
  Pile<Thread*> ready;
  Pile<Thread*> parked;  // Until the block's next turn.
  Pile<char*> free_stacks;
  // Every other block runs its threads from last to first, so that no one order hides a race.
  bool backwards;
};

Block cluster[MAX_CLUSTER], *block;
Thread* current;
int block_threads, cluster_blocks, cluster_arrivals;

void run_fiber();

Thread* take_ready() {
  current = block->ready.pop();
  threadIdx = current->index;
  return current;
}

// Hands the processor to the next thread that can run, or to the host if none can.
void yield(void** from) {
  if (!block->ready.size) return switch_fiber(from, host);
  Thread* next = take_ready();
  if (from == &next->context) return;
  if (!next->stack) {
    next->stack = block->free_stacks.pop();
    void** frame = (void**)next->stack - FRAME_WORDS;
    frame[RETURN_WORD] = (void*)run_fiber;
    next->context = frame;
  }
  switch_fiber(from, next->context);
}

void wake(int warp, unsigned lanes) {
  while (lanes) {
    int lane = block->backwards ? __builtin_ctz(lanes) : 31 - __builtin_clz(lanes);
    lanes ^= 1u << lane;
    block->ready.push(&block->threads[warp * 32 + lane]);
  }
}

void wake_block() {
  int count = (block_threads + 31) / 32;
  for (int i = 0; i < count; ++i) {
    int warp = block->backwards ? i : count - 1 - i;
    wake(warp, block->warps[warp].alive);
  }
}

void try_barrier() {
  if (!block->arrived || block->arrived != block->alive) return;
  block->barrier_votes = block->votes;
  block->arrived = block->votes = 0;
  wake_block();
}

void try_exchange(int warp, unsigned mask) {
  Thread* lanes = &block->threads[warp * 32];
  unsigned members = mask & block->warps[warp].alive, yes = 0;
  if (members & ~block->warps[warp].waiting) return;
  for (unsigned rest = members; rest; rest &= rest - 1) {
    int lane = __builtin_ctz(rest);
    if (lanes[lane].mask != mask) return;
    yes |= unsigned(lanes[lane].offer != 0) << lane;
  }
  for (unsigned rest = members; rest; rest &= rest - 1) {
    Thread& thread = lanes[__builtin_ctz(rest)];
    thread.result = {members >> thread.source & 1 ? lanes[thread.source].offer : ~0ull, yes};
  }
  block->warps[warp].waiting &= ~members;
  wake(warp, members);
}

// A thread that has returned may be the last that others were waiting for.
void retire() {
  int warp = (current - block->threads) / 32;
  block->warps[warp].alive &= ~(1u << lane());
  --block->alive;
  for (unsigned rest = block->warps[warp].waiting; rest; rest &= (rest - 1) & block->warps[warp].waiting)
    try_exchange(warp, block->threads[warp * 32 + __builtin_ctz(rest)].mask);
  try_barrier();
}

// Threads that never wait follow one another on one stack, with no switch at all.
void run_fiber() {
  char* stack = current->stack;
  for (;;) {
    kernel->run_thread(parameters);
    retire();
    if (!block->ready.size || block->ready.top()->stack) break;
    take_ready()->stack = stack;
  }
  block->free_stacks.push(stack);
  void* finished;
  yield(&finished);
}

void describe(const char* what) {
  snprintf(message, sizeof message, "%.800s, in thread (%u, %u, %u) of block (%u, %u, %u)", what, threadIdx.x,
           threadIdx.y, threadIdx.z, blockIdx.x, blockIdx.y, blockIdx.z);
}

void describe_deadlock() {
  int warp = 0;
  while (!block->warps[warp].waiting) ++warp;
  const Thread& stuck = block->threads[warp * 32 + __builtin_ctz(block->warps[warp].waiting)];
  char what[128];
  snprintf(what, sizeof what, "deadlock: not every lane of mask 0x%08x reaches a warp operation", stuck.mask);
  threadIdx = stuck.index;
  describe(what);
}

void start_block() {
  memset(kernel->shared_begin, POISON, kernel->shared_end - kernel->shared_begin);
  memset(block->shared, POISON, block->shared_end - block->shared);
  for (int i = 0; i < block_threads; ++i) block->threads[i].stack = nullptr, block->threads[i].cluster_arrivals = 0;
  for (int first = 0; first < block_threads; first += 32)
    block->warps[first / 32] = {block_threads - first >= 32 ? ~0u : (1u << (block_threads - first)) - 1, 0};
  block->alive = block_threads;
  block->arrived = block->votes = block->ready.size = block->parked.size = 0;
  wake_block();
}

// `first` is the x of its first block, and `earlier` counts the blocks that have run.
void run_cluster(unsigned first, unsigned earlier) {
  cluster_arrivals = 0;
  for (int rank = 0; rank < cluster_blocks; ++rank) {
    block = &cluster[rank];
    block->backwards = (earlier + rank) % 2;
    start_block();
  }
  for (int turn = 0, running = cluster_blocks; running; ++turn) {
    for (int rank = 0; rank < cluster_blocks; ++rank) {
      block = &cluster[rank];
      if (!block->alive) continue;
      blockIdx.x = first + rank;
      if (turn == MOST_TURNS) return describe("deadlock: the blocks of a cluster wait for one another");
      forget_copies(block_threads);  // None may be in flight from one turn to the next.
      while (block->parked.size) block->ready.push(block->parked.pop());
      yield(&host);
      if (block->alive && !block->parked.size && !message[0]) describe_deadlock();
      if (message[0]) return;
      running -= !block->alive;
    }
  }
}

// `count` areas of `bytes` each, between pages that fault. Returns the end of the first.
char* map_fenced(size_t bytes, int count) {
  size_t step = bytes + FENCE_BYTES;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char* start = (char*)mmap(nullptr, step * count + FENCE_BYTES, PROT_NONE, flags, -1, 0);
  if (start == MAP_FAILED) return nullptr;
  for (int i = 0; i < count; ++i)
    if (mprotect(start + i * step + FENCE_BYTES, bytes, PROT_READ | PROT_WRITE)) return nullptr;
  return start + step;
}

// While one of these lives, a crash or an endless loop in a kernel ends the launch and not the process.
class Supervisor {
 public:
  explicit Supervisor(double seconds) {
    static char handler_stack[128 << 10];  // The fault may be that a fiber's own stack is full.
    stack_t stack = {handler_stack, 0, sizeof handler_stack};
    sigaltstack(&stack, &previous_stack);
    launcher = gettid();
    struct sigaction action = {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // The handler leaves by a switch, not a return.
    for (int number : SIGNALS) sigaction(number, &action, &previous[number]);

    sigevent event = {};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGXCPU;
    event._sigev_un._tid = launcher;
    itimerspec limit = {{}, {time_t(seconds), long((seconds - time_t(seconds)) * 1e9)}};
    timed = !timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer);
    if (timed) timer_settime(timer, 0, &limit, nullptr);
  }

  ~Supervisor() {
    if (timed) timer_delete(timer);
    for (int number : SIGNALS) sigaction(number, &previous[number], nullptr);
    sigaltstack(&previous_stack, nullptr);
  }

 private:
  static void handle(int number, siginfo_t* info, void*) {
    if (gettid() != launcher) {  // Not a kernel's doing: on return it faults again, into the old handler.
      sigaction(number, &previous[number], nullptr);
      return;
    }
    char* address = (char*)info->si_addr;
    if (number == SIGXCPU) {
      if (block->alive && !message[0]) fail("still running at the time limit");
      return;
    }
    if (number == SIGFPE) fail("integer division by zero");
    if (number == SIGILL || number == SIGTRAP) fail("illegal instruction");
    if (address >= block->shared_end && address < block->shared_end + FENCE_BYTES)
      fail("access past dynamic shared memory");
    fail("illegal address 0x%zx", (size_t)address);
  }

  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGXCPU};
  static inline struct sigaction previous[NSIG];
  static inline pid_t launcher;
  stack_t previous_stack;
  timer_t timer;
  bool timed;
};

}  // namespace

int lane() { return (current - block->threads) % 32; }

void* dynamic_shared() { return block->shared; }

void* dynamic_shared_of(int rank) {
  if (rank < 0 || rank >= cluster_blocks) fail("the cluster has no block %d", rank);
  if (!cluster[rank].alive) fail("block %d of the cluster has exited", rank);
  return cluster[rank].shared;
}

void let_cluster_run() {
  block->parked.push(current);
  yield(&current->context);
}

void cluster_arrive() { ++current->cluster_arrivals, ++cluster_arrivals; }

void cluster_wait() {
  while (cluster_arrivals < current->cluster_arrivals * cluster_blocks * block_threads) let_cluster_run();
}

int barrier(bool vote) {
  ++block->arrived;
  block->votes += vote;
  try_barrier();
  yield(&current->context);
  return block->barrier_votes;
}

Exchange exchange(unsigned mask, unsigned long long offer, int source) {
  if (!(mask >> lane() & 1)) fail("a warp operation's mask 0x%08x leaves out the calling lane", mask);
  int warp = (current - block->threads) / 32;
  current->mask = mask;
  current->offer = offer;
  current->source = source;
  block->warps[warp].waiting |= 1u << lane();
  try_exchange(warp, mask);
  yield(&current->context);
  return current->result;
}

void fail(const char* format, ...) {
  char what[800];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(what, sizeof what, format, arguments);
  va_end(arguments);
  describe(what);
  void* abandoned;
  switch_fiber(&abandoned, host);
  __builtin_unreachable();
}

// Runs the grid, in clusters of so many blocks along x. Returns null, or what went wrong.
extern "C" const char* emulator_launch(const Kernel* launched, const uint3* grid, const uint3* shape,
                                       int cluster_size, size_t shared_bytes, const char* packed,
                                       size_t packed_bytes, double seconds) {
  kernel = launched;
  gridDim = *grid;
  blockDim = *shape;
  memcpy(parameters, packed, packed_bytes);
  message[0] = 0;
  block_threads = blockDim.x * blockDim.y * blockDim.z;
  cluster_blocks = cluster_size;
  if (cluster_blocks > 1 && kernel->shared_end - kernel->shared_begin > 8)
    return "the blocks of an emulated cluster can have only dynamic shared memory";

  for (int rank = 0; rank < cluster_blocks; ++rank) {
    block = &cluster[rank];
    if (!block->stacks) block->stacks = map_fenced(STACK_BYTES, MAX_THREADS);
    if (!block->shared_end) block->shared_end = map_fenced(SHARED_BYTES, 1);
    if (!block->stacks || !block->shared_end) return "no memory for the fibers";
    block->shared = block->shared_end - (shared_bytes + 15) / 16 * 16;
    block->free_stacks.size = block->alive = 0;
    for (unsigned i = 0; i < unsigned(block_threads); ++i) {
      block->threads[i].index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
      // Staggered, or the tops of all the stacks would compete for the same cache sets.
      block->free_stacks.push(block->stacks + i * (STACK_BYTES + FENCE_BYTES) - i % 128 * 448);
    }
  }

  Supervisor supervisor(seconds);
  unsigned blocks = 0;
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (unsigned first = 0; first < gridDim.x; first += cluster_blocks, blocks += cluster_blocks) {
        run_cluster(first, blocks);
        if (message[0]) return message;
      }
  return nullptr;
}

}  // namespace emulator
