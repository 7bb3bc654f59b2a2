// Turns checked operands into calls of the native kernels.
#include <algorithm>

#include "layer.h"

namespace qops::delegate {

namespace {

// `tensor` at a higher rank, with a stride of 0 wherever it could broadcast.
Value aligned(const Value& tensor, int rank) {
  Value result = tensor;
  result.rank = rank;
  for (int dim = 0; dim < rank; ++dim) {
    const int from = dim - (rank - tensor.rank);
    result.sizes[dim] = from < 0 ? 1 : tensor.sizes[from];
    result.strides[dim] = result.sizes[dim] == 1 ? 0 : tensor.strides[from];
  }
  return result;
}

qops_vector vector_of(const Value& tensor, double otherwise = 0) {
  if (tensor.kind == Value::kOther) return {nullptr, 0, otherwise, QOPS_INT8};
  return {tensor.data, tensor.rank == 1 && tensor.sizes[0] > 1, 0, qops_dtype(tensor.dtype)};
}

void advance(qops_tensor& tensor, int64_t elements) {
  if (!tensor.data) return;
  tensor.data = static_cast<char*>(tensor.data) + elements * element_size(tensor.dtype);
}

void set_dim(qops_tensor& tensor, int dim, int64_t size, int64_t stride) {
  tensor.sizes[dim] = size;
  tensor.strides[dim] = stride;
}

// A dimension that x, the weight, the residual and the result step along together.
struct Axis {
  int64_t size = 1;
  int64_t strides[4] = {};
};

// The axes of a batch, innermost first, joined wherever all four tensors allow.
struct Batch {
  Axis axes[kMaxRank + 1];
  int count = 0;

  void add_outer(const Axis& axis) {
    if (axis.size == 1) return;
    bool joins = count > 0;
    for (int i = 0; i < 4 && joins; ++i) {
      joins = axis.strides[i] == axes[count - 1].strides[i] * axes[count - 1].size;
    }
    if (joins) {
      axes[count - 1].size *= axis.size;
    } else {
      axes[count++] = axis;
    }
  }

  // Calls `kernel(offsets)` at each index of the axes from `first` on.
  template <typename Kernel>
  qops_status for_each(int first, const Kernel& kernel) const {
    int64_t total = 1;
    for (int i = first; i < count; ++i) total *= axes[i].size;
    for (int64_t index = 0; index < total; ++index) {
      int64_t offsets[4] = {}, rest = index;
      for (int i = first; i < count; rest /= axes[i++].size) {
        for (int t = 0; t < 4; ++t) offsets[t] += rest % axes[i].size * axes[i].strides[t];
      }
      if (const qops_status status = kernel(offsets)) return status;
    }
    return QOPS_OK;
  }
};

class Call {
 public:
  Call(const qops_context& context, const Blob& blob, const Operands& operands,
       qops_weight_cache* cache)
      : context_(context),
        blob_(blob),
        operands_(operands),
        x_(operands[kX]),
        weight_(operands[kWeight]),
        out_(operands[kOut]),
        residual_(aligned(operands[kResidual], out_.rank)),
        cache_(cache) {}

  qops_status shuffle() const {
    Batch batch;
    for (int dim = x_.rank - 4; dim >= 0; --dim) {
      batch.add_outer({x_.sizes[dim], {x_.strides[dim], 0, 0, out_.strides[dim]}});
    }
    const auto images = [&](Slot slot, int64_t stride, int64_t offset) {
      const Value& from = operands_[slot];
      qops_tensor result = tensor(slot);
      set_dim(result, 0, batch.axes[0].size, stride);
      for (int back = 1; back <= 3; ++back) {
        set_dim(result, 4 - back, from.sizes[from.rank - back], from.strides[from.rank - back]);
      }
      advance(result, offset);
      return result;
    };
    return batch.for_each(1, [&](const int64_t* offsets) {
      const qops_pixel_shuffle_args args{images(kX, batch.axes[0].strides[0], offsets[0]),
                                         images(kOut, batch.axes[0].strides[3], offsets[3]),
                                         blob_.factor};
      return (blob_.op == kPixelShuffle ? qops_pixel_shuffle : qops_pixel_unshuffle)(&context_,
                                                                                     &args);
    });
  }

  qops_status upsample() const {
    const qops_upsample_args args{tensor(kX),          tensor(kOut),
                                  epilogue(),          qops_resize_mode(blob_.mode),
                                  blob_.align_corners, {step(0), step(1)}};
    return qops_upsample(&context_, &args);
  }

  qops_status gemm() const {
    const int rank = out_.rank;
    const Value x = aligned(x_, rank), weight = aligned(weight_, std::max(rank, 2));
    Batch batch;
    for (int dim = rank - 2; dim >= 0; --dim) {
      batch.add_outer({out_.sizes[dim],
                       {x.strides[dim], dim == rank - 2 ? 0 : weight.strides[dim],
                        residual_.strides[dim], out_.strides[dim]}});
    }
    return multiply(batch, rank - 1, weight_.rank - 2);
  }

