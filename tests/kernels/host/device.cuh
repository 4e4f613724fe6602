// Stands in for csrc/device.cuh, so that the kernels' own source runs on a CPU. A warp's lanes are coroutines.
#pragma once
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#define __device__
#define __global__ static
#define __launch_bounds__(...)

static struct { unsigned x, y; } threadIdx, blockIdx, blockDim;

struct BFloat16 { unsigned short bits; };
struct Float16 { _Float16 value; };

inline float widen(float x) { return x; }
inline float widen(Float16 x) { return x.value; }
inline float widen(BFloat16 x) {
  unsigned bits = unsigned(x.bits) << 16;
  float y;
  memcpy(&y, &bits, 4);
  return y;
}
inline void narrow(float x, float& y) { y = x; }
inline void narrow(float x, Float16& y) { y.value = x; }
inline void narrow(float x, BFloat16& y) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  y.bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static int faults;

template <class Packet> Packet load_streaming(const Packet* address) {
  volatile size_t number = reinterpret_cast<size_t>(address);
  if (number % sizeof(Packet) == 0) return *address;
  ++faults;
  return {};
}

static ucontext_t scheduler, lanes[32];
static float offered[32], total;
static bool waiting[32];
static std::function<void()> body;

inline float warp_sum(float x) {
  const int lane = threadIdx.x % 32;
  offered[lane] = x, waiting[lane] = true;
  swapcontext(&lanes[lane], &scheduler);
  return total;
}

inline void run_warp(unsigned first_thread) {
  static char stacks[32][1 << 16];
  for (int lane = 0; lane < 32; ++lane) {
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
    lanes[lane].uc_link = &scheduler;
    makecontext(&lanes[lane], [] { body(); }, 0);
  }
  for (;;) {
    int arrived = 0;
    for (int lane = 0; lane < 32; ++lane) {
      threadIdx.x = first_thread + lane, waiting[lane] = false;
      swapcontext(&scheduler, &lanes[lane]);
      arrived += waiting[lane];
    }
    faults += arrived % 32 != 0;  // a shuffle that some lanes miss is undefined
    if (arrived < 32) return;
    for (int distance = 16; distance; distance /= 2)
      for (int lane = 0; lane < distance; ++lane) offered[lane] += offered[lane + distance];
    total = offered[0];
  }
}

template <class... Arguments, size_t... I>
void call(void (*kernel)(Arguments...), const long long* values, std::index_sequence<I...>) {
  static_assert(((sizeof(Arguments) == 8) && ...), "the launcher passes every argument as 64 bits");
  kernel(Arguments(values[I])...);
}

// Returns the number of faults.
template <class... Arguments>
int run_grid(void (*kernel)(Arguments...), int columns, int rows, const long long* values, int count) {
  if (count != sizeof...(Arguments)) return -1;
  faults = 0, blockDim.x = THREADS;
  body = [=] { call(kernel, values, std::index_sequence_for<Arguments...>()); };
  for (blockIdx.y = 0; blockIdx.y < rows; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < columns; ++blockIdx.x)
      for (unsigned thread = 0; thread < THREADS; thread += 32) run_warp(thread);
  return faults;
}
