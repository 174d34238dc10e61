/* Runs compiled programs on the threads that they all share, and stops them when it must.

Generated code holds no resource, so it is left by longjmp. No signal handler is installed: Python's
own notes a signal, and the main thread runs the user's handlers from here, as the interpreter would.
*/
#define __USE_MINGW_SETJMP_NON_SEH /* there is nothing to unwind */
#include <setjmp.h>
#include <stdatomic.h>
#include <stdint.h>

#define MAX_THREADS 64
#define STACK_BYTES (8 << 20) /* as on Linux: elsewhere a thread gets as little as 128 KiB */
#define SPINS 4000 /* some tens of microseconds, which bridges the gap between two loops */

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define RELAX() __asm__ volatile("isb" ::: "memory") /* most cores take no time over `yield` */
#else
#define RELAX() __asm__ volatile("" ::: "memory")
#endif

#define FUEL (1 << 18) /* work between two looks at the limit and the clock */
#define SIGNAL_NS 100000000 /* between two looks for signals, each of which may wait for the GIL */
#define WAIT_NS 20000000

typedef long long i64;
static void serve(int thread);
static void after_fork(void);

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#define EXPORTED __declspec(dllexport)
#define MARK setjmp
#define LEAVE longjmp

typedef CONDITION_VARIABLE Condition;
static SRWLOCK mutex = SRWLOCK_INIT;
static Condition posted = CONDITION_VARIABLE_INIT, left = CONDITION_VARIABLE_INIT;

static void lock(void) { AcquireSRWLockExclusive(&mutex); }
static void unlock(void) { ReleaseSRWLockExclusive(&mutex); }
static void broadcast(Condition *condition) { WakeAllConditionVariable(condition); }
static void await(Condition *condition) { SleepConditionVariableSRW(condition, &mutex, INFINITE, 0); }
static uintptr_t this_thread(void) { return GetCurrentThreadId(); }
static i64 nanoseconds(void) { return GetTickCount64() * 1000000; }
static void prepare_for_forks(void) {}

static void await_briefly(Condition *condition) {
  SleepConditionVariableSRW(condition, &mutex, WAIT_NS / 1000000, 0);
}

static DWORD WINAPI enter(void *thread) {
  serve((int)(intptr_t)thread);
  return 0;
}

static int start_thread(int thread) {
  const HANDLE handle = CreateThread(0, STACK_BYTES, enter, (void *)(intptr_t)thread,
                                     STACK_SIZE_PARAM_IS_A_RESERVATION, 0);
  if (handle) CloseHandle(handle);
  return handle != 0;
}

#else

#include <pthread.h>
#include <signal.h>
#include <time.h>

#define EXPORTED __attribute__((visibility("default")))
#define MARK _setjmp /* these leave the signal mask alone, which saves a system call */
#define LEAVE _longjmp

typedef pthread_cond_t Condition;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Condition posted = PTHREAD_COND_INITIALIZER, left = PTHREAD_COND_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static void broadcast(Condition *condition) { pthread_cond_broadcast(condition); }
static void await(Condition *condition) { pthread_cond_wait(condition, &mutex); }
static uintptr_t this_thread(void) { return (uintptr_t)pthread_self(); }

