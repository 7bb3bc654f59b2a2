// The activations, shared by every kernel that has an epilogue. All of them keep NaN.
#pragma once

#include <initializer_list>

#include "kernels.h"
#include "simd.h"

namespace qops::QOPS_ISA {

// 2^n times a Taylor polynomial on the remainder. The relative error is below 3e-7.
QOPS_INLINE Floats exp(Floats x) {
  x = clamp(x, -87.0f, 88.0f);
  const Ints n = round_to_ints(x * 1.44269504f);
  // ln 2 in two parts, of which the first multiplies exactly.
  Floats r = multiply_add(to_floats(n), splat(-0.693359375f), x);
  r = multiply_add(to_floats(n), splat(2.12194440e-4f), r);
  Floats sum = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    sum = multiply_add(sum, r, splat(term));
  }
  return sum * Floats((((n & 0xff) + 127) & 0xff) << 23);
}

QOPS_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

QOPS_INLINE Floats tanh(Floats x) {
  // Near zero the difference below cancels, and the series is exact to fp32.
  const Floats square = x * x;
  const Floats series = multiply_add(square * (square * (2.0f / 15) - 1.0f / 3), x, x);
  return square < 0.01f ? series : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf.
QOPS_INLINE Floats normal_cdf(Floats x) {
  const Floats t = 1.0f / multiply_add(max(-x, x), splat(0.3275911f * 0.70710678f), splat(1.0f));
  Floats sum = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    sum = multiply_add(sum, t, splat(term));
  }
  const Floats tail = 0.5f * sum * t * exp(-0.5f * x * x);
  return x < 0.0f ? tail : 1.0f - tail;
}

// SiLU or GELU for results that are rounded to codes. It takes its argument in units of
// `1 / kGateUnit`, and gives its result in those, over `divisor`. It takes no NaN, and errs by 8e-5
// of itself: 0.02 of a step at most. GELU may be off by `kGateError` more.
constexpr float kGateError = 1e-6f, kToPower = -1.44269504f;
template <qops_activation kActivation>
constexpr float kGateUnit = kActivation == QOPS_SILU ? kToPower : 1;

template <qops_activation kActivation>
QOPS_INLINE Floats gated(Floats x, Floats divisor) {
  Floats power;  // The gate is 1 / (1 + 2^power).
  if constexpr (kActivation == QOPS_SILU) {
    x = min(x, splat(60.0f)), power = max(x, splat(-60.0f));
  } else {
    x = max(x, splat(-5.5f));
    const Floats near = min(x, splat(5.5f)), square = near * near;
    Floats slope = splat(-1.13631271e-7f * kToPower);
    if constexpr (kActivation == QOPS_GELU_TANH) {
      slope = multiply_add(square, splat(0.0713548163f * kToPower), splat(1.59576912f * kToPower));
    } else {
      // A least-squares fit of the logit of the normal distribution function.
      for (float term :
           {5.60948966e-6f, -9.46570374e-5f, -1.15226589e-4f, 0.0727305759f, 1.59574556f}) {
        slope = multiply_add(slope, square, splat(term * kToPower));
      }
    }
    power = near * slope;
  }
  constexpr float kOnesPlace = 1.5f * (1 << 23);
  const Floats shifted = power + kOnesPlace, rest = power - (shifted - kOnesPlace);
  Floats sum = splat(0.05517083f);
  for (float term : {0.24261096f, 0.69326108f, 0.99992809f}) {
    sum = multiply_add(sum, rest, splat(term));
  }
  using Bits = uint32_t __attribute__((vector_size(kVectorBytes)));
  return x / multiply_add(Floats(Bits(sum) + (Bits(shifted) << 23)), divisor, divisor);
}

QOPS_INLINE Floats hardsigmoid(Floats x) { return clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6); }

// `slope` is 1 where the epilogue has none.
QOPS_INLINE Floats activate(const qops_epilogue& epilogue, Floats x, Floats slope) {
  switch (epilogue.activation) {
    case QOPS_NONE:
      break;
    case QOPS_RELU:
      return max(Floats{}, x);
    case QOPS_HARDTANH:
      return clamp(x, epilogue.alpha, epilogue.beta) * slope;
    case QOPS_LEAKY_RELU:
      return x < 0.0f ? x * epilogue.alpha : x;
    case QOPS_PRELU:
      return x < 0.0f ? x * slope : x;
    case QOPS_SIGMOID:
      return sigmoid(x);
    case QOPS_HARDSIGMOID:
      return hardsigmoid(x);
    case QOPS_HARDSWISH:
      return x * hardsigmoid(x) * slope;
    case QOPS_SILU:
      return x * sigmoid(x) * slope;
    case QOPS_GELU:
      return x * normal_cdf(x) * slope;
    case QOPS_GELU_TANH:
      return x * sigmoid(x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f))) * slope;
    case QOPS_TANH:
      return tanh(x);
  }
  return x;
}

}  // namespace qops::QOPS_ISA
