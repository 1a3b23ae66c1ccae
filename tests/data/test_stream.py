import itertools
from fractions import Fraction

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mdlm.config.command import CONF
from mdlm.config.instantiate import instantiate
from mdlm.data import Corpus, Files, Phased, Source, random_corpus
from mdlm.data.source import permuted
from mdlm.errors import UserError
from mdlm.rows import Rows
from mdlm.vocabulary import Vocabulary

SIZES = {"a": 1000, "b": 333, "c": 64, "d": 7}


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Source number n holds the ids from 10,000 n on, each once, in three shards."""
    root = tmp_path_factory.mktemp("numbered")
    for number, (name, size) in enumerate({**SIZES, "val": 50}.items()):
        (root / name).mkdir()
        for part, ids in enumerate(np.array_split(np.arange(size) + 10_000 * number, 3)):
            np.save(root / name / f"{part}.npy", ids)
    weights = {"a": 5, "b": 3, "c": 1.5, "d": 0.5}
    return Files(str(root), vocab_size=50_000, weights=weights, allow_overlap=True).open()


@pytest.fixture(scope="module")
def slm388():
    return instantiate(yaml.safe_load((CONF / "curriculum/slm388.yaml").read_text()), "curriculum")


def weighted(**weights):
    corpus = random_corpus(10)
    sources = dict.fromkeys(weights, corpus.sources["general"])
    return Corpus(corpus.vocabulary, None, sources, weights, corpus.validation, "")


def batch(stream, step):
    return stream.rows(step, range(stream.shape(step)[0]))


def same(left, right):
    return all(np.array_equal(vars(left)[name], vars(right)[name]) for name in vars(left))


shapes = st.fixed_dictionaries({"seq_len": st.sampled_from([4, 8, 12, 32]), "batch_size": st.integers(1, 9)})
curricula = st.lists(shapes, max_size=4).map(
    lambda sizes: Phased([{"after": 3 + 7 * number, **size} for number, size in enumerate(sizes)])
)
seeds = st.integers(0, 2**64 - 1)


@given(st.integers(1, 700), seeds)
def test_the_permutation_is_one(size, seed):
    assert sorted(permuted(index, size, seed, "a", 0) for index in range(size)) == list(range(size))


def test_the_permutation_looks_uniform():
    counts = np.zeros((6, 6))
    for epoch in range(3000):
        counts[range(6), [permuted(index, 6, 0, "a", epoch) for index in range(6)]] += 1
    assert np.abs(counts - 500).max() < 4 * np.sqrt(500)
    values = [permuted(index, 10**12, 0, "a", 0) for index in range(2000)]
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.08 and abs(np.mean(values) / 1e12 - 0.5) < 0.03


@given(curricula, seeds, st.integers(1, 40), st.lists(st.integers(0, 9)))
@pytest.mark.slow
def test_any_split_of_a_step_gives_the_same_rows(numbered, stream_of, curriculum, seed, step, cuts):
    whole = batch(stream_of(numbered, curriculum, seed=seed, steps=40), step)
    edges = sorted({0, len(whole), *(min(cut, len(whole)) for cut in cuts)})
    ranks = [stream_of(numbered, curriculum, seed=seed, steps=40) for _ in edges[1:]]
    parts = [
        rank.rows(step, range(*ends)) for rank, ends in zip(ranks, itertools.pairwise(edges), strict=True)
    ]
    assert same(whole, Rows.join(parts))
    assert same(whole[::2], ranks[0].rows(step, range(0, len(whole), 2)))


@given(curricula, seeds)
@pytest.mark.slow
def test_each_token_is_scored_once_an_epoch_whatever_the_lengths(numbered, stream_of, curriculum, seed):
    stream = stream_of(numbered, curriculum, seed=seed, steps=60, batch_size=8)
    seen = np.zeros(50_000, int)
    for step in range(1, 61):
        rows = batch(stream, step)
        assert rows.loss_mask.any(axis=1).all()
        np.add.at(seen, rows.tokens[rows.loss_mask], 1)
        for number, size in enumerate(SIZES.values()):
            assert np.ptp(seen[10_000 * number :][:size]) <= 1
    assert seen[:1000].any() and not seen[40_000:].any()


def test_epochs_and_seeds_reshuffle_and_rows_stay_in_one_piece(write, stream_of):
    path, val = (str(write(name, np.arange(100, 1124, dtype="u2"))) for name in ("a.bin", "b.bin"))
    corpus = Files(path, val_path=val, vocab_size=2000, allow_overlap=True).open()
    stream = stream_of(corpus, steps=None, epochs=2, batch_size=64)
    first, second, other = (
        batch(stream, 1),
        batch(stream, 2),
        batch(stream_of(corpus, seed=1, batch_size=64), 1),
    )
    assert stream.steps == 2 and stream.epochs() == {"general": 2}
    for rows in first, second, other:
        assert sorted(rows.tokens.flat) == list(range(100, 1124))
        assert np.all(np.diff(rows.tokens) % 1024 == 1)
    assert not same(first, second) and not same(first, other)
    halves = stream_of(corpus, batch_size=32)
    assert 0.3 < np.mean(np.diff(np.sort(batch(halves, 1).tokens[:, 0])) == 16) < 0.7


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=8).filter(any), st.integers(1, 5))
@pytest.mark.slow
def test_running_shares_stay_within_a_row_of_the_weights(stream_of, weights, batch_size):
    stream = stream_of(
        weighted(**{f"s{n}": weight for n, weight in enumerate(weights)}), batch_size=batch_size
    )
    counts = np.cumsum([list(stream.weights(step).values()) for step in range(1, 301)], axis=0) * batch_size
    quotas = np.outer(np.arange(1, 301), weights) * batch_size / sum(weights)
    # A quota that is a whole number can round to either side of itself.
    assert np.all(np.abs(counts - quotas) < np.where(quotas % 1 == 0, 1.001, 1))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_running_shares_follow_ramps_between_very_uneven_weights(stream_of, seed):
    knots = [0, 700, 2100, 5000, 5001, 7000]
    shares = np.random.default_rng(seed).dirichlet([0.15] * 7, size=len(knots))
    named = [dict(zip("abcdefg", row, strict=True)) for row in shares.tolist()]
    ramps = zip(itertools.pairwise(knots), named[1:], strict=True)
    phases = [{"after": after, "ramp_until": until, "weights": weights} for (after, until), weights in ramps]
    stream = stream_of(weighted(**named[0]), Phased(phases), steps=8000, batch_size=1)
    given = np.array([list(stream.weights(step).values()) for step in range(1, 8001)])
    wanted = np.column_stack([np.interp(np.arange(1, 8001), knots, column) for column in shares.T])
    assert given.min() >= 0 and np.abs(np.cumsum(given - wanted, axis=0)).max() < 1


@pytest.mark.parametrize("batch_size", [1, 2, 8, 512])
def test_slm388_follows_torchdiffs_table(stream_of, slm388, batch_size):
    domains = {"fineweb-edu": 0.465, "dclm": 0.35, "finemath": 0.095, "cosmopedia": 0.06, "python-edu": 0.03}
    stream = stream_of(weighted(**domains, sft=0), slm388, steps=8500, batch_size=batch_size, seq_len=2048)
    steps = np.arange(1, 8501)
    sizes = np.where(steps > 7500, max(1, batch_size // 2), batch_size)
    sft = 0.08 * np.clip((steps - 2500) / 4000, 0, 1)
    wanted = np.column_stack([np.outer(1 - sft, list(domains.values())), sft]) * sizes[:, None]
    given = np.array([list(stream.weights(step).values()) for step in steps]) * sizes[:, None]
    assert given.min() >= 0 and not given[:2500, -1].any()
    assert np.abs(np.cumsum(given - wanted, axis=0)).max() < 1
    assert (
        [stream.shape(7500), stream.shape(7501)] == stream.shapes() == [(sizes[0], 2048), (sizes[-1], 4096)]
    )
    assert stream.tokens(8500) == 2048 * sizes[:7500].sum() + 4096 * sizes[7500:].sum()
    assert stream_of(weighted(**domains), slm388, steps=85_000).boundaries[2:5] == [25_000, 65_000, 75_000]


def test_shares_are_those_of_the_rows(numbered, stream_of):
    stream = stream_of(numbered, batch_size=7)
    for step in range(1, 11):
        counts = np.bincount(batch(stream, step).tokens[:, 0] // 10_000, minlength=4)
        assert list(stream.weights(step).values()) == (counts / 7).tolist()


def test_a_longer_run_keeps_its_past(numbered, stream_of):
    phases = [{"after": 0.2, "ramp_until": 0.5, "weights": {"d": 0.6}}, {"after": "4/5", "seq_len": "x2"}]
    short = stream_of(numbered, Phased(phases), steps=20)
    longer = stream_of(numbered, Phased(phases), steps=200, boundaries=short.boundaries)
    assert short.boundaries == longer.boundaries == [4, 10, 16, 16]
    assert all(same(batch(short, step), batch(longer, step)) for step in range(1, 21))
    assert stream_of(numbered, Phased(phases), steps=200).boundaries == [40, 100, 160, 160]


def test_sizes_ramp_by_doubling(numbered, stream_of):
    stream = stream_of(numbered, Phased([{"after": 2, "ramp_until": 8, "seq_len": 100, "batch_size": 1}]))
    assert [stream.shape(step)[1] for step in range(1, 11)] == [16, 16, 16, 16, 32, 32, 64, 64, 100, 100]
    assert [stream.shape(step)[0] for step in range(1, 11)] == [4, 4, 4, 4, 4, 2, 2, 2, 1, 1]


@pytest.mark.parametrize("epochs", [1, Fraction(5, 2)])
def test_epochs_give_the_length_under_a_curriculum(write, stream_of, epochs):
    corpus = Files(str(write("a.txt", "x" * 3555)), allow_overlap=True).open()
    stream = stream_of(corpus, Phased([{"after": 0.5, "seq_len": 32}]), steps=None, epochs=float(epochs))
    assert corpus.sources["general"].tokens == 3200
    assert 0 <= stream.tokens(stream.steps) - 3200 * epochs < 4 * 32


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"aftr": 1}], "Did you mean after"),
        ([{"after": 2.5}], r"phases\.0\.after=2\.5"),
        ([{"after": "soon"}], r"phases\.0\.after=soon"),
        ([{"after": 5}, {"after": 3}], r"phases\.1\.after is step 3"),
        ([{"after": 5, "ramp_until": 0.1}], r"phases\.0\.ramp_until is step 1"),
        ([{"seq_len": 0}], r"phases\.0\.seq_len=0"),
        ([{"weights": {"aa": 1}}], "names aa, which is not a source"),
        ([{"weights": {"a": -1}}], r"weights\.a=-1"),
        ([{"weights": {"a": 3}}], "more than 1"),
        ([{"weights": dict.fromkeys("abcd", 0)}], "No source has any weight"),
        ([{"seq_len": 2000}], "fewer than one sequence of 2,000"),
    ],
)
def test_an_impossible_curriculum_is_refused(numbered, stream_of, phases, message):
    with pytest.raises(UserError, match=message):
        stream_of(numbered, Phased(phases))


def test_warnings(numbered, stream_of, slm388):
    assert stream_of(numbered).warnings() == []
    found = " ".join(stream_of(numbered, slm388, steps=170).warnings())
    assert "sees d 32 times" in found and "gives sft a weight" in found and "sees a " not in found


def test_a_users_own_source(stream_of):
    class Digits(Source):
        tokens = 40

        def count(self, seq_len):
            return 10

        def ordered(self, indices, seq_len):
            return Rows(np.repeat(indices[:, None], seq_len, axis=1), np.ones((len(indices), seq_len), bool))

    def stream(vocab_size):
        corpus = Corpus(Vocabulary(vocab_size, vocab_size), None, {"d": Digits()}, {"d": 1}, Digits(), "")
        return stream_of(corpus, batch_size=10, seq_len=4)

    assert sorted(batch(stream(10), 2).tokens[:, 0]) == list(range(10))
    with pytest.raises(UserError, match="outside the vocabulary of 9"):
        batch(stream(9), 1)


def test_the_plan_has_one_line_for_segments_that_do_not_differ(numbered, stream_of, slm388):
    lines = stream_of(numbered, slm388, steps=85).describe().splitlines()
    assert lines[:2] == ["steps 1 to 75: 4 sequences of 16", "steps 76 to 85: 2 sequences of 32"]


@pytest.mark.parametrize("phase", [{"after": "soon"}, {"seq_len": "double"}, {"batch_size": 0}])
def test_a_misspelt_phase_is_refused_without_any_data(phase):
    with pytest.raises(UserError, match=rf"curriculum\.phases\.0\.{next(iter(phase))}"):
        Phased([phase])
