"""What `cobia.cudnn` exports of the typed API."""

from cobia.cudnn.typed.activation import Activation
from cobia.cudnn.typed.batch_norm import batch_norm_backward, batch_norm_inference, batch_norm_training
from cobia.cudnn.typed.call import Handle
from cobia.cudnn.typed.convolution import Convolution
from cobia.cudnn.typed.ctc import CTCLoss
from cobia.cudnn.typed.descriptor import FilterDescriptor, TensorDescriptor
from cobia.cudnn.typed.dropout import Dropout
from cobia.cudnn.typed.fusion import Graph
from cobia.cudnn.typed.lrn import LRN
from cobia.cudnn.typed.pooling import Pooling
from cobia.cudnn.typed.recurrent import RNN
from cobia.cudnn.typed.softmax import softmax_backward, softmax_forward
from cobia.cudnn.typed.spatial import SpatialTransformer
from cobia.cudnn.typed.tensors import (
    OpTensor,
    Reduction,
    add_tensor,
    scale_tensor,
    set_tensor,
    transform_tensor,
)

__all__ = [
    "LRN", "RNN", "Activation", "CTCLoss", "Convolution", "Dropout", "FilterDescriptor", "Graph", "Handle",
    "OpTensor", "Pooling", "Reduction", "SpatialTransformer", "TensorDescriptor", "add_tensor",
    "batch_norm_backward", "batch_norm_inference", "batch_norm_training", "scale_tensor", "set_tensor",
    "softmax_backward", "softmax_forward", "transform_tensor",
]  # fmt: skip
