"""All use of TensorFlow's private names."""

import tensorflow as tf
from tensorflow.python.autograph.core import config
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model import save_context


def keep_autograph_out() -> None:
    """AutoGraph would rewrite each function of Rondel's that a `tf.function` calls."""
    config.CONVERSION_RULES = (config.DoNotConvert("rondel"), *config.CONVERSION_RULES)


def is_compiling_with_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_saving_a_model() -> bool:
    return save_context.in_save_context()


def is_in_gradient_of_control_flow() -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not hasattr(graph, "_forward_graph"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None
