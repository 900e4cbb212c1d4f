"""The part of Caffe's protobuf schema that classifiers use. A field that is not here is refused.

A field is written `name:type`, then `=default` and `@number` where they are needed. A leading *
marks a repeated field, and a type `A|B` is an enum. Text files need no numbers.
"""

import re
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_WEIGHTS = {
    "Shape": "*dim:int64@1",
    "Blob": "num:int32@1 channels:int32@2 height:int32@3 width:int32@4 *data:float@5 "
    "shape:Shape@7 *double_data:double@8",
    "StoredLayer": "name:string@1 *blobs:Blob@7",
    "StoredV0Layer": "name:string@1 *blobs:Blob@50",
    "StoredV1Layer": "layer:StoredV0Layer@1 name:string@4 *blobs:Blob@6",
    "StoredNet": "*layers:StoredV1Layer@2 *layer:StoredLayer@100",
}

_ENGINE = "engine:DEFAULT|CAFFE|CUDNN"  # picks an implementation, and changes no result
_WINDOW = (
    "pad_h:uint32 pad_w:uint32 kernel_h:uint32 kernel_w:uint32 stride_h:uint32 stride_w:uint32"
)
_LEARNED = "num_output:uint32 bias_term:bool=true weight_filler:Filler bias_filler:Filler"
# Before transform_param, a data layer's own parameter held these.
_OLD_TRANSFORM = "scale:double=1 mean_file:string crop_size:uint32 mirror:bool"
_SOURCE = "source:string batch_size:uint32"
# Each is a field of a layer, and a message of the same name.
PARAMETERS = {
    "accuracy_param": "top_k:uint32 axis:int32 ignore_label:int32",
    "batch_norm_param": "use_global_stats:bool moving_average_fraction:double=0.999 "
    "eps:double=1e-5",
    "bias_param": "axis:int32=1 num_axes:int32=1 filler:Filler",
    "concat_param": "axis:int32=1 concat_dim:uint32=1",
    "convolution_param": f"{_LEARNED} *pad:uint32 *kernel_size:uint32 *stride:uint32 {_WINDOW} "
    f"*dilation:uint32 group:uint32=1 axis:int32=1 force_nd_im2col:bool {_ENGINE}",
    "data_param": f"{_SOURCE} rand_skip:uint32 backend:LEVELDB|LMDB prefetch:uint32 "
    f"force_encoded_color:bool {_OLD_TRANSFORM}",
    "dropout_param": "dropout_ratio:double=0.5",
    "eltwise_param": "operation:PROD|SUM|MAX=SUM *coeff:double stable_prod_grad:bool",
    "elu_param": "alpha:double=1",
    "flatten_param": "axis:int32=1 end_axis:int32=-1",
    "image_data_param": f"{_SOURCE} rand_skip:uint32 shuffle:bool root_folder:string "
    f"new_height:uint32 new_width:uint32 is_color:bool=true {_OLD_TRANSFORM}",
    "inner_product_param": f"{_LEARNED} axis:int32=1 transpose:bool",
    "input_param": "*shape:Shape",
    "loss_param": "normalization:FULL|VALID|BATCH_SIZE|NONE=VALID normalize:bool",
    "lrn_param": "local_size:uint32=5 alpha:double=1 beta:double=0.75 k:double=1 "
    f"norm_region:ACROSS_CHANNELS|WITHIN_CHANNEL {_ENGINE}",
    "memory_data_param": "batch_size:uint32 channels:uint32 height:uint32 width:uint32",
    # ceil_mode is round_mode's name in the fork that DenseNet's definitions were written for.
    "pooling_param": "pool:MAX|AVE|STOCHASTIC pad:uint32 kernel_size:uint32 stride:uint32=1 "
    f"{_WINDOW} global_pooling:bool round_mode:CEIL|FLOOR ceil_mode:bool=true {_ENGINE}",
    "power_param": "power:double=1 scale:double=1 shift:double",
    "prelu_param": "filler:Filler channel_shared:bool",
    "relu_param": f"negative_slope:double {_ENGINE}",
    "reshape_param": "shape:Shape axis:int32 num_axes:int32=-1",
    "scale_param": "axis:int32=1 num_axes:int32=1 filler:Filler bias_term:bool bias_filler:Filler",
    "sigmoid_param": _ENGINE,
    "slice_param": "axis:int32=1 *slice_point:uint32 slice_dim:uint32=1",
    "softmax_param": f"axis:int32=1 {_ENGINE}",
    "tanh_param": _ENGINE,
    # multi_view asks for ten test crops, in the fork that G-MS2F's authors used.
    "transform_param": f"{_OLD_TRANSFORM} *mean_value:double force_color:bool force_gray:bool "
    "multi_view:bool",
}
# Caffe calls its two older formats V0 and V1. These are V1's types, in the order of their numbers.
_V1_TYPES = (
    "NONE|ACCURACY|BNLL|CONCAT|CONVOLUTION|DATA|DROPOUT|EUCLIDEAN_LOSS|FLATTEN|HDF5_DATA|"
    "HDF5_OUTPUT|IM2COL|IMAGE_DATA|INFOGAIN_LOSS|INNER_PRODUCT|LRN|MULTINOMIAL_LOGISTIC_LOSS|"
    "POOLING|RELU|SIGMOID|SOFTMAX|SOFTMAX_LOSS|SPLIT|TANH|WINDOW_DATA|ELTWISE|POWER|"
    "SIGMOID_CROSS_ENTROPY_LOSS|HINGE_LOSS|MEMORY_DATA|ARGMAX|THRESHOLD|DUMMY_DATA|SLICE|MVN|"
    "ABSVAL|SILENCE|CONTRASTIVE_LOSS|EXP|DECONVOLUTION"
)
_LAYER = "*bottom:string *top:string *loss_weight:double *include:Rule *exclude:Rule " + " ".join(
    f"{name}:{name}" for name in PARAMETERS
)
_RATES = "*blobs_lr:double *weight_decay:double"
_DEFINITION = {
    "Filler": "type:string=constant value:double min:double max:double=1 mean:double std:double=1 "
    "variance_norm:FAN_IN|FAN_OUT|AVERAGE",
    "Param": "name:string lr_mult:double=1 decay_mult:double=1",
    "State": "phase:TRAIN|TEST level:int32 *stage:string",
    "Rule": "phase:TRAIN|TEST min_level:int32 max_level:int32 *stage:string *not_stage:string",
    "Layer": f"name:string type:string {_LAYER} *param:Param *propagate_down:bool",
    "V1Layer": f"name:string type:{_V1_TYPES} {_LAYER} *param:string {_RATES} layer:V0Layer",
    "V0Layer": f"name:string type:string {_RATES} num_output:uint32 biasterm:bool "
    "weight_filler:Filler bias_filler:Filler pad:uint32 kernelsize:uint32 group:uint32 "
    "stride:uint32 pool:MAX|AVE|STOCHASTIC dropout_ratio:double local_size:uint32 alpha:double "
    "beta:double k:double source:string scale:double meanfile:string batchsize:uint32 "
    "cropsize:uint32 mirror:bool rand_skip:uint32 new_height:uint32 new_width:uint32 "
    "shuffle_images:bool concat_dim:uint32",
    "Net": "name:string *input:string *input_shape:Shape *input_dim:int32 force_backward:bool "
    "state:State debug_info:bool *layer:Layer *layers:V1Layer",
}

