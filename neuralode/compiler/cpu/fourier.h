/* Fourier transforms of LANES lines at once, one in each lane. A template: see templates.py. */
typedef struct { V re, im; } complex_T;

INLINE complex_T plus_T(complex_T a, complex_T b) { return (complex_T){a.re + b.re, a.im + b.im}; }
INLINE complex_T minus_T(complex_T a, complex_T b) { return (complex_T){a.re - b.re, a.im - b.im}; }
INLINE complex_T conjugate_T(complex_T a) { return (complex_T){a.re, -a.im}; }
INLINE complex_T over_i_T(complex_T a) { return (complex_T){a.im, -a.re}; }
INLINE complex_T times_T(complex_T a, T re, T im) {
  return (complex_T){a.re * re - a.im * im, a.re * im + a.im * re};
}

INLINE void four_T(complex_T *y, complex_T a, complex_T b, complex_T c, complex_T d) {
  const complex_T p = plus_T(a, c), q = minus_T(a, c);
  const complex_T r = plus_T(b, d), s = over_i_T(minus_T(b, d));
  y[0] = plus_T(p, r), y[1] = plus_T(q, s), y[2] = minus_T(p, r), y[3] = minus_T(q, s);
}

/* The transform of x, whose length is 2, 4, 8 or odd, into y[0], y[m], ...
   roots[2 * k * apart] is the real part of exp(-2 pi i k / radix). */
INLINE void butterfly_T(complex_T *y, int m, complex_T *x, int radix, const T *roots, int apart) {
  complex_T even[4], odd[4];
  if (radix == 2) {
    y[0] = plus_T(x[0], x[1]), y[m] = minus_T(x[0], x[1]);
  } else if (radix == 4) {
    four_T(even, x[0], x[1], x[2], x[3]);
    y[0] = even[0], y[m] = even[1], y[2 * m] = even[2], y[3 * m] = even[3];
  } else if (radix == 8) {
    const T half = (T)0.70710678118654752440;
    four_T(odd, x[1], x[3], x[5], x[7]);
    odd[1] = (complex_T){(odd[1].re + odd[1].im) * half, (odd[1].im - odd[1].re) * half};
    odd[2] = over_i_T(odd[2]);
    odd[3] = (complex_T){(odd[3].im - odd[3].re) * half, (odd[3].re + odd[3].im) * -half};
    four_T(even, x[0], x[2], x[4], x[6]);
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++)
      y[k * m] = plus_T(even[k], odd[k]), y[(k + 4) * m] = minus_T(even[k], odd[k]);
  } else { /* Opposite terms share a cosine and a sine. */
    complex_T total = x[0];
#pragma GCC unroll 3
    for (int q = 1; q <= radix / 2; q++) {
      const complex_T a = x[q], b = x[radix - q];
      x[q] = plus_T(a, b), x[radix - q] = over_i_T(minus_T(b, a));
      total = plus_T(total, x[q]);
    }
    y[0] = total;
#pragma GCC unroll 3
    for (int k = 1; k <= radix / 2; k++) {
      complex_T a = x[0], b = {{0}, {0}};
#pragma GCC unroll 3
      for (int q = 1; q <= radix / 2; q++) {
        const T *w = roots + 2 * apart * (k * q % radix);
        a.re += x[q].re * w[0], a.im += x[q].im * w[0];
        b.re += x[radix - q].re * w[1], b.im += x[radix - q].im * w[1];
      }
      y[k * m] = plus_T(a, b), y[(radix - k) * m] = minus_T(a, b);
    }
  }
}

/* Join transforms of length m, `radix` at a time and in place. x has room for that many numbers. */
INLINE void stage_T(complex_T *z, int n, int m, int radix, const T *roots, complex_T *x) {
  for (int j = 0; j < m; j++)
    for (complex_T *y = z + j; y < z + n; y += m * radix) {
      x[0] = y[0];
#pragma GCC unroll 8
      for (int q = 1; q < radix; q++) {
        const T *w = roots + 2 * (n / (m * radix)) * j * q;
        x[q] = m == 1 ? y[q] : times_T(y[q * m], w[0], w[1]);
      }
      butterfly_T(y, m, x, radix, roots, n / radix);
    }
}

