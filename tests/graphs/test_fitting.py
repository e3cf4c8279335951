import itertools

from hypothesis import given
from hypothesis import strategies as st

from ritorno.graphs.fitting import fit_sizes, traffic_of
from ritorno.graphs.statistics import GraphReport, GraphRow, StepCounts

histograms = st.dictionaries(st.integers(1, 14), st.integers(1, 50), max_size=10)


@given(histograms, histograms, st.integers(1, 12), st.integers(1, 12), st.integers(1, 5))
def test_the_fitted_list_has_the_least_padding_of_all_lists(decode, mixed, seqs, largest, most):
    caps = {"decode": min(seqs, largest), "mixed": largest}
    histogram = {"decode": decode, "mixed": mixed}
    graphs = [GraphRow(kind, cap, False, 0, 0) for kind, cap in caps.items()]
    traffic = traffic_of(GraphReport("FULL", 0, 0, graphs, StepCounts(0, 0, {}), histogram))

    def padding(sizes):
        return sum(
            count * (min(min(size, cap) for size in sizes if size >= tokens) - tokens)
            for kind, cap in caps.items()
            for tokens, count in histogram[kind].items()
            if tokens <= cap
        )

    every_list = [
        (*smaller, largest)
        for count in range(most)
        for smaller in itertools.combinations(range(1, largest), count)
    ]
    sizes = fit_sizes(traffic, most)
    assert tuple(sizes) in every_list
    assert padding(sizes) == min(map(padding, every_list))
    assert padding(sizes) == sum(kind.padding(sizes) for kind in traffic)
