/* The inner loops of a large product. A template: see templates.py.
   A panel holds two vectors of one factor for each term. A tile is ROWS_T rows of the result. */
enum { ROWS_T = sizeof(V) == 64 ? 8 : 6 };
enum { UNGUARDED_T, ZERO_ROW_WINS_T, ZERO_PANEL_WINS_T }; /* whose zero annuls even a NaN */

/* Term k of column j lies at x[at[k] + j * step]. Missing columns are zero. */
OUTLINE void pack_T(V *panel, const T *x, const i64 *at, i64 step, int terms, int columns) {
  if (step == 1 && columns == 2 * LANES) {
    for (int k = 0; k < terms; k++)
      panel[2 * k] = *(const U *)(x + at[k]), panel[2 * k + 1] = *(const U *)(x + at[k] + LANES);
    return;
  }
  for (int half = 0; half < 2; half++) {
    const int first = half * LANES, count = columns - first;
    for (int k = 0; k < terms;) {
      V v[LANES];
      if (count >= LANES && step == 1) {
        panel[2 * k + half] = *(const U *)(x + at[k] + first), k++;
      } else if (count > 0 && k + LANES <= terms && adjacent_T(at + k)) {
        EACH_LANE(l) v[l] = l < count ? *(const U *)(x + at[k] + (first + l) * step) : (V){0};
        transpose_T(v);
        EACH_LANE(l) panel[2 * (k + l) + half] = v[l];
        k += LANES;
      } else {
        T *to = (T *)(panel + 2 * k + half);
        *(V *)to = (V){0};
        for (int l = 0; l < count && l < LANES; l++) to[l] = x[at[k] + (first + l) * step];
        k++;
      }
    }
  }
}

OUTLINE void guarded_tile_T(
    V *sums, const T *const *rows, const i64 *at, const V *panel, int terms, int guard) {
  for (int i = 0; i < 2 * ROWS_T; i++) {
    V total = {0};
    for (int k = 0; k < terms; k++) {
      const V a = rows[i / 2][at[k]] - (V){0}, b = panel[2 * k + i % 2];
      const __typeof__(a != 0) counts = (guard == ZERO_ROW_WINS_T ? a : b) != 0;
      total += (V)((__typeof__(counts))a & counts) * (V)((__typeof__(counts))b & counts);
    }
    sums[i] += total;
  }
}

/* Add rows[r][at[k]] * panel[k] over k to the sums of row r. A guard changes only a result that
   would be NaN, so it is applied only then. */
OUTLINE void tile_T(
    V *sums, const T *const *rows, const i64 *at, const V *panel, int terms, int guard) {
  V left[ROWS_T], right[ROWS_T], all = {0};
#pragma GCC unroll 8
  for (int r = 0; r < ROWS_T; r++) left[r] = right[r] = (V){0};
#pragma GCC unroll 4
  for (i64 k = 0; k < terms; k++) {
    const V b = panel[2 * k], c = panel[2 * k + 1];
#pragma GCC unroll 8
    for (int r = 0; r < ROWS_T; r++) {
      const V a = rows[r][at[k]] - (V){0};
      left[r] += a * b, right[r] += a * c;
    }
  }
  if (guard) {
    int wrong = 0;
#pragma GCC unroll 8
    for (int r = 0; r < ROWS_T; r++) all += left[r] + right[r];
    EACH_LANE(l) wrong |= all[l] != all[l];
    if (wrong) {
      guarded_tile_T(sums, rows, at, panel, terms, guard);
      return;
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < ROWS_T; r++) sums[2 * r] += left[r], sums[2 * r + 1] += right[r];
}
