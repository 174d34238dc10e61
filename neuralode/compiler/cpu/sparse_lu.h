/* Multifrontal LU with a fixed pattern. A template: see templates.py. A vector divides a CHUNK.
   linalg/sparse_lu/supernodes.py gives the layout and makes the tables, and routines.py beside it
   explains the scaling and the refinement. */
#define UNROLLED _Pragma("GCC unroll 16")
enum { DEPTH_T = 8 }; /* panels whose updates are applied together */

typedef struct {
  i32 start, width, height, side, rows_at, front_at, child, sibling, entries, lower_at, upper_at;
} Node_T;

typedef struct {
  i32 size, count, nodes;
  const i32 *row_order, *column_order, *row, *column, *below, *in_parent, *entry, *place;
  const Node_T *node;
} Pattern_T;

/* Row i of the front, for pivot k, is at [i / CHUNK * CHUNK * width + k * CHUNK + i % CHUNK]. */
typedef struct {
  T *lower, *upper;
  i64 width;
} Panel_T;

INLINE i64 chunked_T(i64 i, i64 width) { return (i & -CHUNK) * width + (i & CHUNK - 1); }
INLINE T magnitude_T(T x) { return sizeof(T) == 8 ? __builtin_fabs(x) : __builtin_fabsf(x); }
INLINE T larger_T(T a, T b) { return a > b ? a : b; }

INLINE Pattern_T opened_T(const i32 *table) {
  Pattern_T p = {table[0], table[1]};
  p.row_order = table + 2, p.column_order = p.row_order + p.size;
  p.row = p.column_order + p.size, p.column = p.row + p.count, table = p.column + p.count;
  p.nodes = table[0], p.node = (const Node_T *)(table + 2);
  p.below = (const i32 *)(p.node + p.nodes + 1), p.in_parent = p.below + table[1];
  p.entry = p.in_parent + table[1], p.place = p.entry + p.count;
  return p;
}

/* Fill decays with distance, down to subnormal numbers, on which some processors are very slow. */
#ifdef __SSE__
INLINE unsigned flush_to_zero_T(void) {
  const unsigned before = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(before | 0x8000);
  return before;
}
INLINE void restore_T(unsigned before) { __builtin_ia32_ldmxcsr(before); }
#else
INLINE unsigned flush_to_zero_T(void) { return 0; }
INLINE void restore_T(unsigned before) {}
#endif

/* Take L U of some panels from the rows [top, bottom) of a front, in n vectors from column j. */
INLINE void update_strip_T(
    T *front, i64 side, i64 top, i64 bottom, i64 j, const Panel_T *panel, int panels, int n) {
  for (i64 i = top; i < bottom; i += CHUNK) {
    T *const corner = front + i * side + j;
    V sums[CHUNK][3];
    UNROLLED for (int r = 0; r < CHUNK; r++)
      UNROLLED for (int v = 0; v < n; v++) sums[r][v] = *(U *)(corner + r * side + v * LANES);
    for (const Panel_T *p = panel; p < panel + panels; p++) {
      const T *const l = p->lower + i * p->width, *u[3];
      UNROLLED for (int v = 0; v < n; v++) u[v] = p->upper + chunked_T(j + v * LANES, p->width);
      for (i64 k = 0; k < CHUNK * p->width; k += CHUNK) {
        V b[3];
        UNROLLED for (int v = 0; v < n; v++) b[v] = *(const U *)(u[v] + k);
        UNROLLED for (int r = 0; r < CHUNK; r++)
          UNROLLED for (int v = 0; v < n; v++) sums[r][v] -= l[k + r] * b[v];
      }
    }
    UNROLLED for (int r = 0; r < CHUNK; r++)
      UNROLLED for (int v = 0; v < n; v++) *(U *)(corner + r * side + v * LANES) = sums[r][v];
  }
}

