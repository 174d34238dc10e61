/* A block's tile of a matrix product, whose factors may be any strided views.

   Slices of the factors pass through shared memory, several at a time. Where tensor cores are
   much faster than plain arithmetic they do the work, at full accuracy: a float is the sum of two
   TF32 numbers, and three of their four products matter. */

#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
#define TENSOR_CORES
#endif

template <int BYTES> INLINE void start_copy(void *to, const void *from, bool inside) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = (unsigned)__cvta_generic_to_shared(to), size = inside ? BYTES : 0;
  if (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(BYTES), "r"(size));
#else
  for (int k = 0; k < BYTES / 4; k++) ((i32 *)to)[k] = inside ? ((const i32 *)from)[k] : 0;
#endif
}

INLINE void end_slice() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

template <int PENDING> INLINE void await_slices() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
  __syncthreads();
}

/* A slice of one factor in shared memory, turned as the factor is. The padding spreads what a warp
   reads at once over all the banks. */
template <class T, class Factor, int WIDTH, int THREADS> struct Panel {
  enum { DEPTH = 128 / sizeof(T), WIDE = Factor::WIDE, DEEP = Factor::DEEP };
  enum { PITCH = DEEP ? DEPTH + 4 : WIDTH + 32 / sizeof(T), SIZE = (DEEP ? WIDTH : DEPTH) * PITCH };
  enum { ACROSS = (DEEP ? DEPTH : WIDTH) / WIDE, PIECES = WIDTH * DEPTH / WIDE };

  INLINE i32 at(i32 i, i32 k) { return DEEP ? i * PITCH + k : k * PITCH + i; }

  INLINE void fetch(T *panel, const T *factor, i32 origin, i32 start, i32 terms, bool ragged) {
#pragma unroll
    for (int n = 0; n < PIECES; n += THREADS) {
      const i32 slow = n / ACROSS + threadIdx.x / ACROSS, quick = threadIdx.x % ACROSS * WIDE;
      const i32 i = DEEP ? slow : quick, k = DEEP ? quick : slow;
      const i32 last = Factor::LENGTH - (DEEP ? 1 : WIDE);
      const i32 index = Factor::LENGTH % WIDTH ? min(origin + i, last) : origin + i;
      const bool inside = (!ragged || start + k < terms) && Factor::has(index, start + k);
      const T *from = factor + Factor::own(index) + Factor::summed(!ragged || inside ? start + k : 0);
      start_copy<WIDE * sizeof(T)>(panel + at(i, k), from, inside);
    }
  }
};

#ifdef TENSOR_CORES
struct Halves { unsigned high, low; };

INLINE Halves halves(f32 x) {
  const unsigned high = (__float_as_uint(x) + 0x1000u) & 0xffffe000u;
  return {high, __float_as_uint(x - __uint_as_float(high))};
}

INLINE void mma(f32 (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

/* Tensor cores round their sums toward zero, so each sums only 16 terms. */
template <class A, class B, int M, int N>
INLINE void add_slice(f32 (&sums)[M][N][4], const f32 *a, const f32 *b, i32 g, i32 t) {
#pragma unroll
  for (int k = 0; k < 32; k += 16) {
    Halves y[N][4];
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
      for (int q = 0; q < 4; q++) y[n][q] = halves(b[B::at(8 * n + g, k + 4 * q + t)]);
#pragma unroll
    for (int m = 0; m < M; m++) {
      Halves x[8];
#pragma unroll
      for (int q = 0; q < 8; q++) x[q] = halves(a[A::at(16 * m + q % 2 * 8 + g, k + q / 2 * 4 + t)]);
      f32 c[N][4] = {};
#pragma unroll
      for (int pass = 0; pass < 6; pass++) {
        const Halves *p = x + pass % 2 * 4;
#pragma unroll
        for (int n = 0; n < N; n++) {
          const Halves *q = y[n] + pass % 2 * 2;
          if (pass < 2) mma(c[n], p[0].low, p[1].low, p[2].low, p[3].low, q[0].high, q[1].high);
          else if (pass < 4) mma(c[n], p[0].high, p[1].high, p[2].high, p[3].high, q[0].low, q[1].low);
          else mma(c[n], p[0].high, p[1].high, p[2].high, p[3].high, q[0].high, q[1].high);
        }
      }
#pragma unroll
      for (int n = 0; n < N; n++)
#pragma unroll
        for (int q = 0; q < 4; q++) sums[m][n][q] += c[n][q];
    }
  }
}

template <class A, class B, int M, int N>
INLINE void add_slice(f64 (&sums)[M][N][4], const f64 *a, const f64 *b, i32 g, i32 t) {
#pragma unroll
  for (int k = 0; k < 16; k += 4)
#pragma unroll
    for (int m = 0; m < M; m++)
#pragma unroll
      for (int n = 0; n < N; n++) {
        f64(&c)[4] = sums[m][n];
        const f64 upper = a[A::at(16 * m + g, k + t)], lower = a[A::at(16 * m + 8 + g, k + t)];
        const f64 y = b[B::at(8 * n + g, k + t)];
#if __CUDA_ARCH__ >= 900
        asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3]) : "d"(upper), "d"(lower), "d"(y));
#else
        for (int q = 0; q < 4; q += 2)
          asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
              : "+d"(c[q]), "+d"(c[q + 1]) : "d"(q ? lower : upper), "d"(y));
