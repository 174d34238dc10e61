/* Sums over the rows that a block takes: OWN numbers that each thread adds up itself, and PATCHES
   of 4 x 4 results of outer products, whose factors are staged in rows of PITCH.

   Where there are more threads than patches, groups of them share out the rows. */
template <class T, int THREADS, int OWN, int PATCHES, int PITCH> struct Sums {
  enum { GROUPS = PATCHES && PATCHES < THREADS ? THREADS / (PATCHES + !PATCHES) : 1 };
  enum { EACH = PATCHES ? (PATCHES + THREADS - 1) / THREADS : 1, LENGTH = OWN + 16 * PATCHES };
  struct Patch { i32 first, second, result, pitch; bool guard; T sums[16]; };

  T *staged;
  i32 group;
  Patch patches[EACH];

  __device__ __forceinline__ void start(T *memory) {
    staged = memory, group = GROUPS > 1 ? threadIdx.x / (PATCHES + !PATCHES) : 0;
#pragma unroll
    for (int n = 0; n < EACH; n++) patches[n] = {};
  }

  /* Take this thread's patches of one product, whose own are numbered from `number`. */
  __device__ __forceinline__ void assign(i32 number, i32 first, i32 down, i32 second, i32 across, bool guard) {
#pragma unroll
    for (int n = 0; n < EACH; n++) {
      const i32 k = n * THREADS + threadIdx.x - group * PATCHES - number, i = k / across, j = k % across;
      if (k >= 0 && k < down * across && group < GROUPS)
        patches[n] = {first + 4 * i, second + 4 * j, 16 * (number + i * across) + 4 * j, 4 * across, guard};
    }
  }

  template <bool CAREFUL>
  __device__ __forceinline__ void sum_rows(const Patch &patch, i32 rows, T (&sums)[16]) const {
    struct alignas(16) Four { T x[4]; };
#pragma unroll
    for (int q = 0; q < 16; q++) sums[q] = 0;
#pragma unroll(CAREFUL ? 1 : 4)
    for (i32 row = group; row < rows; row += GROUPS) {
      const Four a = *(const Four *)(staged + row * PITCH + patch.first);
      const Four b = *(const Four *)(staged + row * PITCH + patch.second);
#pragma unroll
      for (int q = 0; q < 16; q++)
        if (!CAREFUL || a.x[q / 4] != 0) sums[q] += a.x[q / 4] * b.x[q % 4];
    }
  }

  /* Take in the rows that are staged, of which there are `left` or a full tile. */
  __device__ __forceinline__ void add(i32 left) {
    __syncthreads(); /* This also keeps the weights from being held in registers. */
    if (!PATCHES) return;
#pragma unroll
    for (int n = 0; n < EACH; n++) {
      if (!patches[n].pitch) continue;
      T sums[16], any = 0;
      sum_rows<false>(patches[n], min(left, THREADS), sums);
#pragma unroll
      for (int q = 0; q < 16; q++) any += sums[q];
      if (any != any && patches[n].guard) sum_rows<true>(patches[n], min(left, THREADS), sums);
#pragma unroll
      for (int q = 0; q < 16; q++) patches[n].sums[q] += sums[q];
    }
    __syncthreads();
  }

  __device__ __forceinline__ void write(T *totals, i32 length, i32 rows, i32 pitch) const {
    __syncthreads();
    for (i32 k = threadIdx.x; k < length; k += THREADS) {
      T sum = 0;
#pragma unroll 16
      for (i32 row = 0; row < rows; row++) sum += staged[row * pitch + k];
      totals[k] = sum;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void finish(const T *own, T *totals) const {
    totals += (i64)blockIdx.x * LENGTH;
#pragma unroll
    for (int k = 0; k < OWN; k++) staged[threadIdx.x * (OWN | 1) + k] = own[k];
    write(totals, OWN, THREADS, OWN | 1);
#pragma unroll
    for (int n = 0; n < EACH; n++)
#pragma unroll
      for (int q = 0; q < 16; q++)
        if (patches[n].pitch)
          staged[16 * group * PATCHES + patches[n].result + q / 4 * patches[n].pitch + q % 4] = patches[n].sums[q];
    write(totals + OWN, 16 * PATCHES, GROUPS, 16 * PATCHES);
  }
};
