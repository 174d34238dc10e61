/* Dense routines through SciPy's LAPACK. Matrices lie by columns, and results replace the first.
   One that fails gives NaN, as its generated form does. */
#define LAPACK_T(name, ...) \
  ((void (*)())lapack_routines[2 * name + (sizeof(T) == 8)])(__VA_ARGS__)

INLINE void fill_with_nan_T(T *x, i64 size) {
  for (i64 k = 0; k < size; k++) x[k] = NOT_A_NUMBER;
}

/* The iterative routines may print, or never end, on anything else. */
INLINE int is_finite_T(const T *x, i64 size) {
  int all = 1;
  for (i64 k = 0; k < size; k++) all &= __builtin_isfinite(x[k]) != 0;
  return all;
}

OUTLINE void getrf_T(T *a, i64 *order, T *sign, i32 *pivots, i32 n) {
  i32 info;
  LAPACK_T(GETRF, &n, &n, a, &n, pivots, &info);
  *sign = 1;
  for (i32 k = 0; k < n; k++) order[k] = k;
  for (i32 k = 0; k < n; k++) {
    const i64 pivot = pivots[k] - 1, moved = order[pivot];
    order[pivot] = order[k];
    order[k] = moved;
    if (pivot != k) *sign = -*sign;
  }
}

OUTLINE void trsm_T(T *b, T *a, i32 n, i32 columns, i32 lower, i32 unit, i32 transposed) {
  T one = 1;
  LAPACK_T(TRSM, "l", lower ? "l" : "u", transposed ? "t" : "n", unit ? "u" : "n", &n, &columns,
           &one, a, &n, b, &n);
}

OUTLINE void potrf_T(T *a, i32 n) {
  i32 info;
  LAPACK_T(POTRF, "l", &n, a, &n, &info);
  if (info) fill_with_nan_T(a, (i64)n * n);
  for (i64 j = 0; j < n; j++)
    for (i64 i = 0; i < j; i++) a[i + j * n] = 0;
}

OUTLINE void geqrf_T(T *q, T *r, T *weights, T *work, i32 m, i32 n, i32 columns, i32 room) {
  i32 info;
  LAPACK_T(GEQRF, &m, &n, q, &m, weights, work, &room, &info);
  for (i64 j = 0; j < n; j++)
    for (i64 i = 0; i < n; i++) r[i + j * n] = i <= j ? q[i + j * m] : 0;
  LAPACK_T(ORGQR, &m, &columns, &n, q, &m, weights, work, &room, &info);
}

OUTLINE void syevd_T(T *a, T *w, T *work, i32 *integers, i32 n, i32 room, i32 integer_room) {
  i32 info = 1;
  if (is_finite_T(a, (i64)n * n))
    LAPACK_T(SYEVD, "v", "l", &n, a, &n, w, work, &room, integers, &integer_room, &info);
  if (!info) return;
  fill_with_nan_T(a, (i64)n * n);
  fill_with_nan_T(w, n);
}

OUTLINE void gesdd_T(T *a, T *u, T *s, T *vt, T *work, i32 *integers, i32 m, i32 n, i32 room) {
  i32 info = 1;
  if (is_finite_T(a, (i64)m * n))
    LAPACK_T(GESDD, "s", &m, &n, a, &m, s, u, &m, vt, &n, work, &room, integers, &info);
  if (!info) return;
  fill_with_nan_T(u, (i64)m * n);
  fill_with_nan_T(s, n);
  fill_with_nan_T(vt, (i64)n * n);
}
