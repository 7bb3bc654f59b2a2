// The activations, shared by every kernel that has an epilogue. All of them keep NaN.
#pragma once

#include <initializer_list>

#include "kernels.h"
#include "simd.h"

namespace qops::QOPS_ISA {

template <int kCount, typename Body>
QOPS_INLINE void for_each_vector(const Body& body) {
#pragma GCC unroll 4
  for (int k = 0; k < kCount; ++k) body(k);
}

// 2^n times a Taylor polynomial on the remainder. The relative error is below 3e-7.
// Each step waits for the last, so several vectors take their steps in turn.
template <int kCount>
QOPS_INLINE void exp_in_place(Floats (&x)[kCount]) {
  constexpr float kOnesPlace = 1.5f * (1 << 23) + 127;
  using Bits = uint32_t __attribute__((vector_size(kVectorBytes)));
  Floats shifted[kCount], sum[kCount];
  for_each_vector<kCount>([&](int k) {
    x[k] = clamp(x[k], -87.0f, 88.0f);
    shifted[k] = multiply_add(x[k], splat(1.44269504f), splat(kOnesPlace));
  });
  for_each_vector<kCount>([&](int k) {
    // ln 2 in two parts, of which the first multiplies exactly.
    const Floats n = shifted[k] - kOnesPlace;
    x[k] = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x[k]));
    sum[k] = splat(1.0f / 720);
  });
#pragma GCC unroll 6
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    for_each_vector<kCount>([&](int k) { sum[k] = multiply_add(sum[k], x[k], splat(term)); });
  }
  for_each_vector<kCount>([&](int k) { x[k] = sum[k] * Floats(Bits(shifted[k]) << 23); });
}

QOPS_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  return exp_in_place(one), one[0];
}

QOPS_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

// `power` is exp(-2x).
QOPS_INLINE Floats tanh(Floats x, Floats power) {
  // Near zero the difference below cancels, and the series is exact to fp32.
  const Floats square = x * x;
  const Floats series = multiply_add(square * (square * (2.0f / 15) - 1.0f / 3), x, x);
  return square < 0.01f ? series : 2.0f / (1.0f + power) - 1.0f;
}

QOPS_INLINE Floats tanh(Floats x) { return tanh(x, exp(-2.0f * x)); }

// GELU is max(x, 0) less |x| times the normal distribution's tail beyond |x|. That tail is a power
// of two, whose exponent is a minimax polynomial here. The result errs by 2e-7 at most.
template <int kCount>
QOPS_INLINE void gelu_in_place(Floats (&x)[kCount]) {
  constexpr float kOnesPlace = 1.5f * (1 << 23) + 127;
  using Bits = uint32_t __attribute__((vector_size(kVectorBytes)));
  Floats size[kCount], power[kCount], sum[kCount];
  const auto horner = [&](const Floats(&at)[kCount], float first, const auto& terms) {
    for_each_vector<kCount>([&](int k) { sum[k] = splat(first); });
#pragma GCC unroll 6
    for (const float term : terms) {
      for_each_vector<kCount>([&](int k) { sum[k] = multiply_add(sum[k], at[k], splat(term)); });
    }
  };
  for_each_vector<kCount>(
      [&](int k) { size[k] = min(Floats(Bits(x[k]) & INT32_MAX), splat(6.0f)); });
  constexpr float kExponent[] = {-7.22890738e-4f, 7.92237009e-3f, -0.0531561515f,
                                 -0.458971011f,   -1.1511338f,    -1.0f};
  horner(size, 2.79816146e-5f, kExponent);
  for_each_vector<kCount>([&](int k) {
    const Floats shifted = sum[k] + kOnesPlace;
    power[k] = sum[k] - (shifted - kOnesPlace), size[k] *= Floats(Bits(shifted) << 23);
  });
  constexpr float kPower[] = {9.67152346e-3f, 0.0555073384f, 0.240222419f, 0.693146977f, 1.0f};
  horner(power, 1.32647289e-3f, kPower);
  for_each_vector<kCount>([&](int k) { x[k] = max(Floats{}, x[k]) - size[k] * sum[k]; });
}

// SiLU or GELU for results that are rounded to codes. It takes its argument in units of
// `1 / kGateUnit`, and gives its result in those, over `divisor`. It takes no NaN, and errs by 8e-5
// of itself: 0.02 of a step at most. GELU may be off by `kGateError` more.
constexpr float kGateError = 1e-6f, kToPower = -1.44269504f;
template <qops_activation kActivation>
constexpr float kGateUnit = kActivation == QOPS_SILU ? kToPower : 1;

// The result is `x / divisor`, once this has changed both.
template <qops_activation kActivation>
QOPS_INLINE void gate(Floats& x, Floats& divisor) {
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
  divisor = multiply_add(Floats(Bits(sum) + (Bits(shifted) << 23)), divisor, divisor);
}

QOPS_INLINE Floats hardsigmoid(Floats x) { return clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6); }

// `slope(k)` is 1 where the epilogue has none.
template <typename Epilogue, int kCount, typename Slope>
QOPS_INLINE void activate(const Epilogue& epilogue, Floats (&x)[kCount], const Slope& slope) {
  const auto become = [&](const auto& of) {
    for_each_vector<kCount>([&](int k) { x[k] = of(k); });
  };
  const qops_activation kind = epilogue.activation;
  switch (kind) {
    case QOPS_NONE:
      return;
    case QOPS_RELU:
      return become([&](int k) { return max(Floats{}, x[k]); });
    case QOPS_HARDTANH:
      return become([&](int k) { return clamp(x[k], epilogue.alpha, epilogue.beta) * slope(k); });
    case QOPS_LEAKY_RELU:
      return become([&](int k) { return x[k] < 0.0f ? x[k] * epilogue.alpha : x[k]; });
    case QOPS_PRELU:
      return become([&](int k) { return x[k] < 0.0f ? x[k] * slope(k) : x[k]; });
    case QOPS_HARDSIGMOID:
      return become([&](int k) { return hardsigmoid(x[k]); });
    case QOPS_HARDSWISH:
      return become([&](int k) { return x[k] * hardsigmoid(x[k]) * slope(k); });
    case QOPS_GELU:
      gelu_in_place(x);
      return become([&](int k) { return x[k] * slope(k); });
    // These share the exponential below. With no default, the compiler names a missing case.
    case QOPS_SIGMOID:
    case QOPS_SILU:
    case QOPS_GELU_TANH:
    case QOPS_TANH:
      break;
  }
  Floats power[kCount];
  for_each_vector<kCount>([&](int k) {
    const Floats v = x[k];
    power[k] = kind == QOPS_GELU_TANH
                   ? v * multiply_add(v * v, splat(-0.0713548163f), splat(-1.59576912f))
                   : v * (kind == QOPS_TANH ? -2.0f : -1.0f);
  });
  exp_in_place(power);
  if (kind == QOPS_SIGMOID) return become([&](int k) { return 1.0f / (1.0f + power[k]); });
  if (kind == QOPS_TANH) return become([&](int k) { return tanh(x[k], power[k]); });
  become([&](int k) { return x[k] / (1.0f + power[k]) * slope(k); });
}

}  // namespace qops::QOPS_ISA