/* From the transform of 2 m real numbers taken as m complex ones, to their half spectrum. */
OUTLINE void unfold_T(complex_T *z, int m, const T *roots) {
  z[m] = (complex_T){z[0].re - z[0].im, {0}};
  z[0] = (complex_T){z[0].re + z[0].im, {0}};
  for (int k = 1; 2 * k <= m; k++) {
    const complex_T a = {z[k].re / 2, z[k].im / 2}, b = {z[m - k].re / 2, z[m - k].im / -2};
    const complex_T even = plus_T(a, b);
    const complex_T odd = times_T(over_i_T(minus_T(a, b)), roots[2 * k], roots[2 * k + 1]);
    z[k] = plus_T(even, odd), z[m - k] = conjugate_T(minus_T(even, odd));
  }
}

/* The reverse, but for a factor of two. Frequency k lies at the vector slots[k]. */
OUTLINE void fold_T(complex_T *z, int m, const T *roots, const i32 *slots) {
  z[0] = (complex_T){z[0].re + z[m].re, z[0].re - z[m].re};
  for (int k = 1; 2 * k <= m; k++) {
    complex_T *low = z + slots[k] / 2, *high = z + slots[m - k] / 2;
    const complex_T a = *low, b = conjugate_T(*high), even = plus_T(a, b);
    const complex_T odd = over_i_T(times_T(minus_T(a, b), roots[2 * k], -roots[2 * k + 1]));
    *low = minus_T(even, odd), *high = conjugate_T(plus_T(even, odd));
  }
}

/* Complete the half spectrum of an odd number of real points. */
OUTLINE void mirror_T(complex_T *z, int n, const i32 *slots) {
  z[0].im = (V){0};
  for (int k = 1; 2 * k < n; k++) z[slots[n - k] / 2] = conjugate_T(z[slots[k] / 2]);
}

/* Element k of the line that starts at x + at[l] goes to lane l of z[slots[k]].
   Beyond `count`, `at` repeats its last line. */
OUTLINE void read_lines_T(
    V *z, const i32 *slots, const T *x, const i64 *at, i64 step, int n, int count) {
  if (step == 1 && n >= LANES) {
    for (int next = 0; next < n; next += LANES) {
      const int k = next + LANES > n ? n - LANES : next;
      V v[LANES];
      EACH_LANE(l) v[l] = *(const U *)(x + at[l] + k);
      transpose_T(v);
      EACH_LANE(l) z[slots[k + l]] = v[l];
    }
  } else if (adjacent_T(at)) {
    for (int k = 0; k < n; k++) z[slots[k]] = *(const U *)(x + at[0] + k * step);
  } else {
    for (int k = 0; k < n; k++) z[slots[k]] = (V){0};
    for (int l = 0; l < count; l++)
      for (int k = 0; k < n; k++) ((T *)(z + slots[k]))[l] = x[at[l] + k * step];
  }
}

/* The reverse, from z[0], z[apart], ... */
OUTLINE void write_lines_T(const V *z, int apart, T *x, const i64 *at, i64 step, int n, int count) {
  if (step == 1 && n >= LANES) {
    for (int next = 0; next < n; next += LANES) {
      const int k = next + LANES > n ? n - LANES : next;
      V v[LANES];
      EACH_LANE(l) v[l] = z[(k + l) * apart];
      transpose_T(v);
      EACH_LANE(l) if (l < count) *(U *)(x + at[l] + k) = v[l];
    }
  } else if (adjacent_T(at)) {
    for (int k = 0; k < n; k++) *(U *)(x + at[0] + k * step) = z[k * apart];
  } else {
    for (int l = 0; l < count; l++)
      for (int k = 0; k < n; k++) x[at[l] + k * step] = ((const T *)(z + k * apart))[l];
  }
}
