import io
import sys

import numpy as np
import pytest

import tinygrad_nn as nn
from tinygrad_nn import SGD, Dense, MSELoss, Sequential, Tensor, train

UNIT_DATA = (np.ones(1),)


def make_classifier():
    return Sequential(Dense(4, 5, nn.tanh, rng=0), nn.Dropout(0.2, rng=0), Dense(5, 3, nn.softmax, rng=1))


def make_samples(sample_count=60):
    rng = np.random.default_rng(sample_count)
    return rng.normal(size=(sample_count, 4)), rng.integers(0, 3, sample_count)


def test_a_weight_listed_twice_is_updated_once(backend):
    w = Tensor(1.0, requires_grad=True)
    train(lambda x: (w * w * x).sum(), None, UNIT_DATA, SGD([w, w], lr=0.1), backend=backend)
    assert w.item() == pytest.approx(0.8)


@pytest.mark.parametrize("source", ["schedule", "callback", "second call"])
def test_new_learning_rate_takes_effect(backend, source):
    w = Tensor(0.0, requires_grad=True)
    optimizer = SGD([w], lr=(lambda step: [0.1, 0.01][step]) if source == "schedule" else 0.1)
    callbacks = [] if source == "schedule" else [lambda history: setattr(optimizer, "lr", 0.01)]
    for epochs in [1, 1] if source == "second call" else [2]:
        train(
            lambda x: w * 1, None, UNIT_DATA, optimizer, epochs=epochs, callbacks=callbacks, backend=backend
        )
    assert w.item() == pytest.approx(-0.11)


def test_a_short_last_batch_is_divided_by_its_own_size(backend):
    w = Tensor(0.0, requires_grad=True)
    data = (np.array([10.0, 10.0, 9.0]),)
    history = train(
        lambda x: (x + w).mean(), None, data, SGD([w], lr=0), batch_size=2, shuffle=False, backend=backend
    )
    assert history.loss == [10, 9]
    assert history.epoch_loss == [pytest.approx(29 / 3)]


def test_batch_norm_never_gets_a_batch_of_one(backend):
    model = Sequential(Dense(4, 3), nn.BatchNorm(3), nn.softmax)
    history = train(
        model, nn.CrossEntropy(), make_samples(33), SGD(model.parameters()), batch_size=16, backend=backend
    )
    assert len(history.loss) == 2


def test_dropout_draws_a_new_mask_each_step_and_none_afterwards(backend):
    w, dropout = Tensor(1.0, requires_grad=True), nn.Dropout(rng=0)
    data = (np.random.default_rng(0).random((30, 4)),)
    history = train(lambda x: dropout(w * x).sum(), None, data, SGD([w], lr=0), epochs=20, backend=backend)
    assert len(set(history.loss)) == 20
    np.testing.assert_array_equal(dropout(data[0]).data, data[0])


def test_earlier_results_are_not_mutated(backend):
    model, (x, y) = make_classifier(), make_samples()
    optimizer = nn.Adam(model.parameters())
    history = train(model, nn.CrossEntropy(), (x, y), optimizer, epochs=3, backend=backend)
    results = [model[0].weight.data, model.state_dict()["0.bias"], model.predict(x), history.loss]
    copies = [np.array(item) for item in results]
    train(model, nn.CrossEntropy(), (x, y), optimizer, epochs=3, backend=backend)
    assert all(map(np.array_equal, results, copies, strict=True))
    assert not np.array_equal(model[0].weight.data, copies[0])


@pytest.mark.parametrize("rng", [None, 3])
def test_two_calls_continue_one_run(backend, rng):
    runs = []
    for calls in ([6], [1, 2, 3]):
        nn.manual_seed(0)
        model = make_classifier()
        optimizer = nn.Adam(model.parameters(), lr=nn.cosine_schedule(0.01, 20))
        options = {"batch_size": 16, "backend": backend, "rng": rng}
        runs.append(
            [
                x
                for n in calls
                for x in train(model, nn.CrossEntropy(), make_samples(), optimizer, epochs=n, **options).loss
            ]
        )
    assert runs[0] == runs[1]


def test_a_checkpoint_from_a_callback_resumes_the_run(backend, tmp_path):
    def make_state():
        model = make_classifier()
        return model, nn.Adam(model.parameters())

    def save_checkpoint(history):
        if len(history.epoch_loss) == 3:
            nn.save(tmp_path / "checkpoint", model, optimizer)

    (model, optimizer), loss = make_state(), nn.CrossEntropy()
    options = {"batch_size": 16, "validation": 0.2, "backend": backend}
    expected = train(model, loss, make_samples(), optimizer, epochs=6, callbacks=[save_checkpoint], **options)
    model, optimizer = make_state()
    nn.load(tmp_path / "checkpoint", model, optimizer)
    resumed = train(model, loss, make_samples(), optimizer, epochs=3, **options)
    assert resumed.loss == expected.loss[9:]


@pytest.mark.parametrize(("patience", "epochs", "stopped_after"), [(5, 3, 3), (2, 9, 4)])
def test_patience_restores_the_best_epoch(backend, patience, epochs, stopped_after):
    w = Tensor(0.0, requires_grad=True)  # goes 1, 2, 3, ... on the training sample, where x is 0

    def cost(x):
        return (np.where(x == 0, -w, np.maximum(5 - 2 * w, w - 1))).sum()

    history = train(
        cost,
        None,
        (np.zeros(1),),
        SGD([w], lr=1),
        epochs=epochs,
        validation=UNIT_DATA,
        patience=patience,
        backend=backend,
    )
    assert history.val_loss == [3, 1, 2, 3][:stopped_after]
    assert w.item() == 2


