// Elementwise functions of a layer's outputs.
#pragma once

#include "simd/vector.h"

namespace ritorno::RITORNO_ISA {

// NaN stays NaN.
inline Floats clamp(Floats x, float low, float high) {
  return x < low ? broadcast(low) : x > high ? broadcast(high) : x;
}

inline Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

inline Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

// x times the normal distribution function, whose tail is formula 7.1.26 of Abramowitz and Stegun.
inline Floats gelu(Floats x) {
  const Floats z = absolute(x) * (std::numbers::sqrt2_v<float> / 2);
  const Floats t = 1.0f / multiply_add(z, broadcast(0.3275911f), broadcast(1));
  Floats series = broadcast(1.061405429f);
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = multiply_add(series, t, broadcast(term));
  }
  const Floats tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// (1 + tanh u) / 2 is the logistic function of 2u.
inline Floats gelu_tanh(Floats x) {
  constexpr float kFactor = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x / (1.0f +
              exp(x * multiply_add(x * x, broadcast(-0.044715f * kFactor), broadcast(-kFactor))));
}

// log(1 + e^x). The quotient makes up for what rounding 1 + e^x loses of a small e^x.
inline Floats softplus(Floats x) {
  const Floats small = exp(-absolute(x)), sum = 1.0f + small;
  return maximum(Floats{}, x) + (sum == 1.0f ? small : log(sum) * small / (sum - 1.0f));
}

// The root of the magnitude, which counts as 1e-6 at least, with the sign of x.
inline Floats signed_root(Floats x) {
  const Floats magnitude = absolute(x);
  const Floats root = exp(0.5f * log(magnitude < 1e-6f ? broadcast(1e-6f) : magnitude));
  return x > 0 ? root : x < 0 ? -root : x;
}

RITORNO_ENUM(Activation, none, silu, gelu, gelu_tanh, sigmoid, tanh, relu_squared, signed_root,
             softplus, quick_gelu)

template <class Function>
inline void with_activation(Activation name, Function function) {
  switch (name) {
    case Activation::none:
      return function([](Floats x) { return x; });
    case Activation::silu:
      return function([](Floats x) { return silu(x); });
    case Activation::gelu:
      return function([](Floats x) { return gelu(x); });
    case Activation::gelu_tanh:
      return function([](Floats x) { return gelu_tanh(x); });
    case Activation::sigmoid:
      return function([](Floats x) { return sigmoid(x); });
    case Activation::tanh:
      return function([](Floats x) { return 2.0f * sigmoid(x + x) - 1.0f; });
    case Activation::relu_squared:
      return function([](Floats x) { return x < 0 ? Floats{} : x * x; });
    case Activation::signed_root:
      return function([](Floats x) { return signed_root(x); });
    case Activation::softplus:
      return function([](Floats x) { return softplus(x); });
    case Activation::quick_gelu:
      return function([](Floats x) { return x / (1.0f + exp(-1.702f * x)); });
  }
}

}  // namespace ritorno::RITORNO_ISA