OUTLINE void update_T(
    T *front, i64 side, i64 top, i64 bottom, i64 j, i64 end, const Panel_T *panel, int panels) {
  for (; j + 3 * LANES <= end && j + 4 * LANES != end; j += 3 * LANES)
    update_strip_T(front, side, top, bottom, j, panel, panels, 3);
  for (; j + 2 * LANES <= end; j += 2 * LANES)
    update_strip_T(front, side, top, bottom, j, panel, panels, 2);
  if (j < end) update_strip_T(front, side, top, bottom, j, panel, panels, 1);
}

/* Invert the block of the pivots up to `bottom` by Gauss-Jordan, and store the panel. */
OUTLINE void eliminate_T(const T *front, i64 side, i64 bottom, Panel_T p) {
  const i64 w = p.width, first = bottom - w;
  union { V v[2 * PANEL / LANES]; T x[2 * PANEL]; } block[PANEL], *row[PANEL];
  for (int i = 0; i < w; i++) {
    row[i] = block + i;
    UNROLLED for (int v = 0; v < PANEL / LANES; v++) {
      block[i].v[v] = v * LANES < w ? *(const U *)(front + (first + i) * side + first + v * LANES)
                                    : (V){0};
      block[i].v[v + PANEL / LANES] = (V){0};
    }
    block[i].x[PANEL + i] = 1;
  }
  for (int k = 0; k < w; k++) {
    int best = k;
    T largest = magnitude_T(row[k]->x[k]);
    for (int i = k + 1; i < w; i++)
      if (magnitude_T(row[i]->x[k]) > largest) largest = magnitude_T(row[best = i]->x[k]);
    __typeof__(*row) const chosen = row[best];
    row[best] = row[k], row[k] = chosen;
    const T inverse = 1 / (largest < EPSILON_T ? STAND_IN_T : chosen->x[k]);
    V pivot[2 * PANEL / LANES];
    UNROLLED for (int v = 0; v < 2 * PANEL / LANES; v++) pivot[v] = chosen->v[v] * inverse;
    for (int i = 0; i < w; i++) {
      const T ratio = block[i].x[k];
      UNROLLED for (int v = 0; v < 2 * PANEL / LANES; v++) block[i].v[v] -= ratio * pivot[v];
    }
    UNROLLED for (int v = 0; v < 2 * PANEL / LANES; v++) chosen->v[v] = pivot[v];
  }
  for (i64 i = first / CHUNK * CHUNK; i < bottom; i++) {
    T *const to = p.lower + chunked_T(i, w);
    for (int k = 0; k < w; k++) to[k * CHUNK] = i < first ? 0 : row[i - first]->x[PANEL + k];
  }
  for (i64 i = bottom; i < side; i += CHUNK)
    for (int k = 0; k < w; k++)
      UNROLLED for (int r = 0; r < CHUNK; r++)
        p.lower[i * w + k * CHUNK + r] = front[(i + r) * side + first + k];
  for (i64 j = bottom; j < side; j += LANES) {
    V b[PANEL];
    UNROLLED for (int k = 0; k < PANEL; k++)
      b[k] = k < w ? *(const U *)(front + (first + k) * side + j) : (V){0};
    for (int i = 0; i < w; i++) {
      const T *const d = row[i]->x + PANEL;
      V even = {0}, odd = {0};
      UNROLLED for (int k = 0; k < PANEL; k += 2) even += d[k] * b[k], odd += d[k + 1] * b[k + 1];
      *(U *)(p.upper + chunked_T(j, w) + i * CHUNK) = even + odd;
    }
  }
}

