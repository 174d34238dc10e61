/* `Product::multiply` for floats on Hopper, whose tensor cores reach their full speed only for a
   group of four warps. The left factor goes straight to registers, and both halves of the right one
   to shared memory, in blocks of 8 rows x 4 terms. */

/* What a warp holds of a factor: GROUPS x 8 rows of a slice of 32 terms. Terms and rows are dealt
   out so that a thread's loads are wide; any order will do that both factors and the result share. */
template <class Factor, int GROUPS, int WIDTH, int TERMS> struct Fragment {
  enum { PAIRS = !Factor::DEEP && Factor::WIDE > 1 && GROUPS == 2 };
  f32 x[GROUPS][8];

  INLINE i32 row(i32 group, i32 g) { return PAIRS ? 2 * g + group : 8 * group + g; }

  __device__ __forceinline__ void fetch(const f32 *factor, i32 origin, i32 start) {
    const i32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < (PAIRS ? 1 : GROUPS); j++) {
      const i32 i = origin + row(j, g), last = Factor::LENGTH - 1 - PAIRS;
      const i32 index = Factor::LENGTH % WIDTH ? min(i, last) : i;
      const f32 *const own = factor + Factor::own(index);
#pragma unroll
      for (int c = 0; c < 8; c += Factor::DEEP && Factor::WIDE > 1 ? 4 : 1) {
        const i32 k = start + c / 4 * 16 + 4 * t + c % 4;
        const bool inside = (TERMS % 32 == 0 || k < TERMS) && Factor::has(index, k);
        const f32 *const from = own + Factor::summed(k);
        if (Factor::DEEP && Factor::WIDE > 1) {
          const float4 four = inside ? *(const float4 *)from : float4{};
          x[j][c] = four.x, x[j][(c + 1) % 8] = four.y, x[j][(c + 2) % 8] = four.z, x[j][(c + 3) % 8] = four.w;
        } else if (PAIRS) {
          const float2 two = inside ? *(const float2 *)from : float2{};
          x[0][c] = two.x, x[GROUPS - 1][c] = two.y;
        } else {
          x[j][c] = inside ? *from : 0;
        }
      }
    }
  }
};

#define FOUR(c, k) "+f"(c[k]), "+f"(c[k + 1]), "+f"(c[k + 2]), "+f"(c[k + 3])
#define SIXTEEN(c, k) FOUR(c, k), FOUR(c, k + 4), FOUR(c, k + 8), FOUR(c, k + 12)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADDS)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(n, results, operands) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {" results "}, " operands ", 1, 1;"

template <int ADDS> INLINE void wgmma(f32 (&c)[16], const unsigned (&a)[4], i64 b) {
  asm volatile(WGMMA(32, FIRST_16, "{%16,%17,%18,%19}, %20, %21") : SIXTEEN(c, 0) : OPERANDS);
}
template <int ADDS> INLINE void wgmma(f32 (&c)[32], const unsigned (&a)[4], i64 b) {
  asm volatile(WGMMA(64, FIRST_32, "{%32,%33,%34,%35}, %36, %37") : SIXTEEN(c, 0), SIXTEEN(c, 16) : OPERANDS);
}
template <int ADDS> INLINE void wgmma(f32 (&c)[64], const unsigned (&a)[4], i64 b) {
  asm volatile(WGMMA(128, FIRST_64, "{%64,%65,%66,%67}, %68, %69")
               : SIXTEEN(c, 0), SIXTEEN(c, 16), SIXTEEN(c, 32), SIXTEEN(c, 48) : OPERANDS);
}

