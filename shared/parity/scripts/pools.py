"""The samples that each side's workers saw, in one layout, so that they can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twinrun.shared.model.description import Tensors
from twinrun.shared.parity.sides import Pair
from twinrun.shared.script.log import Samples, of_part
from twinrun.shared.script.mapping import Mapping
from twinrun.shared.script.matching import flat


@dataclass(frozen=True)
class Pool:
    """Distinct samples, with Keras's axes and PyTorch's scale, under PyTorch's names."""

    arrays: Tensors
    counts: np.ndarray
    """How often each came."""
    cut_short: bool

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def inputs(self) -> np.ndarray:
        return flat(*of_part(self.arrays, "input").values())

    @property
    def unseen(self) -> float:
        """The chance that its next sample would be a new one, by Good and Turing's estimate."""
        return 1.0 if self.cut_short else float(np.sum(self.counts == 1) / self.counts.sum())


def merged(ranks: Sequence[Samples | None]) -> Pool | None:
    """All workers' samples, as they were logged."""
    present = [each for each in ranks if each]
    if not present:
        return None
    kept, first = np.unique(np.concatenate([x.tensors["kept"] for x in present]), return_index=True)
    keys = np.sort(np.concatenate([each.tensors["keys"] for each in present]))
    counts = np.searchsorted(keys, kept, "right") - np.searchsorted(keys, kept)
    order = np.argsort(first)
    names = [name for name in present[0].names if all(name in each.names for each in present)]
    arrays = {n: np.concatenate([x.tensors[n] for x in present])[first[order]] for n in names}
    return Pool(arrays, counts[order], any(each.cut_short for each in present))


def aligned(keras: Pool, torch: Pool, mapping: Mapping) -> Pair[Pool] | None:
    """The two pools, with the arrays that both have. None if their inputs are shaped unalike."""
    expected: Tensors = {}
    given: Tensors = {}
    for name, source in mapping.items():
        if source.name in keras.arrays and name in torch.arrays:
            wanted = source.expected(keras.arrays[source.name])
            if wanted[0].size == torch.arrays[name][0].size:
                expected[name] = wanted
                given[name] = source.with_keras_axes(torch.arrays[name], wanted.shape[1:])
    if of_part(given, "input").keys() != {name for name in mapping if name.startswith("input")}:
        return None
    return Pair(
        Pool(expected, keras.counts, keras.cut_short), Pool(given, torch.counts, torch.cut_short)
    )