SOLVER_RULE = (
    "base_lr:double lr_policy:string gamma:double power:double stepsize:int32 *stepvalue:int32 "
    "max_iter:int32 iter_size:int32 momentum:double weight_decay:double clip_gradients:double"
)
# How Caffe tests, logs and saves. A run decides all that for itself.
_SOLVER_ROUTINE = (
    "*test_net:string *test_iter:int32 test_interval:int32 test_initialization:bool "
    "test_compute_loss:bool display:int32 average_loss:int32 debug_info:bool snapshot:int32 "
    "snapshot_prefix:string snapshot_format:HDF5|BINARYPROTO snapshot_diff:bool "
    "snapshot_after_train:bool solver_mode:CPU|GPU *device_id:int32 layer_wise_reduce:bool "
    "random_seed:int64 *weights:string"
)
_SOLVER = (
    f"{SOLVER_RULE} {_SOLVER_ROUTINE} net:string train_net:string type:string "
    "regularization_type:string=L2 solver_type:SGD|NESTEROV|ADAGRAD|RMSPROP|ADADELTA|ADAM "
    "delta:double momentum2:double rms_decay:double"  # of solvers that are refused by their type
)
_FIELD = re.compile(r"(\*?)(\w+):([\w|]+)(?:=([^@]+))?(?:@(\d+))?")


def message(name: str) -> Any:
    """A new, empty message: "Net" or "Solver" for text, "StoredNet" or "Blob" for binary files."""
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))()


@cache
def _pool() -> descriptor_pool.DescriptorPool:
    messages = _WEIGHTS | PARAMETERS | _DEFINITION | {"Solver": _SOLVER}
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", syntax="proto2")
    for message_name, fields in messages.items():
        described = file.message_type.add(name=message_name)
        for position, text in enumerate(fields.split(), 1):
            repeated, name, kind, default, number = _FIELD.findall(text)[0]
            field = described.field.add(name=name, number=int(number or position))
            field.label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            if default:
                field.default_value = default
            if "|" in kind:
                enum = described.enum_type.add(name=f"{name}_values")
                for value, label in enumerate(kind.split("|")):
                    enum.value.add(name=label, number=value)
                field.type, field.type_name = kinds.TYPE_ENUM, f".{message_name}.{enum.name}"
            elif kind in messages:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def enum_name(parent: Any, field: str) -> str:
    """The value of the enum `field` of the message `parent`, such as "MAX"."""
    values = parent.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return values[getattr(parent, field)].name
