/* The threads that all compiled programs of a process share. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#define MAX_THREADS 64
#define SPINS 4000 /* some tens of microseconds, which bridges the gap between two loops */

#if defined(__x86_64__)
#define RELAX() __builtin_ia32_pause()
#else
#define RELAX() __asm__ volatile("" ::: "memory")
#endif

typedef void (*Task)(const void *data, int index, int thread);

/* Each thread starts on its own range of tasks, whose data its cache holds, then helps others. */
static struct { _Alignas(64) atomic_int next; int end; } ranges[MAX_THREADS];
static Task task;
static const void *data;
static int wanted = 1, started = 1;
static atomic_int owned, accepting, inside, sleepers;
static atomic_uint job;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER, left = PTHREAD_COND_INITIALIZER;

static void work(int thread) {
  for (int k = 0; k < started; k++) {
    const int range = (thread + k) % started;
    for (int i; (i = atomic_fetch_add(&ranges[range].next, 1)) < ranges[range].end;)
      task(data, i, thread);
  }
}

static void wake(pthread_cond_t *condition) {
  pthread_mutex_lock(&lock);
  pthread_cond_broadcast(condition);
  pthread_mutex_unlock(&lock);
}

static void *serve(void *number) {
  for (unsigned seen = 0;;) {
    for (int spin = 0; spin < SPINS && job == seen; spin++) RELAX();
    if (job == seen) {
      pthread_mutex_lock(&lock);
      sleepers++;
      while (job == seen) pthread_cond_wait(&posted, &lock);
      sleepers--;
      pthread_mutex_unlock(&lock);
    }
    seen = job;
    inside++;
    if (accepting) work((int)(long)number);
    if (--inside == 0 && owned == 2) wake(&left);
  }
  return 0;
}

static void after_fork(void) {
  started = 1;
  owned = accepting = inside = sleepers = 0;
  lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  posted = left = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

static void start_threads(void) {
  sigset_t all, before; /* signals are for the interpreter's own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; started < wanted; started++) {
    if (pthread_create(&thread, 0, serve, (void *)(long)started)) {
      wanted = started;
      break;
    }
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, 0);
}

/* Call once. Returns how many threads may run tasks. */
int configure(int threads) {
  pthread_atfork(0, 0, after_fork);
  return wanted = threads < MAX_THREADS ? threads : MAX_THREADS;
}

/* A caller that finds the pool in use runs its tasks itself. */
void run_tasks(Task new_task, const void *new_data, int tasks) {
  int idle = 0;
  if (tasks == 1 || !atomic_compare_exchange_strong(&owned, &idle, 1)) {
    for (int i = 0; i < tasks; i++) new_task(new_data, i, 0);
    return;
  }
  if (started < wanted) start_threads();
  task = new_task;
  data = new_data;
  for (int k = 0; k < started; k++) {
    ranges[k].next = (int)((long long)tasks * k / started);
    ranges[k].end = (int)((long long)tasks * (k + 1) / started);
  }
  accepting = 1;
  job++;
  if (sleepers) wake(&posted);
  work(0);
  accepting = 0;
  for (int spin = 0; spin < SPINS && inside; spin++) RELAX();
  if (inside) {
    pthread_mutex_lock(&lock);
    owned = 2;
    while (inside) pthread_cond_wait(&left, &lock);
    pthread_mutex_unlock(&lock);
  }
  owned = 0;
}
