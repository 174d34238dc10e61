/* The start of every generated program, in C and in CUDA. */
typedef unsigned char u8;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

enum { ROWS_NEEDED, BAD_INDEX, REPORTED, ARRIVED, VERDICT }; /* the words of `status` */
enum { LIMIT = 3, LONGEST, LAUNCHED }; /* its 64-bit words, on a GPU: see gpu_meter.py */

#ifdef ON_GPU

#define INLINE static __device__ __forceinline__
#define CALLED static __device__ __noinline__
#define MATH(name) name
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000LL)
#define IO(type, k) ((type *)__ldg((const unsigned long long *)io + k))
#define CONTEXT void *const *io, char *frame, char *heap, i32 capacity, i32 *status
#define PASS(frame, heap) io, frame, heap, capacity, status

INLINE void raise_to(i32 *word, i32 value) { atomicMax(word, value); }

#ifdef __CUDA_ARCH__
INLINE unsigned add_releasing(unsigned *word, unsigned x) {
  asm volatile("atom.add.release.gpu.u32 %0, [%1], %0;" : "+r"(x) : "l"(word) : "memory");
  return x;
}

INLINE unsigned load_acquiring(unsigned *word) {
  unsigned x;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(x) : "l"(word) : "memory");
  return x;
}

extern __shared__ __align__(16) char fast[];
#endif /* An emulator of the GPU brings its own. */

/* Wait for the kernels before this one, which was launched as their last blocks ended. */
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* One instruction, which takes a subnormal for zero: the cube of either's root is infinite. */
INLINE f32 flushing_rsqrt(f32 x) {
#ifdef __CUDA_ARCH__
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return fabsf(x);
#else
  return rsqrtf(x + 0);
#endif
}

#if __CUDA_ARCH__ >= 800
INLINE f32 maximum(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
INLINE f32 minimum(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
INLINE f32 maximum(f32 a, f32 b) { return a > b || a != a ? a : b; }
INLINE f32 minimum(f32 a, f32 b) { return a < b || a != a ? a : b; }
#endif

INLINE f32 rough_divide(f32 a, f32 b) { return __fdividef(a, b); }
INLINE f32 rough_exp(f32 a) { return __expf(a); }
INLINE f32 rough_log(f32 a) { return __logf(a); }

/* ptxas may bring a warp that is still split to `__syncthreads`, which then counts it twice and
   lets the block go early. These forms count threads. */
#if __CUDA_ARCH__ >= 700
INLINE void block_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }
INLINE bool any_in_block(int vote) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; barrier.red.or.pred p, 0, p; selp.s32 %0, 1, 0, p; }"
               : "+r"(vote) : : "memory");
  return vote;
}
#else
INLINE void block_barrier() { __syncthreads(); }
INLINE bool any_in_block(int vote) { return __syncthreads_or(vote); }
#endif

/* The first of the `count` members that a warp takes next. */
INLINE i32 take_members(i32 *taken, i32 count) {
  return __shfl_sync(~0u, threadIdx.x % 32 ? 0 : atomicAdd(taken, count), 0);
}

/* The blocks add up to 2^31, so the top bit flips when the last arrives and no reset is needed.
   Inlined at hundreds of places, its loop would double the time that ptxas takes. */
CALLED void grid_barrier(i32 *status) {
  block_barrier();
  if (threadIdx.x == 0) {
    unsigned *arrived = (unsigned *)status + ARRIVED;
    const unsigned before = add_releasing(arrived, blockIdx.x ? 1u : 0x80000001u - gridDim.x);
    while (!((before ^ load_acquiring(arrived)) & 0x80000000u)) {
    }
  }
  block_barrier();
}

/* Note the work of a loop so far, and tell whether the program is to stop. Inlined, this would
   slow a loop by a tenth even if it never ran. */
CALLED bool is_spent(i32 *status, i64 work) {
  const i64 longest = atomicMax((i64 *)status + LONGEST, work);
  const volatile i64 *const meter = (i64 *)status;
  return (work > longest ? work : longest) + meter[LAUNCHED] > meter[LIMIT];
}

