"""The benchmark times only right answers. Nothing here looks at a speed."""

import pytest

from bench.measure import Pgbench, checked, ratio


@pytest.mark.parametrize(
    ("query", "complaint"),
    [
        ("SELECT 2 AS result", "division by zero"),
        ("SELECT 1 AS result WHERE false", "expected one row, got 0"),
        ("SELECT 1 AS result FROM generate_series(1, 2)", "expected one row, got 2"),
    ],
)
def test_a_wrong_result_stops_the_benchmark(cluster, query, complaint):
    login = cluster.db("postgres").params()
    with pytest.raises(RuntimeError, match=complaint):
        Pgbench(cluster, login, checked(query, 1), clients=1)(1)


def test_a_ratio_compares_figures_of_the_same_round():
    row = ratio("work", [100, 400, 90], [100, 800, 100], must=0.95)
    assert (row.result, row.must) == ("0.90x (0.50 to 1.00)", "0.95x: **missed**")
