// The activations, shared by every kernel that has an epilogue. All but `gate` propagate NaN.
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

// Computes exp(x) as 2^n * exp(r), where x = n ln 2 + r and exp(r) is a Taylor polynomial. The
// relative error is below 3e-7. Each operation depends on the one before, so several vectors are
// interleaved to hide the latency.
//
// Adding `kOnesPlace` rounds a float to an integer n, and leaves n + 127 in the low bits of the
// mantissa. Shifting those bits into the exponent field gives 2^n.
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
    // Cody-Waite reduction: ln 2 is split in two, so that n times the larger part is exact.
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
  // Near zero the subtraction below cancels, whereas the Taylor series is exact to fp32.
  const Floats square = x * x;
  const Floats series = multiply_add(square * (square * (2.0f / 15) - 1.0f / 3), x, x);
  return square < 0.01f ? series : 2.0f / (1.0f + power) - 1.0f;
}

QOPS_INLINE Floats tanh(Floats x) { return tanh(x, exp(-2.0f * x)); }

// Computes GELU as max(x, 0) - |x| * Q(|x|), where Q is the upper tail of the normal distribution.
// Q is evaluated as 2^p(|x|), with a minimax polynomial p. The result errs by 2e-7 at most.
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

// `kGateError` is the absolute error that `gate` may add for GELU, on top of its relative error.
// `kToPower` is -log2(e), so that exp(-x) = 2^(kToPower * x).
constexpr float kGateError = 1e-6f, kToPower = -1.44269504f;
// The factor by which the argument and the result of `gate` are scaled. Callers fold it into their
// own scales, which saves SiLU a multiplication.
template <qops_activation kActivation>
constexpr float kGateUnit = kActivation == QOPS_SILU ? kToPower : 1;

// A fast SiLU or GELU, as x times a sigmoid gate, for results that are rounded to 8-bit codes.
//
// On entry, `x` is the argument times `kGateUnit`, and must not be NaN. On return, `x / divisor` is
// the activation times `kGateUnit`, divided by the original `divisor`. The relative error is 8e-5,
// which is at most 0.02 of a quantization step.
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

// Applies the epilogue's activation to `x`. `slope(k)` gives the per-channel slopes for `x[k]`, or
// 1 if the epilogue has none. PReLU applies them to negative values, whereas hardtanh, hardswish,
// GELU and SiLU multiply their whole result by them.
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
    // These share the exponential below. There is no default, so a missing case draws a warning.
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