  qops_status conv2d() const {
    const int32_t *stride = blob_.stride, *padding = blob_.padding, *dilation = blob_.dilation;
    if (weight_.sizes[2] * weight_.sizes[3] == 1 && std::count(padding, padding + 4, 0) == 4 &&
        std::max({stride[0], stride[1], blob_.groups, blob_.factor}) == 1) {
      Batch pixels;
      for (int dim : {3, 2, 0}) {
        pixels.add_outer(
            {out_.sizes[dim], {x_.strides[dim], 0, residual_.strides[dim], out_.strides[dim]}});
      }
      if (pixels.count <= 2) return multiply(pixels, 1, 0);
    }
    const qops_window window{{weight_.sizes[2], weight_.sizes[3]},
                             {stride[0], stride[1]},
                             {padding[0], padding[1]},
                             {dilation[0], dilation[1]}};
    const qops_conv2d_args args{
        tensor(kX), tensor(kWeight), tensor(kOut), vector_of(operands_[kBias]),
        epilogue(), window,          blob_.groups, blob_.factor,
        cache_};
    return qops_conv2d(&context_, &args);
  }

 private:
  // Its first four dimensions. A residual's are the result's.
  qops_tensor tensor(Slot slot) const {
    const TensorRecord& record = blob_.tensors[slot];
    if (!record.present()) return {};
    const Value& from = slot == kResidual ? residual_ : operands_[slot];
    const Value none;
    qops_tensor result{};
    result.data = from.data;
    result.dtype = qops_dtype(record.dtype);
    result.scale = vector_of(slot == kWeight ? operands_[kWeightScale] : none, record.scale);
    result.zero_point =
        vector_of(slot == kWeight ? operands_[kWeightZeroPoint] : none, record.zero_point);
    if (slot == kOut) {
      result.qmin = blob_.qmin, result.qmax = blob_.qmax;
    } else if (record.dtype != QOPS_FLOAT32) {
      result.qmin = record.dtype == QOPS_INT8 ? -128 : 0, result.qmax = result.qmin + 255;
    }
    const int64_t* sizes = slot == kResidual ? out_.sizes : from.sizes;
    for (int dim = 0; dim < 4; ++dim) {
      dim < from.rank ? set_dim(result, dim, sizes[dim], from.strides[dim])
                      : set_dim(result, dim, 1, 0);
    }
    return result;
  }

  qops_epilogue epilogue() const {
    return {tensor(kResidual),
            vector_of(operands_[kSlope]),
            qops_activation(blob_.activation),
            blob_.gain,
            blob_.alpha,
            blob_.beta};
  }

  // What `resampling_of` in qops/ops/upsample.py gives on the CPU.
  float step(int axis) const {
    const int64_t source = x_.sizes[2 + axis], target = out_.sizes[2 + axis];
    const bool wide_pixels = x_.sizes[1] > 3 && (x_.strides[1] == 1 || pixels(x_) == 1);
    const bool nearest_shortcuts =
        blob_.mode == QOPS_NEAREST && (wide_pixels || out_.sizes[2] + out_.sizes[3] <= 128);
    if (target == source && (nearest_shortcuts || blob_.mode == QOPS_BILINEAR)) return 1;
    if (target == 2 * source && nearest_shortcuts) return 0.5f;
    if (blob_.align_corners) return target > 1 ? float(source - 1) / float(target - 1) : 0;
    const double factor = blob_.scale_factors[axis];
    return factor ? float(1 / factor) : float(source) / float(target);
  }

  static int64_t pixels(const Value& image) { return image.sizes[2] * image.sizes[3]; }

  // `channel` is the result's dimension of the N columns, and `filter` is the weight's.
  qops_status multiply(const Batch& batch, int channel, int filter) const {
    // Rows share a weight. The next axis is the kernel's batch, and any others are looped over.
    const bool has_rows = batch.axes[0].strides[1] == 0;
    const Axis rows = has_rows ? batch.axes[0] : Axis{}, outer = batch.axes[has_rows];
    const int depth = channel + x_.rank - out_.rank;
    const int64_t n = weight_.sizes[filter], k = weight_.sizes[filter + 1];
    return batch.for_each(1 + has_rows, [&](const int64_t* offsets) {
      const auto place = [&](qops_tensor& matrix, int i, int64_t columns, int64_t stride) {
        set_dim(matrix, 0, outer.size, outer.strides[i]);
        set_dim(matrix, 1, rows.size, rows.strides[i]);
        set_dim(matrix, 2, columns, stride);
        set_dim(matrix, 3, 1, 0);
        advance(matrix, offsets[i]);
      };
      qops_gemm_args args{tensor(kX), tensor(kWeight), tensor(kOut), vector_of(operands_[kBias]),
                          epilogue(), cache_};
      place(args.x, 0, k, x_.strides[depth]);
      place(args.weight, 1, k, weight_.strides[filter + 1]);
      set_dim(args.weight, 1, n, weight_.strides[filter]);
      place(args.epilogue.residual, 2, n, residual_.strides[channel]);
      place(args.out, 3, n, out_.strides[channel]);
      return qops_gemm(&context_, &args);
    });
  }

  const qops_context& context_;
  const Blob& blob_;
  const Operands& operands_;
  const Value &x_, &weight_, &out_;
  const Value residual_;
  qops_weight_cache* const cache_;
};

}  // namespace

qops_status launch(const qops_context& context, const Blob& blob, const Operands& operands,
                   qops_weight_cache* cache) {
  const Call call(context, blob, operands, cache);
  switch (blob.op) {
    case kUpsample:
      return call.upsample();
    case kGemm:
      return call.gemm();
    case kConv2d:
      return call.conv2d();
    default:
      return call.shuffle();
  }
}

}  // namespace qops::delegate
