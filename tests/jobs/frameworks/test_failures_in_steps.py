"""A rank is lost while the others wait in a compiled step: the job ends, or resumes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import shell

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
each_back_end = pytest.mark.parametrize(
    "framework",
    [
        "jax",
        *(pytest.param(n, marks=pytest.mark.thorough) for n in ("torch", "tensorflow", "keras2")),
    ],
)

TRAIN = """
    import os, signal, sys
    import numpy as np
    import rondel.keras as hvd
    from rondel.keras._backend import keras

    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    keras.utils.set_random_seed(rank)
    dropout = [keras.layers.Dropout(0.5, seed=rank + 5)] if "dropout" in sys.argv else []
    unseeded = [keras.layers.Dropout(0.2)] if "unseeded" in sys.argv else []
    model = keras.Sequential([keras.Input([3]), *dropout, *unseeded, keras.layers.Dense(2)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
    rows = np.random.default_rng(0).normal(size=(12, 5)).astype("float32")[rank::size]
    state = hvd.elastic.KerasState(model, epoch=0)

    class Disturb(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if (rank, state.epoch, batch) == (1, 3, 1) and not os.path.exists("done"):
                open("done", "w").close()
                sys.exit(7) if "exit" in sys.argv else os.kill(os.getpid(), signal.SIGKILL)

    @hvd.elastic.run
    def train(state):
        print(f"from epoch {state.epoch}")
        callbacks = [
            Disturb(),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.CommitStateCallback(state, 100),
        ]
        options = dict(batch_size=6 // size, shuffle=False, verbose=0, callbacks=callbacks)
        model.fit(rows[:, :3], rows[:, 3:], epochs=int(sys.argv[1]) - state.epoch, **options)

    train(state)
    for layer in dropout:
        print("seed", keras.ops.convert_to_numpy(layer.seed_generator.state))
    if rank == 0:
        np.save(sys.argv[2], model.get_weights()[0])
"""


@pytest.fixture
def run(tmp_path, variables_for):
    def start(script, framework):
        variables = variables_for(framework) | {"TMPDIR": tmp_path}
        return shell.run(script, tmp_path, env=variables, files={"t.py": TRAIN}, timeout=200)

    return start


@each_back_end
def test_an_elastic_job_ends_with_one_processs_weights(run, tmp_path, framework):
    job = run("rondel run -np 2 --min-np 2 python t.py 6 job; python t.py 6 alone", framework)
    assert job.status == 0 and "signal 9" in job.output, job.output
    assert "from epoch 3" in job.output or "from epoch 2" in job.output, job.output
    weights = (np.load(tmp_path / f"{name}.npy") for name in ("job", "alone"))
    np.testing.assert_allclose(*weights, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("framework", ["jax", "torch", "tensorflow"])
def test_an_elastic_job_with_dropout_ends_as_an_undisturbed_one(run, tmp_path, framework):
    # On torch, a process's first `fit` draws from the default generator as it peeks at a batch.
    layers = "dropout" if framework == "torch" else "dropout unseeded"
    start = "rondel run -np 2 --min-np 2 python t.py 6"
    job = run(f"{start} job {layers}; {start} calm {layers}", framework)
    assert job.status == 0 and "signal 9" in job.output, job.output
    assert np.array_equal(*(np.load(tmp_path / f"{name}.npy") for name in ("job", "calm")))


@pytest.mark.thorough
@each_back_end
def test_the_rank_that_left_is_blamed_and_gives_its_status(run, framework):
    job = run("rondel run -np 2 python t.py 6 job exit", framework)
    assert job.status == 7 and "rank 1 on" in job.output.splitlines()[-1], job.output


@each_back_end
def test_version_1_of_the_stored_variables_resumes(run, tmp_path, framework):
    """The fixture has the first two epochs, from Keras 3 on JAX."""
    if framework == "keras2":
        pytest.skip("Keras 2 has other variables")
    shutil.copytree(FIXTURES / "keras_state_1", tmp_path / "state")
    job = run("RONDEL_STATE_DIR=state python t.py 4 resumed", framework)
    assert job.status == 0 and "from epoch 2" in job.output, job.output
    expected = np.load(FIXTURES / "keras_state_1.npy")
    np.testing.assert_allclose(np.load(tmp_path / "resumed.npy"), expected, atol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("framework", ["jax", "torch", "tensorflow"])
def test_version_1_of_the_stored_seeds_resumes(run, tmp_path, framework):
    """The fixture has two epochs of two ranks. The third rank is new, and draws only four times."""
    shutil.copytree(FIXTURES / "keras_seeds_1", tmp_path / "state")
    script = "touch done; RONDEL_STATE_DIR=state rondel run -np 3 python t.py 4 resumed dropout"
    job = run(script, framework)
    assert job.status == 0, job.output
    last_lines = {rank: lines[-1] for rank, lines in shell.said(job).items()}
    assert last_lines == {0: "seed [5 8]", 1: "seed [6 8]", 2: "seed [7 4]"}


@pytest.mark.thorough
def test_a_commit_still_resumes_once_dropout_is_turned_off(run, tmp_path):
    shutil.copytree(FIXTURES / "keras_seeds_1", tmp_path / "state")
    job = run("RONDEL_STATE_DIR=state python t.py 3 resumed", "jax")
    assert job.status == 0 and "from epoch 2" in job.output, job.output
    assert "so they keep their own" in job.output