/* Where few blocks wait for memory, each has SHARES teams of warps, which deal out its terms. */
template <class Left, class Right, int ROWS, int COLUMNS, int TERMS, int SHARES, class P>
INLINE void multiply_in_groups(const P &product, i32 top, i32 side) {
  enum { GROUPS = 2 * COLUMNS / ROWS, HALF = 32 * COLUMNS, STAGES = 3, THREADS = 2 * ROWS };
  const i32 share = SHARES > 1 ? __shfl_sync(~0u, threadIdx.x / THREADS, 0) : 0;
  const i32 warp = threadIdx.x / 32 - share * (THREADS / 32), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const i32 own = P::first_slice(product.part), slices = P::first_slice(product.part + 1) - own;
  const i32 first = own + slices * share / SHARES, count = own + slices * (share + 1) / SHARES - first;
  Fragment<Left, 2, ROWS, TERMS> a;
  Fragment<Right, GROUPS, COLUMNS, TERMS> b;
  unsigned *const memory = (unsigned *)fast + share * STAGES * 2 * HALF;
  f32 sums[COLUMNS / 2] = {}, c[COLUMNS / 2] = {};

  const auto fetch_left = [&](i32 slice) {
    if (slice < count) a.fetch(product.left, top + 16 * warp, (first + slice) * 32);
  };
  const auto fetch_right = [&](i32 slice) {
    if (slice < count) b.fetch(product.right, side + 8 * GROUPS * warp, (first + slice) * 32);
  };
  const auto publish = [&](i32 stage) {
    unsigned *const own = memory + stage * 2 * HALF + 32 * GROUPS * warp + lane;
#pragma unroll
    for (int j = 0; j < GROUPS; j++)
#pragma unroll
      for (int k = 0; k < 8; k++) {
        const Halves y = halves(b.x[j][k]);
        own[4 * COLUMNS * k + 32 * j] = y.high, own[HALF + 4 * COLUMNS * k + 32 * j] = y.low;
      }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  };
  const auto await_share = [&] {
    if (SHARES == 1) __syncthreads();
    else asm volatile("bar.sync %0, %1;" ::"r"(1 + share), "r"(2 * ROWS) : "memory");
  };

  fetch_right(0), fetch_left(0);
  publish(0);
  fetch_right(1);
  await_share();
#pragma unroll 1
  for (i32 slice = 0, stage = 0; slice < count; slice++) {
    unsigned high[4][4], low[4][4];
#pragma unroll
    for (int q = 0; q < 16; q++) {
      const Halves x = halves(a.x[q % 2][q / 2]);
      high[q / 4][q % 4] = x.high, low[q / 4][q % 4] = x.low;
      asm volatile("" : "+r"(high[q / 4][q % 4]), "+r"(low[q / 4][q % 4]));
    }
    fetch_left(slice + 1);
    /* In units of 16 bytes: the start, and the distances to the next terms and to the next rows. */
    const i64 start = (unsigned)__cvta_generic_to_shared(memory + stage * 2 * HALF) % (1 << 18) / 16;
    const i64 right = start | (i64)COLUMNS << 16 | 8LL << 32;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    wgmma<0>(c, low[0], right);
#pragma unroll
    for (int k = 1; k < 4; k++) wgmma<1>(c, low[k], right + 2 * COLUMNS * k);
#pragma unroll
    for (int k = 0; k < 4; k++) wgmma<1>(c, high[k], right + 2 * COLUMNS * k + HALF / 4);
#pragma unroll
    for (int k = 0; k < 4; k++) wgmma<1>(c, high[k], right + 2 * COLUMNS * k);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    stage = stage + 1 == STAGES ? 0 : stage + 1;
    publish(stage);
    fetch_right(slice + 2);
    await_share();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int q = 0; q < COLUMNS / 2; q++) {
      asm volatile("" : "+f"(c[q])::"memory");
      sums[q] += c[q];
    }
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < SHARES; turn++) {
#pragma unroll
    for (int q = 0; q < COLUMNS / 2; q++) {
      const i32 block = q / 4, j = block / GROUPS * 8 * GROUPS + b.row(block % GROUPS, 2 * t + q % 2);
      f32 *const result = (f32 *)fast + (16 * warp + a.row(q / 2 % 2, g)) * P::PITCH + j;
      if (share == turn) *result = turn ? *result + sums[q] : sums[q];
    }
    __syncthreads();
  }
}
