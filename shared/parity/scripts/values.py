"""Why the same samples have other values on the two sides: their scale, layout or labels."""

from collections.abc import Iterator

import numpy as np

from twinrun.shared.parity.findings import Finding
from twinrun.shared.parity.scripts.pools import Pool
from twinrun.shared.parity.sides import Pair
from twinrun.shared.script.log import of_part
from twinrun.shared.script.matching import DATA_RTOL, flat, lookalikes, partners

FEW = 0.05
"""The share of samples that may match by chance, such as those of all zeros."""
_FITTED_ROWS = 32
_MAX_ROWS = 8192
_NEARLY_ALIKE = 0.95
_MAX_CHANNELS = 4
_MAX_FEATURES = 128
_SAME_SCALING = "Scale the inputs alike, in the pipeline or in the model."


def input_causes(pools: Pair[Pool], what: str, *, augmented: bool) -> list[Finding]:
    """For inputs that match nowhere: the change that makes Keras's samples into PyTorch's."""
    causes = []
    for name in of_part(pools.reference.arrays, "input"):
        expected, given = (pool.arrays[name] for pool in pools)
        if np.mean(partners(flat(given[:_MAX_ROWS]), flat(expected)) >= 0) < FEW:
            causes += _causes_in(expected, given, what, augmented)
    return causes


def feature_cause(pools: Pair[Pool]) -> Finding | None:
    """For rows of a table that are the same on both sides but for one column."""
    expected, given = pools.map(lambda pool: pool.inputs)
    is_table = all(x.ndim <= 2 for x in of_part(pools.reference.arrays, "input").values())
    if not (is_table and 1 < expected.shape[1] <= _MAX_FEATURES):
        return None

    def agree_without(column: int, rows: int | None) -> bool:
        one, other = (np.delete(each, column, axis=1) for each in (expected, given))
        return all((partners(x[:rows], y) >= 0).all() for x, y in ((one, other), (other, one)))

    columns = [at for at in range(expected.shape[1]) if agree_without(at, _FITTED_ROWS)]
    columns = [at for at in columns if agree_without(at, None)]
    if len(columns) != 1:
        return None
    words = "the training inputs are the same samples but for column {column}, counted from 0"
    fix = "Fill its missing values, and encode and scale it, alike."
    return Finding("input_values", words, fix, column=columns[0])


def target_cause(pools: Pair[Pool], found: np.ndarray, what: str) -> Finding | None:
    """`found` has the number of each PyTorch sample's input among Keras's, or -1."""
    targets = pools.map(lambda pool: of_part(pool.arrays, "target").values())
    rows = np.flatnonzero(found >= 0)
    if not (targets.reference and len(rows)):
        return None
    every, given = flat(*targets.reference), flat(*targets.candidate)[rows]
    limit = DATA_RTOL * 10 * np.abs(every).mean() if (every != every.round()).any() else 0

    def differ(others: np.ndarray) -> np.ndarray:
        return np.asarray((np.abs(given - every[others]) > limit).any(axis=1))

    wrong = differ(found[rows])
    if wrong.any():  # One input may come with several labels.
        both = flat(pools.candidate.inputs[rows], given), flat(pools.reference.inputs, every)
        joint = partners(*both)
        wrong &= (joint < 0) | differ(joint)
    if not wrong.any():
        return None
    expected = every[found[rows]]
    pairs = np.unique(np.hstack([expected, given]), axis=0)
    is_renumbering = len(pairs) == len(np.unique(expected, axis=0)) == len(np.unique(given, axis=0))
    if not limit and is_renumbering and len(pairs) <= len(rows) / 2:
        words = "the classes of the {what} labels are numbered otherwise in {candidate}"
        return Finding("label_numbers", words, "Give each class the same number.", what=what)
    if len(rows) > 2 and (line := _line(expected[:, None], given[:, None])):
        fields = {"what": what, "change": _change(*line)}
        words = "the {what} targets in {candidate} are {change}"
        return Finding("target_scale", words, "Scale the targets alike.", **fields)
    words = (
        "the {what} labels are out of step with their inputs: {wrong:,} of {count:,} samples have "
        "another label in {candidate} than in {reference}"
    )
    fix = "Look for an offset, or a shuffle, split or filter of only the inputs or only the labels."
    return Finding("labels", words, fix, what=what, wrong=int(wrong.sum()), count=len(rows))


def _causes_in(
    expected: np.ndarray, given: np.ndarray, what: str, augmented: bool
) -> list[Finding]:
    nearest = 0.0
    for cause, undone in _layouts(given[:_MAX_ROWS], what, augmented):
        for standardized in (_by_channel, _by_feature):
            rows, others, likeness = lookalikes(standardized(undone), standardized(expected))
            best = np.argsort(-likeness)[:_FITTED_ROWS]
            one, other = expected[others[best]], undone[rows[best]]
            if not cause:
                nearest = max(nearest, float(np.median(likeness)))
            for axes in _groupings(one.shape):
                if line := _line(one.reshape(axes), other.reshape(axes)):
                    return [each for each in (cause, _scale_cause(line, one, other, what)) if each]
    if nearest > _NEARLY_ALIKE and not augmented:
        words = "the {what} inputs are the same samples, with values that differ by no mere scale"
        fix = "Decode, resize and normalize them alike. The report shows them side by side."
        return [Finding("input_values", words, fix, what=what)]
    return []