/* Leave the Schur complement in the front's last rows and columns. */
INLINE void factor_front_T(T *front, const Node_T *node, T *lu) {
  const i64 side = node->side, end = node->width + (-node->width & CHUNK - 1);
  T *lower = lu + node->lower_at, *upper = lu + node->upper_at;
  Panel_T owed[DEPTH_T];
  int count = 0;
  for (i64 top = 0, w = (node->width - 1) % PANEL + 1; top < end; w = PANEL) {
    const i64 bottom = top + w + (-w & CHUNK - 1);
    if (count) {
      update_T(front, side, top, bottom, bottom, side, owed, count);
      update_T(front, side, top, side, top, bottom, owed, count);
    }
    owed[count] = (Panel_T){lower - top * w, upper - bottom * w, w};
    eliminate_T(front, side, bottom, owed[count++]);
    lower += (side - top) * w, upper += (side - bottom) * w, top = bottom;
    if (count == DEPTH_T || top == end) update_T(front, side, top, side, top, side, owed, count);
    if (count == DEPTH_T) count = 0;
  }
}

/* The scaled entries, then the scales of the rows and columns, then their weights. */
INLINE void equilibrate_T(const Pattern_T *p, const T *entries, T *a) {
  T *const by_row = a + p->count, *const by_column = by_row + p->size;
  T *const weights = by_column + p->size;
  __builtin_memset(by_row, 0, 4 * sizeof(T) * p->size);
  for (i64 e = 0; e < p->count; e++)
    by_row[p->row[e]] = larger_T(by_row[p->row[e]], magnitude_T(entries[e]));
  for (i64 i = 0; i < p->size; i++) by_row[i] = 1 / by_row[i];
  for (i64 e = 0; e < p->count; e++) {
    a[e] = entries[e] * by_row[p->row[e]];
    by_column[p->column[e]] = larger_T(by_column[p->column[e]], magnitude_T(a[e]));
  }
  for (i64 i = 0; i < p->size; i++) by_column[i] = 1 / by_column[i];
  for (i64 e = 0; e < p->count; e++) {
    const T size = magnitude_T(a[e] *= by_column[p->column[e]]);
    weights[p->row[e]] += size, weights[p->size + p->column[e]] += size;
  }
  for (i64 i = 0; i < 2 * p->size; i++) weights[i] = 1 / (weights[i] * (1 + weights[i] / CLOSE_T));
}

OUTLINE void sparse_factor_T(T *factors, const T *entries, const i32 *table, T *fronts) {
  const Pattern_T p = opened_T(table);
  const i32 *entry = p.entry, *place = p.place;
  equilibrate_T(&p, entries, factors);
  T *const lu = factors + (p.count + 4 * p.size + PANEL - 1) / PANEL * PANEL;
  const unsigned mode = flush_to_zero_T();
  for (const Node_T *node = p.node; node < p.node + p.nodes; node++) {
    const i64 side = node->side;
    T *const front = fronts + node->front_at;
    __builtin_memset(front, 0, sizeof(T) * side * side);
    for (i32 e = 0; e < node->entries; e++) front[*place++] = factors[*entry++];
    for (i32 c = node->child; c >= 0; c = p.node[c].sibling) {
      const Node_T child = p.node[c];
      const i32 *const at = p.in_parent + child.rows_at;
      const i64 first = child.width + (-child.width & CHUNK - 1), step = child.side;
      const T *from = fronts + child.front_at + first * (step + 1);
      /* Rows go a chunk at a time. Those beyond the last are zero, and may be added anywhere. */
      for (i64 i = 0; i < child.height; i += CHUNK, from += CHUNK * step) {
        T *to[CHUNK];
        UNROLLED for (int r = 0; r < CHUNK; r++)
          to[r] = front + (i + r < child.height ? at[i + r] : 0) * side;
        for (i64 j = 0; j < child.height;) {
          const i64 k = at[j];
          if (j + LANES <= child.height && at[j + LANES - 1] == k + LANES - 1) {
            UNROLLED for (int r = 0; r < CHUNK; r++)
              *(U *)(to[r] + k) += *(const U *)(from + r * step + j);
            j += LANES;
          } else {
            UNROLLED for (int r = 0; r < CHUNK; r++) to[r][k] += from[r * step + j];
            j++;
          }
        }
      }
    }
    factor_front_T(front, node, lu);
  }
  restore_T(mode);
}