#endif
      }
}
#else
template <class A, class B, int M, int N, class T>
INLINE void add_slice(T (&sums)[M][N][4], const T *a, const T *b, i32 g, i32 t) {
#pragma unroll 4
  for (int k = 0; k < A::DEPTH; k++)
#pragma unroll
    for (int m = 0; m < M; m++)
#pragma unroll
      for (int n = 0; n < N; n++)
#pragma unroll
        for (int q = 0; q < 4; q++)
          sums[m][n][q] += a[A::at(16 * m + q / 2 * 8 + g, k)] * b[B::at(8 * n + 2 * t + q % 2, k)];
}
#endif

template <class T, class Left, class Right, int ROWS, int COLUMNS, int DOWN, int ACROSS, int STAGES,
          int TERMS, int PARTS>
struct Product {
  typedef Panel<T, Left, ROWS, 32 * DOWN * ACROSS> A;
  typedef Panel<T, Right, COLUMNS, 32 * DOWN * ACROSS> B;
  enum { DEPTH = A::DEPTH, SLICES = (TERMS + DEPTH - 1) / DEPTH, PITCH = COLUMNS + 8 };
  enum { M = ROWS / DOWN / 16, N = COLUMNS / ACROSS / 8 };

  const T *left, *right;
  i32 part;

  INLINE i32 first_slice(i32 part) { return (i32)((i64)SLICES * part / PARTS); }

  /* Leaves the tile in shared memory. */
  __device__ __forceinline__ void multiply(i32 top, i32 side) const {
    const i32 warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const i32 i = warp / ACROSS * 16 * M, j = warp % ACROSS * 8 * N;
    const i32 first = first_slice(part), count = first_slice(part + 1) - first;
    T *const memory = (T *)fast;
    T sums[M][N][4] = {};
    i32 filled = 0, used = 0;
    const auto fetch = [&](i32 slice) {
      if (slice < count) {
        T *const stage = memory + filled * (A::SIZE + B::SIZE);
        A::fetch(stage, left, top, (first + slice) * DEPTH, TERMS, TERMS % DEPTH);
        B::fetch(stage + A::SIZE, right, side, (first + slice) * DEPTH, TERMS, TERMS % DEPTH);
      }
      end_slice();
      filled = filled + 1 == STAGES ? 0 : filled + 1;
    };
#pragma unroll 1
    for (i32 slice = 0; slice < STAGES - 1; slice++) fetch(slice);
#pragma unroll 1
    for (i32 slice = 0; slice < count; slice++) {
      await_slices<STAGES - 2>();
      fetch(slice + STAGES - 1);
      const T *const stage = memory + used * (A::SIZE + B::SIZE);
      add_slice<A, B>(sums, stage + A::at(i, 0), stage + A::SIZE + B::at(j, 0), g, t);
      used = used + 1 == STAGES ? 0 : used + 1;
    }
    await_slices<0>();
#pragma unroll
    for (int m = 0; m < M; m++)
#pragma unroll
      for (int n = 0; n < N; n++)
#pragma unroll
        for (int q = 0; q < 4; q++)
          memory[(i + 16 * m + q / 2 * 8 + g) * PITCH + j + 8 * n + 2 * t + q % 2] = sums[m][n][q];
    __syncthreads();
  }

  /* The quick way gives NaN for an infinite factor, and does not test guarded factors for zero. */
  CALLED T carefully(const T *left, const T *right, i32 part, i32 row, i32 column) {
    const i32 end = min(first_slice(part + 1) * DEPTH, TERMS);
    T sum = 0;
#pragma unroll 1
    for (i32 k = first_slice(part) * DEPTH; k < end && sum == sum; k++) {
      const T x = Left::has(row, k) ? left[Left::own(row) + Left::summed(k)] : 0;
      const T y = Right::has(column, k) ? right[Right::own(column) + Right::summed(k)] : 0;
      if (!(Left::GUARDED && x == 0) && !(Right::GUARDED && y == 0)) sum += x * y;
    }
    return sum;
  }

  /* Neighbouring results, from (i, j) of the tile, which is (row, column) of the whole. */
  template <int RUN>
  __device__ __forceinline__ void take(T (&sums)[RUN], i32 i, i32 j, i32 row, i32 column) const {
#pragma unroll
    for (int k = 0; k < RUN; k++) sums[k] = ((const T *)fast)[i * PITCH + j + k];
#pragma unroll
    for (int k = 0; k < RUN; k++)
      if (sums[k] != sums[k]) sums[k] = carefully(left, right, part, row, column + k);
  }
};
