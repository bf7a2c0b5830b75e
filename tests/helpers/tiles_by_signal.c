/* Preloaded, this runs the AMX instructions that our kernels use on a CPU that lacks them, one for each SIGILL.
 * It aborts where the hardware would fault. A CPU that has AMX runs them itself. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>

#define MUST(condition) ((condition) ? (void)0 : abort())

typedef struct {
  int height, bytes;
  uint8_t cells[16][64];
} matrix;

typedef struct {
  int opcode, prefix, reg, rm, third, length;
  char* address;
  long stride;
} instruction;

static __thread __attribute__((tls_model("initial-exec"))) matrix registers[8];

static long general(const mcontext_t* machine, int number) {
  static const int first[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI};
  return machine->gregs[number < 8 ? first[number] : REG_R8 + number - 8];
}

/* Three bytes of VEX, the opcode, ModRM, and then perhaps SIB and a displacement. */
static instruction decode(const mcontext_t* machine) {
  const uint8_t* code = (const uint8_t*)machine->gregs[REG_RIP];
  MUST(code[0] == 0xc4 && code[1] % 32 == 2);
  instruction found = {code[3], code[2] % 4, code[4] / 8 % 8, code[4] % 8, 15 - code[2] / 8 % 16, 5};
  int mod = code[4] / 64, base = found.rm;
  if (mod == 3) return found;
  if (base == 4) {
    int sib = code[found.length++], index = sib / 8 % 8 + (code[1] & 64 ? 0 : 8);
    found.stride = index == 4 ? 0 : general(machine, index) * (1 << sib / 64);
    base = sib % 8;
  }
  MUST(mod || base != 5);
  found.address = (char*)general(machine, base + (code[1] & 32 ? 0 : 8));
  found.address += mod == 1 ? (int8_t)code[found.length] : mod == 2 ? *(const int32_t*)(code + found.length) : 0;
  found.length += mod * mod;
  return found;
}

static void set_shapes(const uint8_t* record) {
  memset(registers, 0, sizeof registers);
  if (!record) return;
  uint8_t expected[64] = {1};
  for (int i = 0; i < 8; i++) {
    registers[i].bytes = expected[16 + 2 * i] = record[16 + 2 * i];
    registers[i].height = expected[48 + i] = record[48 + i];
    MUST(registers[i].bytes <= 64 && registers[i].bytes % 4 == 0 && registers[i].height <= 16);
  }
  MUST(!memcmp(record, expected, sizeof expected));
}

static float widened(const uint8_t* half) {
  float value = 0;
  memcpy((char*)&value + 2, half, 2);
  return value;
}

static void accumulate(matrix* sums, const matrix* left, const matrix* right, int of_bytes) {
  MUST(sums->height == left->height && sums->bytes == right->bytes && left->bytes == 4 * right->height);
  for (int row = 0; row < sums->height; row++)
    for (int at = 0; at < sums->bytes; at += 4)
      for (int k = 0; k < left->bytes; k += of_bytes ? 1 : 2) {
        const uint8_t *x = &left->cells[row][k], *w = &right->cells[k / 4][at + k % 4];
        void* sum = &sums->cells[row][at];
        if (of_bytes) *(int32_t*)sum += *x * (int8_t)*w;
        else *(float*)sum += widened(x) * widened(w);
      }
}

static void execute(int signal, siginfo_t* details, void* context) {
  mcontext_t* machine = &((ucontext_t*)context)->uc_mcontext;
  instruction it = decode(machine);
  matrix* own = &registers[it.reg];
  int kind = it.opcode << 4 | it.prefix;
  MUST(kind == 0x490 || own->height);
  switch (kind) {
    case 0x490: set_shapes((uint8_t*)it.address); break; /* ldtilecfg, or tilerelease */
    case 0x493: memset(own->cells, 0, sizeof own->cells); break;
    case 0x4b3:
      for (int row = 0; row < own->height; row++) memcpy(own->cells[row], it.address + row * it.stride, own->bytes);
      break;
    case 0x4b2:
      for (int row = 0; row < own->height; row++) memcpy(it.address + row * it.stride, own->cells[row], own->bytes);
      break;
    case 0x5e1:
    case 0x5c2: accumulate(own, &registers[it.rm], &registers[it.third], kind == 0x5e1); break;
    default: abort();
  }
  machine->gregs[REG_RIP] += it.length;
}

/* Until the permission has been asked for, there is no handler, and so the first tile instruction kills the process. */
long syscall(long number, ...) {
  va_list list;
  va_start(list, number);
  long first = va_arg(list, long), second = va_arg(list, long), third = va_arg(list, long);
  va_end(list);
  int asks = number == SYS_arch_prctl && (int)first == 0x1023;
  if (asks && getenv("WITHHOLD_TILES")) return -1;
  long result = ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, first, second, third);
  if (!asks || !result) return result;
  return sigaction(SIGILL, &(struct sigaction){.sa_sigaction = execute, .sa_flags = SA_SIGINFO}, NULL);
}