def test_validation_and_metrics_use_eval_mode_and_all_samples(backend):
    model, (x, y), (x_val, y_val) = make_classifier(), make_samples(), make_samples(9000)
    history = train(
        model, nn.CrossEntropy(), (x, y), SGD(model.parameters()),
        epochs=2, validation=(x_val, y_val), metrics=[nn.accuracy], backend=backend,
    )  # fmt: skip
    p = model.predict(x_val)
    assert history.val_loss[-1] == pytest.approx(-np.log(p[np.arange(9000), y_val]).mean(), rel=1e-5)
    assert history.val_metrics["accuracy"][-1] == np.mean(p.argmax(1) == y_val)
    assert history.metrics["accuracy"][-1] == np.mean(model.predict(x).argmax(1) == y)


def test_validation_concatenates_pytree_outputs():
    w, x = Tensor(2.0, requires_grad=True), np.ones((9000, 1))

    def loss(outputs, y):
        return (outputs["pair"][0] + outputs["pair"][1] - y).sum()

    history = train(lambda x: {"pair": (w * x, x)}, loss, (x, x), SGD([w], lr=0), validation=(x, x))
    assert history.val_loss == [18_000]


def test_a_callback_can_stop_the_run(backend):
    w = Tensor(0.0, requires_grad=True)
    history = train(
        lambda x: w * 1,
        None,
        UNIT_DATA,
        SGD([w]),
        epochs=9,
        callbacks=[lambda h: len(h.loss) == 4],
        backend=backend,
    )
    assert len(history.epoch_loss) == 4


def test_several_inputs(backend):
    a, b = Dense(2, 1, rng=0), Dense(3, 1, rng=1)
    rng = np.random.default_rng(0)
    x1, x2 = rng.normal(size=(50, 2)), rng.normal(size=(50, 3))
    optimizer = SGD(a.parameters() + b.parameters())
    train(
        lambda u, v: a(u) + b(v),
        MSELoss(),
        ((x1, x2), x1[:, 0] - x2[:, 2]),
        optimizer,
        epochs=200,
        backend=backend,
    )
    np.testing.assert_allclose(np.hstack([a.weight.data, b.weight.data]), [[1, 0, 0, 0, -1]], atol=1e-4)


def test_training_mode_during_the_run_and_eval_mode_afterwards(backend):
    model, (x, y), modes = make_classifier().eval(), make_samples(), []
    callbacks = [lambda history: modes.append(model[1].training)]
    train(model, nn.CrossEntropy(), (x, y), SGD(model.parameters()), callbacks=callbacks, backend=backend)
    assert modes == [True]
    assert not model[1].training
    model(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"\.train\(\)"):
        SGD(model.parameters()).step()


def test_a_teacher_stays_in_eval_mode(backend):
    teacher, student, (x, _) = make_classifier().freeze().eval(), Dense(4, 3, nn.softmax), make_samples()
    history = train(
        lambda x: MSELoss()(student(x), teacher(x)),
        None,
        (x,),
        SGD(student.parameters(), lr=0),
        epochs=3,
        backend=backend,
    )
    assert len(set(history.loss)) == 1


def test_a_parameter_that_the_optimiser_lacks_warns(backend):
    model = make_classifier()
    with pytest.warns(UserWarning, match=r"optimiser lacks.*\(3, 5\)"):
        train(model, nn.CrossEntropy(), make_samples(), SGD(model[0].parameters()), backend=backend)
    with pytest.raises(ValueError, match="none of the optimiser's"):
        train(model, nn.CrossEntropy(), make_samples(), SGD(make_classifier().parameters()), backend=backend)


def test_divergence_names_the_step_and_keeps_the_last_good_weights(backend):
    w = Tensor(1.0, requires_grad=True, dtype=np.float32)
    optimizer = SGD([w], lr=1.5)  # w doubles and changes sign, so w² overflows when w is 2⁶⁴
    with pytest.raises(FloatingPointError, match=r"step 64\b.*multiply"):
        train(lambda x: w * w, None, UNIT_DATA, optimizer, epochs=100, backend=backend)
    assert (w.item(), optimizer.steps) == (2.0**64, 64)


@pytest.mark.parametrize("where", ["cost", "gradient"])
def test_a_nan_in_mid_run_is_reported(backend, where):
    w = Tensor(3.0, requires_grad=True)

    def cost(x):
        return w + (
            nn.relu(np.log(w.detach() + 0.5)) if where == "cost" else (w.detach() <= -1) * np.sqrt(w + 1)
        )

    with pytest.raises(FloatingPointError, match=f"step 4.*{where}"):
        train(cost, None, UNIT_DATA, SGD([w], lr=1), epochs=9, backend=backend)
    assert w.item() == -1


@pytest.mark.parametrize(("progress", "shown"), [(None, False), (False, False), (True, True)])
def test_progress_bar_is_off_by_default_without_a_terminal(progress, shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    model = make_classifier()
    train(model, nn.CrossEntropy(), make_samples(), SGD(model.parameters()), epochs=7, progress=progress)
    assert "7/7" in sys.stderr.getvalue() if shown else sys.stderr.getvalue() == ""
