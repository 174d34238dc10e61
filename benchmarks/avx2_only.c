/* Hides AVX-512 from a process, so that every library in a race takes its AVX2 code.

     gcc -shared -fPIC -o /tmp/avx2_only.so avx2_only.c
     NEURALODE_CC="gcc -mno-avx512f" LD_PRELOAD=/tmp/avx2_only.so python race.py

   XLA's own flag for this does not reach its matrix products. Linux on x86-64 only: the processor
   is told to trap at `cpuid`, and the handler gives the true answer less some bits. */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static long allow_cpuid(int is_allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed);
}

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *const r = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *const instruction = (const unsigned char *)r[REG_RIP];
  if (instruction[0] != 0x0f || instruction[1] != 0xa2) { /* a true fault, which now recurs */
    signal(number, SIG_DFL);
    return;
  }
  const unsigned leaf = r[REG_RAX], subleaf = r[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && subleaf == 0) {
    b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG);
    c &= ~bit_AVX512VPOPCNTDQ;
    d &= ~(bit_AVX512VP2INTERSECT | bit_AVX512FP16);
  }
  if (leaf == 7 && subleaf == 1) a &= ~bit_AVX512BF16;
  r[REG_RAX] = a, r[REG_RBX] = b, r[REG_RCX] = c, r[REG_RDX] = d, r[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  unsetenv("LD_PRELOAD"); /* a compiler handles faults itself */
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, 0);
  if (allow_cpuid(0)) {
    perror("This processor cannot trap at cpuid");
    exit(1);
  }
}