static i64 time_on(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static i64 nanoseconds(void) { return time_on(CLOCK_MONOTONIC); }

static void in_child(void) {
  mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  posted = left = (Condition)PTHREAD_COND_INITIALIZER;
  after_fork();
}

static void prepare_for_forks(void) { pthread_atfork(0, 0, in_child); }

static void await_briefly(Condition *condition) {
  const i64 end = time_on(CLOCK_REALTIME) + WAIT_NS;
  const struct timespec until = {end / 1000000000, end % 1000000000};
  pthread_cond_timedwait(condition, &mutex, &until);
}

static void *enter(void *thread) {
  serve((int)(intptr_t)thread);
  return 0;
}

static int start_thread(int thread) {
  pthread_t handle;
  pthread_attr_t options;
  sigset_t all, before; /* signals are for the interpreter's own threads */
  pthread_attr_init(&options);
  pthread_attr_setstacksize(&options, STACK_BYTES);
  pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const int error = pthread_create(&handle, &options, enter, (void *)(intptr_t)thread);
  pthread_sigmask(SIG_SETMASK, &before, 0);
  pthread_attr_destroy(&options);
  return !error;
}

#endif

typedef struct Meter Meter;
typedef void (*Task)(const void *data, int index, int thread, Meter *meter);
typedef struct { _Atomic i64 done, limit; } Tally; /* as in work.py */

/* One call of a program. */
typedef struct {
  Tally *tally;
  atomic_int stopped;
  void *python; /* the caller's thread state */
  i64 next_look;
  _Atomic i64 done;
} Call;

/* One thread's part in a call. Generated code knows the first three fields, from prelude.h. */
struct Meter {
  i64 fuel;
  void (*refuel)(Meter *meter);
  void (*share)(Meter *meter, Task task, const void *data, int tasks);
  Call *call;
  int hears_signals;
  jmp_buf *exit;
};

/* As `_Launch` in cpu.py. */
typedef struct {
  void (*run)(void *io, void *frame, void *heap, int capacity, void *status, Meter *meter);
  void *io, *frame, *heap;
  int *status; /* the first word is set if a stack was too short */
  int capacity;
} Launch;

static void *(*release_gil)(void);
static void (*take_gil)(void *python);
static int (*run_handlers)(void);
static uintptr_t main_thread;

/* Each thread starts on its own range of tasks, whose data its cache holds, then helps others. */
static struct { _Alignas(64) atomic_int next; int end; } ranges[MAX_THREADS];
static int wanted = 1, started = 1;
/* What one thread polls lies in a cache line of its own: a trip between cores can take 200 ns. */
static struct {
  _Alignas(64) atomic_uint job;
  Task task;
  const void *data;
  Call *call;
  _Alignas(64) atomic_int inside;
  atomic_int accepting;
  _Alignas(64) atomic_int owned;
  atomic_int sleepers;
} pool;

static int is_over_limit(Call *call) { return call->tally->done + call->done > call->tally->limit; }

static void settle(Meter *meter) {
  meter->call->done += FUEL - meter->fuel;
  meter->fuel = FUEL;
}

/* What a handler raises stays set, and Python finds it when `launch` returns. */
static void hear_signals(Meter *meter) {
  Call *call = meter->call;
  if (!meter->hears_signals || call->stopped) return;
  const i64 now = nanoseconds();
  if (call->next_look && now < call->next_look) return;
  if (call->next_look) {
    take_gil(call->python);
    if (run_handlers()) call->stopped = 1;
    release_gil();
  }
  call->next_look = now + SIGNAL_NS;
}

static void refuel(Meter *meter) {
  Call *call = meter->call;
  settle(meter);
  if (is_over_limit(call)) call->stopped = 1;
  hear_signals(meter);
  if (call->stopped) LEAVE(*meter->exit, 1);
}

static void take_tasks(int thread, Meter *meter) {
  for (int k = 0; k < started; k++) {
    const int range = (thread + k) % started;
    while (ranges[range].next < ranges[range].end) { /* looking does not take the line away */
      const int i = atomic_fetch_add(&ranges[range].next, 1);
      if (i < ranges[range].end) pool.task(pool.data, i, thread, meter);
    }
  }
}

/* It returns even if the call is stopped, since the threads must leave the pool in order. */
static void work(int thread, Meter *meter) {
  jmp_buf here, *const outer = meter->exit;
  meter->exit = &here;
  if (!MARK(here)) take_tasks(thread, meter);
  meter->exit = outer;
}

static void wake(Condition *condition) {
  lock();
  broadcast(condition);
  unlock();
}

static void serve(int thread) {
  for (unsigned seen = 0;;) {
    for (int spin = 0; spin < SPINS && pool.job == seen; spin++) RELAX();
    if (pool.job == seen) {
      lock();
      pool.sleepers++;
      while (pool.job == seen) await(&posted);
      pool.sleepers--;
      unlock();
    }
    seen = pool.job;
    pool.inside++;
    if (pool.accepting) {
      Meter meter = {FUEL, refuel, 0, pool.call}; /* a task shares out nothing */
      work(thread, &meter);
      settle(&meter);
    }
    if (--pool.inside == 0 && pool.owned == 2) wake(&left);
  }
}

static void after_fork(void) {
  main_thread = this_thread();
  started = 1;
  pool.owned = pool.accepting = pool.inside = pool.sleepers = 0;
}

static void start_threads(void) {
  while (started < wanted && start_thread(started)) started++;
  wanted = started;
}

/* The last task may be the longest, so the caller goes on listening. */
static void wait_for_others(Meter *meter) {
  for (int spin = 0; spin < SPINS && pool.inside; spin++) RELAX();
  while (pool.inside) {
    lock();
    pool.owned = 2;
    if (pool.inside) await_briefly(&left);
    unlock();
    hear_signals(meter);
  }
}

/* A caller that finds the pool in use runs its tasks itself. */
static void share(Meter *meter, Task task, const void *data, int tasks) {
  int idle = 0;
  if (tasks == 1 || !atomic_compare_exchange_strong(&pool.owned, &idle, 1)) {
    for (int i = 0; i < tasks; i++) task(data, i, 0, meter);
    return;
  }
  if (started < wanted) start_threads();
  for (int k = 0; k < started; k++) {
    atomic_store_explicit(&ranges[k].next, (int)((i64)tasks * k / started), memory_order_relaxed);
    ranges[k].end = (int)((i64)tasks * (k + 1) / started);
  }
  pool.task = task;
  pool.data = data;
  pool.call = meter->call;
  atomic_store_explicit(&pool.accepting, 1, memory_order_release);
  pool.job++;
  if (pool.sleepers) wake(&posted);
  work(0, meter);
  pool.accepting = 0;
  wait_for_others(meter);
  pool.owned = 0;
  if (meter->call->stopped) LEAVE(*meter->exit, 1);
}

static __attribute__((noinline)) void run_until_stopped(const Launch *job, Meter *meter) {
  jmp_buf here;
  meter->exit = &here;
  if (!MARK(here)) job->run(job->io, job->frame, job->heap, job->capacity, job->status, meter);
}

/* Call with the GIL. Returns whether the program was stopped, or else passed its limit. */
EXPORTED int launch(const Launch *job, Tally *tally) {
  Call call = {tally, 0, release_gil(), 0};
  Meter meter = {FUEL, refuel, share, &call, this_thread() == main_thread};
  run_until_stopped(job, &meter);
  settle(&meter);
  const int stopped = call.stopped || is_over_limit(&call);
  /* A run on short stacks is repeated. Counting both would make work depend on earlier calls. */
  if (stopped || !job->status[0]) tally->done += call.done;
  take_gil(call.python);
  return stopped;
}

/* Call once, with Python's main thread and functions. Returns how many threads may run tasks. */
EXPORTED int configure(int threads, uintptr_t python_main, void *save, void *restore,
                       void *check_signals) {
  main_thread = python_main;
  release_gil = save;
  take_gil = restore;
  run_handlers = check_signals;
  prepare_for_forks();
  return wanted = threads < MAX_THREADS ? threads : MAX_THREADS;
}