def _layouts(
    given: np.ndarray, what: str, augmented: bool
) -> Iterator[tuple[Finding | None, np.ndarray]]:
    """Each way in which the axes may have gone wrong, and the samples with it undone."""

    def cause(kind: str, words: str, fix: str) -> Finding:
        return Finding(kind, "the {what} inputs " + words, fix, what=what)

    yield None, given
    if given.ndim > 2 and given.shape[-1] > 1:
        words = "were reshaped in {candidate}, where their axes had to be permuted"
        fix = "Move the channels with permute or transpose. A reshape or view scrambles them."
        reshaped = cause("input_reshape", words, fix)
        yield reshaped, np.moveaxis(given, -1, 1).reshape(given.shape)
        yield reshaped, np.moveaxis(given.reshape(-1, given.shape[-1], *given.shape[1:-1]), 1, -1)
        words = "have their channels in reverse order in {candidate}, as RGB and BGR are"
        yield cause("channel_order", words, "Use one order of channels."), given[..., ::-1]
    if given.ndim > 2 and not augmented:
        words = "have their height and width swapped in {candidate}"
        swapped = given.reshape(len(given), *given.shape[2:0:-1], *given.shape[3:]).swapaxes(1, 2)
        yield cause("input_transpose", words, "Permute the axes as (0, 3, 1, 2)."), swapped
        for axis in (1, 2):
            yield cause("input_flip", "are mirrored in {candidate}", ""), np.flip(given, axis)
    if given.ndim == 2 and given.shape[1] > 1:
        words = "have their features in reverse order in {candidate}"
        yield cause("feature_order", words, "Use one order of columns."), given[:, ::-1]


def _by_channel(samples: np.ndarray) -> np.ndarray:
    channels = samples.shape[-1] if samples.ndim > 2 and samples.shape[-1] <= _MAX_CHANNELS else 1
    return _by_feature(samples.reshape(-1, channels)).reshape(len(samples), -1)


def _by_feature(samples: np.ndarray) -> np.ndarray:
    rows = flat(samples)
    deviation = rows[:: len(rows) // 2**18 + 1].std(axis=0, dtype=np.float64).astype(np.float32)
    return np.asarray(rows / np.where(deviation > 0, deviation, 1))


def _groupings(shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """Shapes whose last axis has a line of its own: all values, each channel, each feature."""
    size = int(np.prod(shape[1:]))
    lengths = dict.fromkeys((1, shape[-1] if shape[1:] else 1, size))
    return [(shape[0], size // each, each) for each in lengths]


def _line(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The slopes and offsets that make `x` into `y` along the last axis, if there are any."""
    x, y = (each.reshape(-1, each.shape[-1]).astype(np.float64) for each in (x, y))
    varies = np.ptp(x, axis=0) > 0
    centered = x - x.mean(axis=0)
    slope = (centered * y).sum(axis=0) / np.where(varies, np.square(centered).sum(axis=0), 1)
    offset = y.mean(axis=0) - slope * x.mean(axis=0)
    fits = np.abs(slope * x + offset - y).max() <= 10 * DATA_RTOL * y.std()
    return (slope[varies], offset[varies]) if fits and varies.any() and slope.any() else None


def _scale_cause(
    line: tuple[np.ndarray, np.ndarray], expected: np.ndarray, given: np.ndarray, what: str
) -> Finding | None:
    if np.abs(expected - given.astype(np.float64)).max() <= DATA_RTOL * np.abs(given).max():
        return None
    words = "the {what} inputs that reach the first layer in {candidate} are {change}"
    return Finding("input_scale", words, _SAME_SCALING, what=what, change=_change(*line))


def _change(slope: np.ndarray, offset: np.ndarray) -> str:
    def shown(values: np.ndarray) -> str:
        texts = [f"{each:.5g}" for each in values]
        if len(set(texts)) == 1:
            return texts[0]
        listed = len(texts) <= _MAX_CHANNELS
        return f"[{', '.join(texts)}]" if listed else f"{values.min():.5g} to {values.max():.5g}"

    words = "Keras's"
    if not np.allclose(slope, 1, rtol=0, atol=DATA_RTOL / 10):
        shrunk = (np.abs(slope) < 1).all() and slope.all()
        words += f" divided by {shown(1 / slope)}" if shrunk else f" times {shown(slope)}"
    if np.abs(offset).max() > DATA_RTOL * np.abs(slope).max() / 10:
        words += f" with an offset of {shown(offset)}"
    return f"{words}: their scale differs"