/* All threads of a team must get one answer, or some would wait at a barrier for ever. */
INLINE bool is_spent_in_group(i32 *status, i64 work, unsigned lanes) {
  return __ballot_sync(lanes, !(lanes & (1u << threadIdx.x % 32) - 1) && is_spent(status, work));
}

INLINE bool is_spent_in_block(i32 *status, i64 work) {
  return any_in_block(threadIdx.x == 0 && is_spent(status, work));
}

INLINE bool is_spent_in_grid(i32 *status, i64 work) {
  grid_barrier(status); /* everyone has read the last verdict */
  if (blockIdx.x == 0 && threadIdx.x == 0) status[VERDICT] = is_spent(status, work);
  grid_barrier(status);
  return ((volatile i32 *)status)[VERDICT];
}

#else

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#ifdef _WIN32
#define CALLED __attribute__((noinline))
#define EXPORTED __attribute__((dllexport))
#define ONE_COPY __attribute__((selectany)) /* of data that several of a program's files define */
#else
#define CALLED __attribute__((noinline, visibility("hidden")))
#define EXPORTED __attribute__((visibility("default")))
#define ONE_COPY __attribute__((weak))
#endif
#define MATH(name) __builtin_##name
#define INFINITE __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")
#define IO(type, k) ((type *)io[k])
#define CONTEXT \
  void *const *restrict io, char *restrict frame, char *heap, i32 capacity, i32 *status, Meter *meter
#define PASS(frame, heap) io, frame, heap, capacity, status, meter
#define CONTEXT_FIELDS void *const *io; char *frame, *heap; i32 capacity, *status;
#define CONTEXT_VALUES io, frame, heap, capacity, status
#define UNPACK_CONTEXT(data) \
  void *const *restrict io = data->io; \
  char *restrict frame = data->frame, *heap = data->heap; \
  i32 capacity = data->capacity, *status = data->status;

#ifdef __clang__
#define SHUFFLE(index_type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(index_type, a, b, ...) __builtin_shuffle(a, b, (index_type){__VA_ARGS__})
#endif

/* What a thread has from pool.c. Neither function returns if the program is to stop. */
typedef struct Meter Meter;
typedef void (*Task)(const void *data, i32 index, i32 thread, Meter *meter);
struct Meter {
  i64 fuel;
  void (*refuel)(Meter *meter);
  void (*share)(Meter *meter, Task task, const void *data, i32 tasks); /* among the threads */
};

INLINE void pay(Meter *meter, i64 work) {
  if (__builtin_expect((meter->fuel -= work) < 0, 0)) meter->refuel(meter);
}

static void raise_to(i32 *word, i32 value) {
  i32 seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (seen < value &&
         !__atomic_compare_exchange_n(word, &seen, value, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

#endif

/* Threefry, as in primitives/random.py, on the words or vectors a to d. `W` is their unsigned type. */
#define MIX(bits) x += y, y = (y << bits | y >> (32 - bits)) ^ x;
#define ODD_ROUNDS(p, q, k) MIX(13) MIX(15) MIX(26) MIX(6) x += p, y += q + k;
#define EVEN_ROUNDS(p, q, k) MIX(17) MIX(29) MIX(16) MIX(24) x += p, y += q + k;
#define THREEFRY(W) \
  const W k0 = (W)a, k1 = (W)b, k2 = k0 ^ k1 ^ 0x1BD11BDA; \
  W x = (W)c + k0, y = (W)d + k1; \
  ODD_ROUNDS(k1, k2, 1) EVEN_ROUNDS(k2, k0, 2) ODD_ROUNDS(k0, k1, 3) EVEN_ROUNDS(k1, k2, 4) \
  ODD_ROUNDS(k2, k0, 5)

INLINE i32 threefry0(i32 a, i32 b, i32 c, i32 d) { THREEFRY(unsigned) return x; }
INLINE i32 threefry1(i32 a, i32 b, i32 c, i32 d) { THREEFRY(unsigned) return y; }

INLINE i64 checked(i64 index, u8 ok, i32 *status) {
  if (!ok) raise_to(status + BAD_INDEX, 1);
  return index;
}

INLINE i32 reserve(i32 row, i32 capacity, i32 *status) {
  if (row < capacity) return row;
  raise_to(status + ROWS_NEEDED, row + 1);
  return capacity - 1;
}
