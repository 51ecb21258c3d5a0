"""All use of TensorFlow's private names."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config
from tensorflow.python.ops import control_flow_util, resource_variable_ops
from tensorflow.python.saved_model import save_context

new_variable = resource_variable_ops.ResourceVariable
"""Unlike `tf.Variable`, this class may be called in any trace of a function, not only the first."""


def keep_autograph_out() -> None:
    """AutoGraph would rewrite each function of Rondel's that a `tf.function` calls."""
    config.CONVERSION_RULES = (config.DoNotConvert("rondel"), *config.CONVERSION_RULES)


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Like `tf.init_scope`, but new tapes record."""
    with tf.init_scope():
        pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
        yield


def is_compiling_with_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_saving_a_model() -> bool:
    return save_context.in_save_context()


def is_in_gradient_of_control_flow() -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not hasattr(graph, "_forward_graph"):
        graph = getattr(graph, "outer_graph", None)
    return graph is not None
