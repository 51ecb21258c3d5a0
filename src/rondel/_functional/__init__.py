"""What the front ends for JAX, Keras and TensorFlow share. Nothing here imports a framework.

Their arrays are immutable, and their steps are traced once and run often. So a collective is
described by a `Call` when it is traced, and the `Framework` runs that call now, or later from a
callback. `collectives` has the public signatures, and `gradients` averages a step's gradients.
"""
