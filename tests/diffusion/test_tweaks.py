import dataclasses

import numpy as np
import pytest
import torch

from mdlm import diffusion
from mdlm.diffusion import Draw, Fixed, MaskFirst, RepeatNoise, SkipEnd, Truncate, Tweaked
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.toys import rows_of, scorer_of, toy_model, train

MASK, ROWS = 5, rows_of(np.random.default_rng(0).integers(5, size=(4, 10)))


def masked_diffusion(schedule=None, **keys):
    return diffusion.MaskedDiffusion(
        schedule or diffusion.Linear(), diffusion.Stratified(), diffusion.Elbo(), **keys
    )


def noise(objective, *tweaks, rows=ROWS, step=1, picks=range(4)):
    return Tweaked(objective, tweaks).noise(rows[picks.start : picks.stop], Draw(0, step, picks, 4), MASK)


def test_a_fixed_rate_masks_at_that_rate_and_weights_by_its_inverse():
    batch = noise(masked_diffusion(Fixed(0.25)), rows=rows_of(np.zeros((4, 4000), int)))
    assert batch.masked.mean(axis=1) == pytest.approx([0.25] * 4, abs=0.025)
    assert set(batch.weights.tolist()) - {0} == {4}


@pytest.mark.parametrize("objective", [masked_diffusion(), diffusion.Autoregressive()])
def test_a_truncated_step_has_the_loss_of_rows_that_are_really_shorter(objective):
    scorer, lengths = scorer_of(toy_model()), set()
    for step in range(1, 40):
        batch = noise(objective, Truncate(1), step=step)
        length = int(batch.counts[0]) // 4
        short = noise(objective, rows=rows_of(ROWS.tokens[:, :length]), step=step)
        assert noise(objective, Truncate(1), step=step, picks=range(3, 4)).counts[0] == length
        torch.testing.assert_close(scorer(batch)[0], scorer(short)[0])
        lengths.add(length)
    assert lengths == set(range(2, 11))


def test_truncation_comes_at_its_probability():
    cut = [noise(diffusion.Autoregressive(), Truncate(0.2), step=step).counts[0] < 40 for step in range(500)]
    assert np.mean(cut) == pytest.approx(0.2 * 0.9, abs=0.05)


@pytest.mark.parametrize(
    ("rate", "block_size", "prompt", "expected"),
    [
        (0.5, None, 0, "#####....."),
        (0.39, None, 0, "###......."),
        (0.5, None, 3, "...###...."),
        (0.5, 4, 0, "##..##..#."),
    ],
)
def test_the_first_positions_are_masked(rate, block_size, prompt, expected):
    rows = dataclasses.replace(ROWS, loss_mask=ROWS.loss_mask & (np.arange(10) >= prompt))
    batch = noise(masked_diffusion(Fixed(rate), block_size=block_size), MaskFirst(), rows=rows)
    assert {"".join(".#"[token == MASK] for token in row[:10]) for row in batch.tokens.tolist()} == {expected}


def test_repeated_noise_is_the_same_at_every_step_in_any_order_of_tweaks():
    def masks(*tweaks):
        return {noise(masked_diffusion(), *tweaks, step=step).masked.tobytes() for step in range(1, 6)}

    assert len(masks()) == 5
    assert len(masks(RepeatNoise(1)) | masks(RepeatNoise(2))) == 2
    tweaks = [MaskFirst(), Truncate(1), RepeatNoise(1)]
    assert len(masks(*tweaks) | masks(*reversed(tweaks))) == 1


def test_attention_still_opens_up_while_the_noise_repeats():
    annealed = diffusion.Annealed(
        diffusion.Linear(), diffusion.Stratified(), diffusion.Elbo(), anneal_steps=4
    )
    first, middle, last = (noise(annealed, RepeatNoise(1), MaskFirst(), step=step) for step in (1, 4, 5))
    assert 5.5 == first.attended < middle.attended < last.attended == 10
    assert np.array_equal(first.masked, last.masked)


@pytest.mark.parametrize("keys", [{}, {"block_size": 4}, {"complementary": True}])
def test_end_tokens_are_still_masked_and_leave_the_loss_and_its_divisor(keys):
    scorer, objective, rows = (
        scorer_of(toy_model()),
        masked_diffusion(**keys),
        dataclasses.replace(ROWS, end_id=3),
    )
    plain, skipping = noise(objective), noise(objective, SkipEnd(), rows=rows)
    total, shares = scorer(plain)
    assert torch.equal(skipping.tokens, plain.tokens)
    assert shares[plain.targets == 3].sum() > 0
    torch.testing.assert_close(scorer(skipping)[0], total - shares[plain.targets == 3].sum())
    assert skipping.counts[0] == plain.counts[0] * (ROWS.tokens != 3).sum() / 40


def test_a_tweak_that_cannot_work_is_refused():
    with pytest.raises(UserError, match=r"Set tweaks\.skip_end\.end_id"):
        noise(masked_diffusion(), SkipEnd())
    with pytest.raises(UserError, match="needs an objective that masks"):
        noise(diffusion.Autoregressive(), MaskFirst())


@pytest.mark.slow
def test_each_changes_training_and_none_validation(tmp_path):
    (tmp_path / "a.txt").write_text(
        "".join(f"to be {n}|or {n}|not to be {n}, that is it|" for n in range(20))
    )
    # So low a learning rate that the NELBO stays that of the initial weights.
    keys = [f"data.path={tmp_path}/a.txt", "data.separator=|", "optimizer.lr=1e-9", "trainer.steps=3"]
    arms = [
        "",
        "tweaks=truncate tweaks.truncate.probability=1",
        "tweaks=mask_first",
        "tweaks=repeat_noise",
        "tweaks=skip_end",
        "tweaks=[skip_end,mask_first]",
        "masking=fixed",
        "data.document_rows=true",
        "data.document_rows=true data.random_shift=true",
    ]
    bounds = [train(tmp_path / str(n), *keys, *arm.split())["nelbo"] for n, arm in enumerate(arms)]
    assert len({read_metrics(tmp_path / str(n))[-1]["train/loss_smoothed"] for n in range(len(arms))}) == len(
        arms
    )
    assert bounds == pytest.approx([bounds[0]] * 7 + [bounds[7]] * 2, rel=1e-6)
    with pytest.raises(UserError, match=r"allow_changes=\[tweaks\]"):
        train(tmp_path / "0", *keys, "tweaks=skip_end")