/* t[i] -= Σ m[i, k] y[k] over the w pivots of a panel. */
INLINE void take_columns_T(T *t, const T *m, const T *y, i64 rows, int w) {
  V known[PANEL];
  UNROLLED for (int k = 0; k < w; k++) known[k] = y[k] - (V){0};
  for (i64 i = 0; i < rows; i += LANES) {
    const T *const own = m + chunked_T(i, w);
    V sums[2] = {*(U *)(t + i)};
    UNROLLED for (int k = 0; k < w; k++) sums[k % 2] -= *(const U *)(own + k * CHUNK) * known[k];
    *(U *)(t + i) = sums[0] + sums[1];
  }
}

/* y[k] -= Σ m[i, k] t[i]. It runs backward through memory, as the sweep around it does. */
INLINE void take_rows_T(T *t, const T *m, T *y, i64 rows, int w) {
  V sums[PANEL];
  UNROLLED for (int k = 0; k < PANEL; k++) sums[k] = (V){0};
  for (i64 i = rows - LANES; i >= 0; i -= LANES) {
    const T *const own = m + chunked_T(i, w);
    UNROLLED for (int k = w - 1; k >= 0; k--)
      sums[k] += *(const U *)(own + k * CHUNK) * *(U *)(t + i);
  }
  UNROLLED for (int k = 0; k < w; k += LANES) {
    transpose_T(sums + k);
    UNROLLED for (int l = 1; l < LANES; l++) sums[k] += sums[k + l];
    UNROLLED for (int l = 0; l < LANES; l++)
      if (k + l < w) y[k + l] -= sums[k][l];
  }
}

#define WITH_FIXED_WIDTH(function) \
  switch (w) { \
    case 1: return function(t, m, y, rows, 1); \
    case 2: return function(t, m, y, rows, 2); \
    case 3: return function(t, m, y, rows, 3); \
    case 4: return function(t, m, y, rows, 4); \
    case 5: return function(t, m, y, rows, 5); \
    case 6: return function(t, m, y, rows, 6); \
    case 7: return function(t, m, y, rows, 7); \
    default: return function(t, m, y, rows, PANEL); \
  }
OUTLINE void columns_T(T *t, const T *m, T *y, i64 rows, int w) { WITH_FIXED_WIDTH(take_columns_T) }
OUTLINE void rows_T(T *t, const T *m, T *y, i64 rows, int w) { WITH_FIXED_WIDTH(take_rows_T) }

