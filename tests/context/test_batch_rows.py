"""The rows of the batch that fail, alone or in company."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from support import explain, needs_mlx

import mlxnan
from mlxnan.replay import tapped_run as reruns

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(autouse=True)
def seeded():
    mx.random.seed(0)


def said(report):
    return " ".join(line for _, lines in report.batch.rows() for line in lines)


def unit_rows(x):
    x = x / mx.abs(x).max()
    return x / mx.sqrt((x * x).sum(axis=-1, keepdims=True))


def uneven_rows(small=(5,), large=(21,), shape=(32, 4)):
    rows = mx.random.uniform(1.0, 2.0, shape)
    for row in small:
        rows[row] *= 0.01
    for row in large:
        rows[row] *= 400.0
    return rows.astype(mx.float16)


@pytest.mark.parametrize("wrap", [mx.compile, lambda function: function])
def test_a_row_that_fails_only_beside_another_in_a_batch_built_in_the_same_window(wrap):
    report = explain(lambda: wrap(unit_rows)(uneven_rows()).sum())
    assert "Row 5 fails only beside row 21." in str(report)
    assert report.to_dict()["batch"] == {
        "size": 32,
        "rows": [5],
        "alone": [],
        "company": [{"row": 5, "beside": [21], "only": True}],
        "rest_finite": True,
    }


def test_several_rows_share_a_companion():
    report = explain(unit_rows, uneven_rows(small=(5, 30)))
    assert said(report) == "Rows 5 and 30 fail only beside row 21."


def test_a_companion_is_not_the_only_one_if_another_will_do():
    report = explain(unit_rows, uneven_rows(large=(2, 21)))
    assert said(report) == "Row 5 fails beside row 2, but not alone."


def test_rows_are_those_of_the_batch_and_not_of_the_data_set():
    data = uneven_rows(small=(45,), large=(50,), shape=(100, 4))
    assert said(explain(lambda: unit_rows(data[40:56]))) == "Row 5 fails only beside row 10."
    picked = explain(lambda: unit_rows(data[mx.array([50, 1, 2, 45])]))
    assert said(picked) == "Row 3 fails only beside row 0."


def test_rows_survive_being_flattened():
    x = uneven_rows(small=(2,), large=(6,), shape=(8, 3, 4))
    report = explain(lambda x: unit_rows(x.reshape(-1, 4)), x)
    assert said(report) == "Row 2 fails only beside row 6."


def test_rows_under_vmap():
    def function(x):
        return mx.vmap(lambda row: row / mx.sqrt((row * row).sum()))(x / x.max())

    assert said(explain(function, uneven_rows())) == "Row 5 fails only beside row 21."


def test_a_bad_value_that_is_discarded_does_not_make_its_row_fail():
    def function(x, keep):
        return mx.where(keep[:, None], mx.sqrt(x), 0).sum()

    x = mx.array([[1.0], [-1.0], [2.0], [-2.0]])
    batch = explain(function, x, mx.array([True, False, True, True])).batch
    assert (batch.bad, batch.alone, batch.company) == ((1, 3), (3,), ())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.out = nn.Embedding(8, 8), nn.Dropout(0.1), nn.Linear(8, 8)

    def __call__(self, tokens):
        return self.out(self.drop(self.embed(tokens)))


def tagging_loss(model, tokens, labels, lengths):
    mask = mx.arange(tokens.shape[1]) < lengths[:, None]
    losses = nn.losses.cross_entropy(model(tokens), labels) * mask
    return (losses.sum(axis=1) / lengths).mean()


@pytest.mark.parametrize("compiled", [True, False])
def test_tokens_labels_and_lengths_move_together_where_every_size_is_the_same(compiled):
    model, optimizer = Tagger(), optim.Adam(1e-3)

    def step(*batch):
        loss, grads = nn.value_and_grad(model, partial(tagging_loss, model))(*batch)
        optimizer.update(model, grads)
        return loss

    state = [model.state, optimizer.state, mx.random.state]
    step = mx.compile(step, state, state) if compiled else step
    tokens, labels = mx.random.randint(0, 8, (2, 8, 8))
    report = explain(step, tokens, labels, mx.array([8, 3, 5, 0, 1, 8, 0, 2]))
    assert said(report) == "Rows 3 and 6 fail alone. The other 6 rows are finite."


def test_a_fault_in_the_backward_pass_of_plain_arrays():
    x, w = mx.random.normal((4, 4)), mx.random.normal((4, 4))
    x[2] = 0
    report = explain(mx.grad(lambda w, x: mx.sqrt(mx.square(x @ w).sum(axis=1)).mean()), w, x)
    assert said(report) == "Row 2 fails alone. The other 3 rows are finite."


def test_rows_are_found_by_search_where_the_origin_has_none():
    def spread(x):
        return x.max() - x.min()

    x = mx.random.normal((16, 2)).astype(mx.float16)
    x[3], x[12] = 4e4, -4e4
    assert said(explain(spread, x)) == "Row 3 fails only beside row 12."
    x[12, 0] = 4e4
    x[3] = 0
    assert said(explain(spread, x)) == "Row 12 fails alone. The other 15 rows are finite."


def test_an_outlier_is_the_row_to_name_where_any_other_will_do():
    x = mx.random.normal((16, 4)).astype(mx.float16)
    x[11] = 2000
    report = explain(lambda x: mx.square(x.max(axis=0) - x.min(axis=0)), x)
    assert said(report) == "Row 11 fails beside row 0, but not alone."


def test_an_array_of_the_batch_that_is_only_reduced_moves_too_and_a_bias_does_not():
    x, scales = mx.random.normal((4, 4)), mx.array([1.0, 1.0, 1e10, 1.0])
    x[1] *= 1e-15

    def function(x, scales, bias):
        y = x * bias / scales.max()
        return y / mx.sqrt(mx.square(y).sum(axis=1, keepdims=True))

    report = explain(function, x, scales, mx.array([1.0, 0.0, 1.0, 1.0]))
    assert said(report) == "Row 1 fails only beside row 2."


def test_a_batch_that_is_made_of_constants():
    def function():
        parts = mx.ones((3, 4)), mx.full((1, 4), 0.01), mx.full((1, 4), 400.0)
        return unit_rows(mx.concatenate(parts).astype(mx.float16))

    assert said(explain(function)) == "Row 3 fails only beside row 4."


def test_copies_that_overflow_a_sum_are_not_held_against_their_row():
    x = mx.full((8, 1), 8000.0, mx.float16)
    x[2] = x[4] = 9000
    report = explain(lambda x: x.sum(), x)
    assert (report.origin.op, report.batch) == ("sum", None)

    # The same sum does name a row that overflows it alone.
    x = mx.ones((8, 2), mx.float16)
    x[2] = 40000
    assert explain(lambda x: x.sum(), x).batch.alone == (2,)


def test_two_equal_rows_where_any_copy_would_fail():
    def closeness(x):
        distances = mx.abs(x[:, None] - x[None]).sum(axis=-1) + mx.eye(len(x))
        return (1 / distances).sum()

    x = mx.random.normal((6, 3))
    x[4] = x[1]
    both = "Row 1 fails only beside row 4. Row 4 fails only beside row 1."
    assert said(explain(closeness, x)) == both


@needs_mlx("0.32.0", "an error, in place of an abort, for a singular matrix")
def test_copies_that_mlx_refuses_as_singular():
    def function(x):
        return mx.log(x @ mx.abs(mx.linalg.inv(x.T @ x, stream=mx.cpu)))

    x = mx.array([[1.0, 2.0], [-1.0, -2.0], [2.0, 4.0], [4.0, 1.0]])
    assert said(explain(function, x)) == "Row 1 fails alone. The other 3 rows are finite."


def test_a_row_does_not_fail_alone_just_because_its_copies_have_no_variance():
    def standardised(x):
        return 1 / mx.square((x - x.mean(axis=0)) / (x.max() + 1)).sum(axis=1)

    x = mx.array([[3.0, 5.0], [1.0, 1.0], [2.0, 3.0], [6.0, 2.0], [-2.0, 4.0]])
    batch = explain(standardised, x).batch
    assert (batch.bad, batch.alone) == ((2,), ())


def test_nothing_is_claimed_of_a_matrix_whose_rows_only_work_together():
    assert explain(lambda x: 1 / mx.tril(x), mx.random.normal((3, 3))).batch is None


def test_it_is_brief_when_every_row_fails():
    x = -mx.random.uniform(1, 2, (32, 4))
    assert said(explain(lambda x: x**0.5, x)) == "All 32 rows are bad, and row 0 fails alone."
    tried = "Every row that was tried fails alone: 0 and 31 of 32."
    assert said(explain(lambda x: mx.sqrt(x.sum()), x)) == tried


def test_no_row_is_blamed_for_an_idle_expert():
    def imbalance(scores):
        load = (scores.argmax(axis=1)[:, None] == mx.arange(4)).mean(axis=0)
        return (load * mx.log(load)).sum()

    report = explain(imbalance, mx.random.normal((32, 4)) - mx.array([0, 9, 0, 0]))
    assert (report.found, report.batch) == (True, None)


def test_the_rest_is_not_called_finite_while_it_has_a_fault_of_its_own():
    x = mx.array([[0.5], [-1.0], [0.5], [3.0]])
    report = explain(lambda x: mx.sqrt(x) + mx.sqrt(1 - x), x)
    assert said(report) == "Row 1 fails alone. Without the bad rows, the batch still fails."


def test_nan_in_the_data():
    model, x = nn.Linear(4, 4), mx.random.normal((4, 4))
    x[1, 2] = mx.nan
    assert said(explain(model, x)) == "Row 1 fails alone. The other 3 rows are finite."


def test_weights_masks_and_single_rows_are_no_batch():
    model, x = nn.Linear(4, 4), mx.random.normal((4, 4))
    model.weight[2] = 0

    def normed(weight):
        return weight / mx.linalg.norm(weight, axis=1, keepdims=True)

    def masked(x):
        return mx.softmax(x + mx.triu(mx.ones((4, 4), mx.float16)) * -1e9, axis=-1)

    plain = mx.array(model.weight)
    reports = [
        explain(lambda x: x @ normed(plain).T, x),
        explain(mx.grad(lambda w: normed(w).sum()), plain),
        explain(masked, x.astype(mx.float16)),
        explain(lambda x: mx.sqrt(x.reshape(-1, 2)), -mx.ones((1, 4, 2))),
        explain(lambda x: mx.sqrt(x), mx.array([1.0, -1.0])),
    ]
    model.weight[2] = mx.nan
    reports.append(explain(model, x))
    assert [(report.found, report.batch) for report in reports] == [(True, None)] * 6


def test_a_search_that_runs_out_keeps_what_it_showed(monkeypatch):
    monkeypatch.setattr(reruns, "_MOST_REPLAYS", 3)
    assert (
        said(explain(unit_rows, uneven_rows()))
        == "Row 5 fails in this batch, but not among copies of itself."
    )


def test_the_guard_names_the_rows_of_its_call():
    guarded = mlxnan.compile(unit_rows)
    with pytest.raises(mlxnan.NonFiniteError, match="Row 5 fails only beside row 21"):
        guarded(uneven_rows())


def test_rows_that_overflow_a_sum_together_are_not_said_to_fail_alone():
    report = explain(lambda x: x.sum(), mx.array([[5000.0, 1.0]] * 16, mx.float16))
    assert (report.origin.op, report.batch) == ("sum", None)
