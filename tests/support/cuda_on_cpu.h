// Enough of CUDA to run a generated kernel on the CPU. Each GPU thread is a coroutine that runs
// alone until it must wait, in an order shuffled at every round, so a missing barrier shows.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __builtin_assume(x) ((x) ? (void)0 : abort())
#define __isShared(p) ((char *)(p) >= fast && (char *)(p) < fast + fast_size)
#define __isGlobal(p) (!__isShared(p))
#define __isLocal(p) (!__isShared(p))
#define __ldg(p) (*(p))

struct Index { unsigned x; };
struct Meeting { int arrived, round; unsigned mask; };
struct Thread { jmp_buf state; ucontext_t start; bool begun, done, vote; char mailbox[8]; };

static Index threadIdx, blockIdx, gridDim, blockDim;
static char *fast;
static long fast_size;
static Thread *threads, *running;
static Meeting *blocks, *warps;
static jmp_buf scheduler;

static void pause_thread() { if (!_setjmp(running->state)) _longjmp(scheduler, 1); }

static void meet(Meeting *meeting, int size) {
  const int round = meeting->round;
  if (++meeting->arrived == size) meeting->arrived = 0, meeting->round++;
  do pause_thread(); while (meeting->round == round);
}

static void __syncthreads() { meet(blocks + (running - threads) / blockDim.x, blockDim.x); }
static int __syncthreads_or(bool vote) {
  int any = 0;
  running->vote = vote;
  __syncthreads();
  for (unsigned k = 0; k < blockDim.x; k++) any |= (running - threadIdx.x)[k].vote;
  __syncthreads();
  return any;
}
static void __syncwarp(unsigned mask) { // parts of a warp may be meeting at the same time
  if (!(mask >> threadIdx.x % 32 & 1)) abort();
  Meeting *const first = warps + (running - threads) / 32 * 32, *meeting = first;
  while (meeting < first + 32 && !(meeting->arrived && meeting->mask == mask)) meeting++;
  if (meeting == first + 32) for (meeting = first; meeting->arrived;) meeting++;
  meeting->mask = mask;
  meet(meeting, __builtin_popcount(mask));
}

static unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned votes = 0;
  running->mailbox[0] = vote;
  __syncwarp(mask);
  for (int lane = 0; lane < 32; lane++)
    if (mask >> lane & 1) votes |= threads[(running - threads) / 32 * 32 + lane].mailbox[0] << lane;
  __syncwarp(mask);
  return votes;
}

template <class T> static T __shfl_sync(unsigned mask, T value, int lane) {
  memcpy(running->mailbox, &value, sizeof value);
  __syncwarp(mask);
  memcpy(&value, threads[(running - threads) / 32 * 32 + lane].mailbox, sizeof value);
  __syncwarp(mask);
  return value;
}

template <class T> static T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, (running - threads) % 32 ^ bits);
}

#define __fdividef(a, b) ((a) / (b))
#define __expf expf
#define __logf logf
static int atomicAdd(int *word, int x) { return std::exchange(*word, *word + x); }
static int min(int a, int b) { return a < b ? a : b; }
template <class T> static T atomicMax(T *word, T x) { return x > *word ? std::exchange(*word, x) : *word; }
static unsigned add_releasing(unsigned *word, unsigned x) { return (*word += x) - x; }
static unsigned load_acquiring(unsigned *word) { return pause_thread(), *word; }
static long long __double_as_longlong(double x) { long long b; memcpy(&b, &x, 8); return b; }
static double __longlong_as_double(long long bits) { double x; memcpy(&x, &bits, 8); return x; }

static double rsqrt(double x) { return 1 / sqrt(x); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }

static std::function<void()> kernel;

static void thread_main() {
  kernel();
  running->done = true;
  _longjmp(scheduler, 1);
}

static __attribute__((noinline)) void resume() {
  if (_setjmp(scheduler)) return;
  if (running->begun) _longjmp(running->state, 1);
  running->begun = true;
  setcontext(&running->start);
}

// `count` blocks from `first` on, side by side. `launch` is the grid's blocks, threads and memory.
static void run_blocks(const int *launch, int first, int count) {
  const long stack = 1 << 18, total = count * launch[1];
  gridDim.x = launch[0], blockDim.x = launch[1], fast_size = launch[2];
  threads = (Thread *)calloc(total, sizeof(Thread));
  blocks = (Meeting *)calloc(total, sizeof(Meeting));
  warps = (Meeting *)calloc(total, sizeof(Meeting));
  char *stacks = (char *)malloc(total * stack);
  char *shared = (char *)malloc(count * fast_size);
  memset(shared, 0xff, count * fast_size);
  int *order = (int *)malloc(total * sizeof(int));
  for (int i = 0; i < total; i++) {
    order[i] = i;
    getcontext(&threads[i].start);
    threads[i].start.uc_stack = {stacks + i * stack, 0, stack};
    makecontext(&threads[i].start, thread_main, 0);
  }
  for (unsigned seed = 1, left = total; left;) {
    for (int i = 0; i < (int)left;) {
      const int pick = i + (seed = seed * 1664525 + 1013904223) / 256 % (left - i), k = order[pick];
      order[pick] = order[i], order[i] = k;
      running = threads + k, threadIdx.x = k % blockDim.x, blockIdx.x = first + k / blockDim.x;
      fast = shared + k / blockDim.x * fast_size;
      resume();
      if (running->done) order[i] = order[--left]; else i++;
    }
  }
  free(threads), free(blocks), free(warps), free(stacks), free(shared), free(order);
}

// One of many kernels. Its blocks run one at a time, the last first, since none may wait for another.
template <class... T, size_t... K>
static void launch_with(void (*run)(T...), const long *x, const int *launch, std::index_sequence<K...>) {
  kernel = [=] { run((T)x[K]...); };
  for (int block = launch[0]; block--;) run_blocks(launch, block, 1);
}

template <class... T> static void launch_kernel(void (*run)(T...), const long *x, const int *launch) {
  launch_with(run, x, launch, std::index_sequence_for<T...>());
}

#ifndef MANY_KERNELS
extern "C" void run(void *const *io, char *frame, char *heap, int capacity, int *status);

extern "C" void emulate(void *const *io, char *frame, char *heap, int capacity, int *status,
                        const int *launch) {
  kernel = [=] { run(io, frame, heap, capacity, status); };
  run_blocks(launch, 0, launch[0]);
}
#endif