/* Solve in place with the factors alone. `t` holds the part of x that one front has. */
OUTLINE void sweep_T(const Pattern_T *p, const T *lu, T *x, T *t, int transposed) {
  for (const Node_T *node = p->node; node < p->node + p->nodes; node++) {
    const i64 side = node->side, pad = -node->width & CHUNK - 1, end = pad + node->width;
    const T *m = lu + (transposed ? node->upper_at : node->lower_at);
    const i32 *const below = p->below + node->rows_at;
    T *const own = x + node->start - pad;
    __builtin_memset(t, 0, sizeof(T) * side);
    for (i64 top = 0, w = (node->width - 1) % PANEL + 1; top < end; w = PANEL) {
      const i64 bottom = top + w + (-w & CHUNK - 1), first = bottom - w;
      if (top) for (int k = 0; k < PANEL; k++) own[first + k] += t[first + k];
      if (!transposed) {
        T solved[PANEL] = {0};
        columns_T(solved, m, own + first, bottom - top, w);
        for (i64 i = first; i < bottom; i++) own[i] = -solved[i - top];
        m += (bottom - top) * w;
      }
      columns_T(t + bottom, m, own + first, side - bottom, w);
      m += (side - bottom) * w, top = bottom;
    }
    for (i64 i = 0; i < node->height; i++) x[below[i]] += t[end + i];
  }
  for (const Node_T *node = p->node + p->nodes; node-- > p->node;) {
    const i64 side = node->side, pad = -node->width & CHUNK - 1, end = pad + node->width;
    const i32 *const below = p->below + node->rows_at;
    T *const own = x + node->start - pad;
    /* The next supernode's part starts where this one's ends. */
    const T *m = lu + (transposed ? node[1].lower_at : node[1].upper_at);
    UNROLLED for (int r = 0; r < CHUNK; r++) t[r] = t[side - CHUNK + r] = 0;
    for (i64 i = 0; i < node->height; i++) t[end + i] = x[below[i]];
    for (i64 bottom = end; bottom > 0; bottom -= PANEL) {
      const i64 top = bottom > PANEL ? bottom - PANEL : 0, first = top ? top : pad;
      const i64 w = bottom - first;
      rows_T(t + bottom, m -= (side - bottom) * w, own + first, side - bottom, w);
      if (transposed) {
        for (i64 i = first; i < bottom; i++) t[i] = -own[i], own[i] = 0;
        rows_T(t + top, m -= (bottom - top) * w, own + first, bottom - top, w);
      }
      if (top) for (int k = 0; k < PANEL; k++) t[top + k] = own[top + k];
    }
  }
}

/* The largest of |x| times the weights, if there are any; NaN unless all are finite. */
INLINE T norm_T(const T *x, const T *weights, i64 size) {
  T largest[CHUNK] = {0}, zero[CHUNK] = {0};
  for (i64 i = 0; i < size; i += CHUNK)
    UNROLLED for (int r = 0; r < CHUNK; r++) {
      const T own = i + r < size ? magnitude_T(x[i + r]) * (weights ? weights[i + r] : 1) : 0;
      largest[r] = larger_T(largest[r], own), zero[r] += 0 * own;
    }
  for (int r = 1; r < CHUNK; r++) *largest = larger_T(*largest, largest[r]), *zero += zero[r];
  return *largest + *zero;
}

OUTLINE void sparse_substitute_T(
    T *result, const T *b, const T *factors, const i32 *table, T *work, int transposed) {
  const Pattern_T p = opened_T(table);
  const i64 n = p.size, mine = transposed ? n : 0, other = n - mine;
  const T *const scales = factors + p.count, *const weights = scales + 2 * n + mine;
  const T *const lu = factors + (p.count + 4 * n + PANEL - 1) / PANEL * PANEL;
  const i32 *const row = transposed ? p.column : p.row;
  const i32 *const column = transposed ? p.row : p.column;
  T *const given = work, *const x = given + n, *const r = x + n;
  T *const t = work + (3 * n | PANEL - 1) + 1;
  T error = INFINITE;
  for (i64 i = 0; i < n; i++) x[i] = given[i] = b[p.row_order[mine + i]] * scales[mine + i];
  for (int turn = 0; turn < SWEEPS_T; turn++) {
    const unsigned mode = flush_to_zero_T();
    sweep_T(&p, lu, turn ? r : x, t, transposed);
    restore_T(mode);
    if (turn) for (i64 i = 0; i < n; i++) x[i] += r[i];
    __builtin_memcpy(r, given, sizeof(T) * n);
    for (i64 e = 0; e < p.count; e++) r[row[e]] -= factors[e] * x[column[e]];
    const T last = error;
    error = norm_T(r, weights, n) / (norm_T(x, 0, n) + NEGLIGIBLE_T);
    if (!(error > CLOSE_T * EPSILON_T && error < last / 2)) break;
  }
  const T verdict = error <= TOLERATED_T * EPSILON_T ? 1 : NOT_A_NUMBER;
  for (i64 i = 0; i < n; i++) result[p.row_order[other + i]] = x[i] * scales[other + i] * verdict;
}
