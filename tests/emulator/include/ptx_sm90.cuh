// Takes the place of the kernels' ptx_sm90.cuh, as far as clusters go. Shared addresses are offsets in dynamic shared
// memory, which is all that other blocks can reach.
#pragma once

inline unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - static_cast<const char*>(emulator::dynamic_shared());
}

inline void fence_barrier_init() {}

inline void cluster_arrive() { emulator::cluster_arrive(); }
inline void cluster_wait() { emulator::cluster_wait(); }
inline void cluster_sync() { cluster_arrive(), cluster_wait(); }
inline void cluster_sync_memory() { cluster_sync(); }

template <class T>
inline T* in_block(T* own, int block) {
  return reinterpret_cast<T*>(static_cast<char*>(emulator::dynamic_shared_of(block)) + shared_address(own));
}

struct Mbarrier {
  struct State {
    int bytes;
    short pending;
    unsigned short arrivals : 15, phase : 1;

    void count(int arrived, int expected) {
      pending -= arrived, bytes += expected;
      if (!pending && !bytes) pending = arrivals, phase ^= 1;
    }
  };

  unsigned address;

  State& in(void* shared) const { return *reinterpret_cast<State*>(static_cast<char*>(shared) + address); }
  void init(int arrivals) const { in(emulator::dynamic_shared()) = {0, short(arrivals), (unsigned short)arrivals, 0}; }
  void arrive_expecting(int bytes) const { in(emulator::dynamic_shared()).count(1, bytes); }
  void wait(unsigned parity) const {
    while (in(emulator::dynamic_shared()).phase == parity) emulator::let_cluster_run();
  }
};

inline void st_async(int block, unsigned address, unsigned word, Mbarrier full) {
  void* shared = emulator::dynamic_shared_of(block);
  *reinterpret_cast<unsigned*>(static_cast<char*>(shared) + address) = word;
  full.in(shared).count(0, -4);
}
