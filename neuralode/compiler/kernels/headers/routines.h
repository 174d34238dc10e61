/* Kernels that are the same in every program. Each has a thread for each item, 256 to a block. */

INLINE i64 item() { return (i64)blockIdx.x * 256 + threadIdx.x; }

INLINE i32 count_below(const i64 *sorted, i32 length, i64 key) {
  i32 low = 0;
  while (length > 0) {
    const i32 half = length / 2;
    if (sorted[low + half] < key) low += half + 1, length -= half + 1;
    else length = half;
  }
  return low;
}

/* A merge sort. A key is a row and then a position, so none are equal and the order is stable. */
INLINE void sort_runs(const i32 *rows, i64 *keys, i32 n) {
  i64 *const run = (i64 *)fast;
  const i64 i = item(), key = i < n ? (i64)rows[i] << 32 | i : 0x7fffffffffffffffLL;
  run[threadIdx.x] = key;
  __syncthreads();
  i32 rank = 0;
  for (i32 k = 0; k < 256; k++) rank += run[k] < key;
  if (i < n) keys[i - threadIdx.x + rank] = key;
}

INLINE void merge_runs(const i64 *keys, i64 *merged, i32 n, i32 width) {
  const i64 i = item(), own = i & ~(i64)(width - 1), other = own ^ width;
  if (i >= n) return;
  const i64 length = n - other < width ? n - other : width;
  const i32 below = length > 0 ? count_below(keys + other, (i32)length, keys[i]) : 0;
  merged[(own & other) + i - own + below] = keys[i];
}

INLINE void segments(const i64 *keys, i32 *order, i32 *starts, i32 n, i32 rows) {
  const i64 i = item();
  if (i < n) order[i] = (i32)keys[i];
  if (i <= rows) starts[i] = count_below(keys, n, i << 32);
}

/* From LAPACK's exchanges of rows, counted from 1: where each row came from, and their parity. */
template <class T> INLINE void permutation(const i32 *pivots, i64 *order, T *sign, i32 n) {
  if (item() >= n) return;
  i32 row = (i32)item(), odd = 0;
  for (i32 k = n - 1; k >= 0; k--) {
    const i32 pivot = pivots[k] > k && pivots[k] <= n ? pivots[k] - 1 : k; /* NaN may leave none */
    row = row == k ? pivot : row == pivot ? k : row;
    odd ^= pivot != k;
  }
  order[item()] = row;
  if (item() == 0) *sign = odd ? -1 : 1;
}

/* Keep of a half spectrum's first and last planes the part that a real signal can have. */
template <class T> INLINE void symmetrise(T *spectrum, i32 batch, i32 n0, i32 n1, i32 length) {
  const i64 i = item() / 2, plane = (i64)n0 * n1, at = i % plane;
  const i32 edge = item() % 2;
  const i64 mirror = (n0 - at / n1) % n0 * n1 + (n1 - at % n1) % n1;
  if (i >= batch * plane || mirror < at || (edge && length % 2)) return;
  T *const a = spectrum + 2 * (i * (length / 2 + 1) + edge * (length / 2));
  T *const b = a + 2 * (mirror - at) * (length / 2 + 1);
  const T real = a[0] / 2 + b[0] / 2, imaginary = a == b ? 0 : a[1] / 2 - b[1] / 2;
  b[0] = real, b[1] = -imaginary;
  a[0] = real, a[1] = imaginary;
}
