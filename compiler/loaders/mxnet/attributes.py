"""The attributes that MXNet 1.9.1 defines for the operators that we convert.

Each is either read by its converter, or matters only to training, speed or shape inference. MXNet refuses any other,
and so do we, since a fork may have given it a meaning. The others are element-wise operators and losses.
"""

from __future__ import annotations

import re

from compiler.errors import UnsupportedAttributeError
from compiler.loaders.mxnet.symbol import Node

_CONVOLUTION = "kernel stride dilate pad num_filter num_group workspace no_bias cudnn_tune cudnn_off layout"
_BATCH_NORM = "eps momentum fix_gamma use_global_stats output_mean_var"
_POOLING = "kernel pool_type global_pool pooling_convention stride pad"
_BY_OPERATORS = {
    "Activation": "act_type",
    "BatchNorm CuDNNBatchNorm": f"{_BATCH_NORM} axis cudnn_off min_calib_range max_calib_range",
    "BatchNorm_v1": _BATCH_NORM,
    "Cast cast amp_cast": "dtype",
    "Concat concat": "num_args dim",
    "Convolution Convolution_v1": _CONVOLUTION,
    "Crop": "num_args offset h_w center_crop",
    "Deconvolution": f"{_CONVOLUTION} adj target_shape",
    "Dropout": "p mode axes cudnn_off",
    "Embedding": "input_dim output_dim dtype sparse_grad",
    "FullyConnected": "num_hidden no_bias flatten",
    "InstanceNorm": "eps",
    "L2Normalization": "eps mode",
    "LRN": "alpha beta knorm nsize",
    "LayerNorm": "axis eps output_mean_var",
    "LeakyReLU": "act_type slope lower_bound upper_bound",
    "Pad pad": "mode pad_width constant_value",
    "Pooling": f"{_POOLING} cudnn_off p_value count_include_pad layout",
    "Pooling_v1": _POOLING,
    "Reshape reshape": "shape reverse target_shape keep_highest",
    "SliceChannel split": "num_outputs axis squeeze_axis",
    "SoftmaxActivation": "mode",
    "SoftmaxOutput Softmax": (
        "grad_scale ignore_label multi_output use_ignore preserve_shape normalization out_grad smooth_alpha"
    ),
    "SwapAxis swapaxes": "dim1 dim2",
    "UpSampling": "scale num_filter sample_type multi_input_mode num_args workspace",
    "_arange": "start stop step repeat infer_range ctx dtype",
    "_contrib_MultiBoxDetection MultiBoxDetection": (
        "clip threshold background_id nms_threshold force_suppress variances nms_topk"
    ),
    "_contrib_MultiBoxPrior MultiBoxPrior": "sizes ratios clip steps offsets",
    "_contrib_SyncBatchNorm": f"{_BATCH_NORM} ndev key",
    "_contrib_box_nms _contrib_box_non_maximum_suppression": (
        "overlap_thresh valid_thresh topk coord_start score_index id_index background_id force_suppress in_format "
        "out_format"
    ),
    "argmax argmin": "axis keepdims",
    "broadcast_axis broadcast_axes": "axis size",
    "broadcast_to": "shape",
    "clip": "a_min a_max",
    "depth_to_space": "block_size",
    "dot batch_dot": "transpose_a transpose_b forward_stype",
    "expand_dims squeeze": "axis",
    "hard_sigmoid": "alpha beta",
    "repeat": "repeats axis",
    "slice": "begin end step",
    "slice_axis": "axis begin end",
    "slice_like transpose": "axes",
    "softmax log_softmax": "axis temperature dtype use_length",
    "stack": "axis num_args",
    "sum mean max min prod": "axis keepdims exclude",
    "tile": "reps",
}
_DEFINED = {op: set(keys.split()) for ops, keys in _BY_OPERATORS.items() for op in ops.split()}
_ANNOTATION = re.compile(r"__.+__|.*(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage)")


def check_attributes(node: Node) -> None:
    for key in node.attributes:
        if node.op in _DEFINED and key not in _DEFINED[node.op] and not _ANNOTATION.fullmatch(key):
            raise UnsupportedAttributeError(f"MXNet 1.9.1 has no attribute {key!r:.40} for this operator.")
